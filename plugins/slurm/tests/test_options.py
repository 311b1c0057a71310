"""The JSDL filter's choices. `test_cluster` shows what a real Slurm makes of them."""

import pytest

from besgate import Job, Resources
from besgate.backend import Settings
from besgate.hookspecs import Target
from besgate.model import Node, UnsupportedFeature
from besgate_slurm.jsdl_filter import besgate_jsdl_filter
from support.service import isolated_environment, run_cli

NAMES = ["login", "n8", "n9", "n10", "n11", "n12", "gpu01", "gpu02", "gpu04"]
NODES = [Node(name=name, architecture="aarch64" if name == "n12" else "x86_64") for name in NAMES]
TARGET = Target(name="hpc", driver="slurm", settings=Settings(), nodes=lambda: NODES)


def options(native=None, **resources):
    job = Job("true", resources=Resources(**resources), native={"slurm": native or {}})
    return besgate_jsdl_filter(job, TARGET).options


def test_a_plain_job_has_no_options():
    assert options() == options(hosts=NAMES) == {}


def test_node_requirements_exclude_the_other_nodes():
    assert options(architecture="arm")["exclude"] == "gpu[01-02],gpu04,login,n[8-9],n[10-11]"
    assert options(architecture="x86")["exclude"] == "n12"


def test_typed_gpus():
    assert options(gpus_per_node=2, gpu_type="a100")["gres"] == "gpu:a100:2"


@pytest.mark.parametrize("wanted", [{"cpus": 5, "tasks": 2}, {"nodes": 3, "tasks": 2}], ids=str)
def test_a_layout_that_slurm_would_change_is_refused(wanted):
    with pytest.raises(UnsupportedFeature, match="Slurm"):
        options(**wanted)


@pytest.mark.parametrize(
    "native",
    [
        {"job-name": "x"},
        {"job": "x"},
        {"part": "x"},
        {"J": "x"},
        {"comment=x": "y"},
        {"comment": ""},
    ],
    ids=str,
)
def test_no_native_option_can_override_ours(native):
    with pytest.raises(UnsupportedFeature):
        options(native)


def test_check_shows_the_command_with_no_slurm_in_reach(tmp_path):
    command = "check", "--backend", "slurm", "--queue", "short", "-t", "90s", "--", "true"
    shown = run_cli(*command, environment=isolated_environment(tmp_path) | {"PATH": ""}).stdout
    assert "sbatch --partition=short --time=2 --parsable" in shown
