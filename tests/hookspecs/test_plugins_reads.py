"""Our own plugins say truthfully what they read, so like jobs share an admission with them too."""

import contextlib
from functools import partial

import pytest

from besgate import Job, Resources
from besgate.config import Config
from besgate.hookspecs import Submitter
from besgate.jsdl import Reading
from besgate.model import BesgateError, Node, Staging
from besgate.process.login import Login
from besgate.service.submit.admission import Admission
from besgate.store import Inventory
from besgate.testing import undeclared_reads
from besgate.testing.plugin_cases import LAUNCH
from support import in_process

pytestmark = [pytest.mark.all_plugins, pytest.mark.usefixtures("every_plugin")]

FAR_SIDE = {"url": "http://127.0.0.1:9/bes", "credentials": [{"secret_file": "/nonexistent"}]}
BACKENDS = {
    **{driver: {} for driver in ("local", "slurm", "sge", "condor", "pbspro", "torque", "lsf")},
    "drmaa": {"id_variable": "JOB_ID"},
    "bes": FAR_SIDE,
    "unshared": {"driver": "condor", "transfer_files": True},
}
PLUGINS = {
    "launch": LAUNCH,
    "policy": {"ceilings": [{"cpus": 64}], "licences": {"studio": 1}},
}
SANDBOX = {"sandboxes": [{"identities": ["ann"], "command": ["/usr/bin/env"]}]}
NODES = [Node(name=f"n{n}", online=True, cpus=8, operating_system="LINUX") for n in range(9)]

PLAIN = Job("solve", ["-v"], name="one", labels={"a": "b"}, environment={"A": "b"})
JOBS = [
    PLAIN,
    PLAIN.changed(working_directory="in", stdin="in.txt", stdout="out.txt", stderr="/dev/null"),
    PLAIN.changed(resources=Resources(cpus=2, memory=2**30, wall_time=60, hosts=["n1", "n2"])),
    PLAIN.changed(resources=Resources(queue="short", licences={"studio": 1}), rerunnable=True),
    PLAIN.changed(staging=[Staging("in.txt", source="https://data.invalid/in.txt")]),
    PLAIN.changed(executable=None, script="#!/bin/sh\n#SBATCH --time=1\n#PBS -l ncpus=2\nsolve\n"),
    PLAIN.changed(application="solver"),
    PLAIN.changed(extensions={"spmd": {"variation": "MPI"}, "container": {"image": "/image"}}),
    PLAIN.changed(extensions={"interactive": {"stdin": True}}),
    PLAIN.changed(extensions={"reservation": {"id": "r1"}}),
]


@pytest.mark.parametrize("launch", [LAUNCH, SANDBOX], ids=["free", "sandboxed"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_no_hook_reads_what_it_has_not_declared(backend, launch):
    config = Config(backends={backend: BACKENDS[backend]}, plugins=PLUGINS | {"launch": launch})
    admission = Admission(config, config.open_hooks(), lambda _: Inventory(NODES, (), None))
    own, admitted = Login.current(), []
    ann = Submitter("ann", "ann", own.user)
    with undeclared_reads() as found:
        for job in JOBS:
            with contextlib.suppress(BesgateError):
                request, _ = admission.rewrite(Reading(job))
                admitted.append(admission.admit(request, ann, lambda _: own, is_choice=True))
    assert found == set()
    assert admitted or (backend, launch) == ("bes", SANDBOX)


@pytest.fixture
def start(tmp_path, monkeypatch, request):
    def start(**tables):
        monkeypatch.setattr(in_process, "Config", partial(Config, **tables))
        request.addfinalizer((front := in_process.InProcess(tmp_path / "state")).close)
        return front.service, front.session(front.add_user("ann"))

    return start


@pytest.mark.parametrize("launch", [LAUNCH, SANDBOX], ids=["free", "sandboxed"])
def test_a_plain_sweep_is_admitted_once(start, monkeypatch, launch):
    service, ann = start(plugins=PLUGINS | {"launch": launch})
    calls, admit = [], service.admission.admit
    monkeypatch.setattr(
        service.admission, "admit", lambda *a, **k: calls.append(a) or admit(*a, **k)
    )
    sweep = ann.submit(Job("echo", ["{n}"], name="part-{n}", sweep={"n": "1..20"}))
    assert ann.description(sweep.member_ids[-1]).arguments == ("20",)
    assert len(calls) == 1


@pytest.mark.parametrize(("driver", "option"), [("pbspro", "l.select"), ("torque", "l.nodes")])
def test_members_are_not_all_pinned_to_one_node(start, monkeypatch, driver, option):
    monkeypatch.setattr("besgate.hookspecs.Target.nodes", NODES)
    service, ann = start(backends={driver: {}})
    hosts = Resources(hosts=[node.name for node in NODES[1:]])
    sweep = ann.submit(Job("echo", ["{n}"], resources=hosts, sweep={"n": "1..30"}))
    stored = service.store.jobs.descriptions(sweep.member_ids).values()
    assert len({each.options[option] for each in stored}) > 1
