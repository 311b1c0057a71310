"""A plain command's CPUs are on one node, on every scheduler."""

import attrs
import pytest
from lxml import etree

from besgate import Job, Resources, jsdl
from besgate.config import Config
from besgate.hookspecs import Submitter
from besgate.process.login import Login
from besgate.service.submit.admission import Admission
from besgate.store import Inventory

pytestmark = [pytest.mark.all_plugins, pytest.mark.usefixtures("every_plugin")]

PLAIN = Job("solve", resources=Resources(cpus=24))


def placed(driver, request):
    config = Config(backends={driver: {}})
    admission = Admission(config, config.open_hooks(), lambda _: Inventory((), (), None))
    own = Login.current()
    return admission.admit(request, Submitter("ann", "ann", own.user), lambda _: own)[0]


@pytest.mark.parametrize(
    ("driver", "option", "value"),
    [
        ("slurm", "nodes", "1"),
        ("sge", "pe", "smp 24"),
        ("pbspro", "l.select", "1:ncpus=24"),
        ("torque", "l.nodes", "1:ppn=24"),
        ("lsf", "R.span", "hosts=1"),
    ],
)
def test_a_plain_command_stays_on_one_node(driver, option, value):
    assert placed(driver, PLAIN).translation.options[option].startswith(value)


@pytest.mark.parametrize(
    "request_",
    [
        attrs.evolve(PLAIN, resources=Resources(cpus=24, tasks=24)),
        attrs.evolve(PLAIN, executable=None, script="#!/bin/sh\nsrun solve\n"),
        jsdl.read_description(etree.tostring(jsdl.write_job(PLAIN))),
    ],
)
def test_what_can_use_several_nodes_may_be_spread(request_):
    assert "nodes" not in placed("slurm", request_).translation.options
