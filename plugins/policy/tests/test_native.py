"""Native options under the rules, with Slurm's for an example."""

import pytest

from besgate.config import Config
from besgate.jsdl import Reading
from besgate.model import UnsupportedFeature
from besgate.process.login import Login
from besgate.service.submit.admission import Admission
from besgate_policy.demand import Demand
from support.dialects import script
from support.filters import GIB, SUBMITTER

CEILING = {"ceilings": [{"gpus": 4, "cpus": 16, "memory": "64G"}]}


def admitted(line, policy, driver="slurm", prefix="#SBATCH", **settings):
    config = Config(backends={driver: settings}, plugins={"policy": policy})
    admission = Admission(config, config.open_hooks(), lambda _: None)
    job, _ = admission.rewrite(Reading(script(prefix, line)))
    return admission.admit(job, SUBMITTER, lambda _: Login.current())[0]


@pytest.mark.parametrize(
    ("line", "gpus", "gib"),
    [
        ("--gpus=a100:2,v100:1 --mem-per-gpu=8G", 3, 24),
        ("--ntasks=4 --gpus-per-task=1 --mem-per-gpu=1024", 4, 4),
        ("--nodes=2 --gpus-per-task=2 --mem-per-gpu=2G", 4, 8),
        ("--nodes=2 --gres=gpu:2 --mem-per-gpu=16G", 4, 64),
    ],
)
def test_gpus_and_their_memory_are_counted_and_passed_as_they_are(line, gpus, gib):
    placement = admitted(line, CEILING)
    demand, options = Demand.of(placement.counted), placement.translation.options
    assert (demand.gpus, demand.memory) == (gpus, gib * GIB)
    assert {f"--{name}={value}" for name, value in options.items()} >= set(line.split())
    assert "mem" not in options


@pytest.mark.parametrize("settings", [{}, {"allow_native": ["*"]}], ids=str)
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--gpus=5", "5 GPUs"),
        ("-n 3 --gpus-per-task=2", "6 GPUs"),
        ("-N 2 --ntasks-per-node=3 --gpus-per-task=1", "6 GPUs"),
        ("--gpus=2 --mem-per-gpu=40G", "bytes of memory"),
        ("--gpus=4 --gpus-per-task=1 -c 8", "32 CPUs"),
    ],
)
def test_they_are_held_to_a_ceiling(line, cause, settings):
    with pytest.raises(UnsupportedFeature, match=f"{cause}, over its ceiling") as refusal:
        admitted(line, CEILING, **settings)
    assert "native" in refusal.value.names


def test_they_are_held_to_a_quota():
    with pytest.raises(UnsupportedFeature, match="could never run"):
        admitted("--gpus=3", {"quotas": [{"per": "user", "gpus": 2}]})


def test_gpus_bring_no_more_nodes_than_were_counted():
    assert admitted("--gpus=4", CEILING).translation.options["nodes"] == "1"
    only_gpus = {"ceilings": [{"gpus": 4}]}
    assert "nodes" not in admitted("--gpus=4", only_gpus).translation.options
    assert "nodes" not in admitted("-n 4 --gpus-per-task=1", only_gpus).translation.options


@pytest.mark.parametrize("line", ["--gpus=1k", "--gpus-per-socket=4", "--nodes=1-9", "--new"])
def test_what_is_not_counted_passes_only_where_no_rule_applies(line):
    with pytest.raises(UnsupportedFeature, match="as a ceiling applies"):
        admitted(f"{line} --mail-type=END", CEILING)
    for_others = {"ceilings": [{"users": ["bob"], "gpus": 0}]}
    assert line[2:].partition("=")[0] in admitted(line, for_others).translation.options


def test_under_a_rule_the_scheduler_gets_what_was_counted():
    def select(policy):
        return admitted("-l select=16", policy, "pbspro", "#PBS").translation.options["l.select"]

    assert select({}) == "16"
    assert select({"ceilings": [{"cpus": 16}]}) == "16:ncpus=1:mpiprocs=1:ompthreads=1"
