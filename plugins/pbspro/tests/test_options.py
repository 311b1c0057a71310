"""The JSDL filter's choices."""

import pytest

from besgate.model import Node, UnsupportedFeature
from support.filters import GIB, NODES, options

ONE = "ncpus=1:mpiprocs=1:ompthreads=1"
SITE = {"disk": "scratch", "gpu_type": "gpu_model", "projects": True, "architecture": "arm"}


@pytest.mark.parametrize(
    ("wanted", "select", "place"),
    [
        ({}, f"1:{ONE}", None),
        ({"tasks": 2**50}, f"{2**50}:{ONE}", "free"),
        ({"cpus": 4, "memory": 4 * GIB}, f"4:{ONE}:mem=1024mb", "free"),
        (
            {"cpus_per_task": 4, "memory": GIB + 1},
            "1:ncpus=4:mpiprocs=1:ompthreads=4:mem=1025mb",
            None,
        ),
        (
            {"nodes": 2, "tasks": 4, "cpus_per_task": 3, "memory_per_cpu": GIB, "exclusive": True},
            "2:ncpus=6:mpiprocs=2:ompthreads=3:mem=6144mb",
            "scatter:excl",
        ),
        ({"nodes": 2, "disk_per_node": GIB}, f"2:{ONE}:scratch=1024mb", "scatter"),
        ({"gpus_per_node": 2, "gpu_type": "a100"}, f"1:{ONE}:ngpus=2:gpu_model=a100", None),
        ({"constraint": "ib=true"}, f"1:{ONE}:ib=true", None),
        ({"architecture": "arm", "cpus": 3}, "1:host=arm1:ncpus=3:mpiprocs=3:ompthreads=1", "free"),
    ],
    ids=str,
)
def test_chunks(wanted, select, place):
    chosen = options("pbspro", SITE, **wanted)
    assert (chosen["l.select"], chosen.get("l.place")) == (select, place)


def test_what_is_for_the_whole_job():
    chosen = options("pbspro", SITE, {"h": ""}, True, queue="long", project="p7", wall_time=90)
    assert chosen.items() >= {"q": "long", "P": "p7", "r": "y", "l.walltime": "90", "h": ""}.items()


def test_priority_licences_and_named_resources():
    site = {"licences": ["matlab", "ansys"], "named_resources": {"burst": {"l.bb": "{}gb"}}}
    chosen = options("pbspro", site, priority=0, licences={"matlab": 2}, named={"burst": "5"})
    assert chosen == options("pbspro") | {"p": "0", "l.matlab": "2", "l.bb": "5gb"}
    with pytest.raises(UnsupportedFeature, match="no licence 'walltime'"):
        options("pbspro", site, licences={"walltime": 9})


def test_candidate_hosts_share_the_jobs():
    chosen = {options("pbspro", hosts=["n1", "n2"])["l.select"] for _ in range(60)}
    assert chosen == {f"1:host=n1:{ONE}", f"1:host=n2:{ONE}"}


def test_a_node_that_was_never_up_gets_no_job_pinned():
    nodes = [*NODES, Node(name="new", online=False)]
    assert (
        options("pbspro", nodes_of_site=nodes, operating_system="LINUX")["l.select"] == f"1:{ONE}"
    )


@pytest.mark.parametrize(
    ("wanted", "named"),
    [
        ({"qos": "high"}, "qos"),
        ({"disk": GIB}, "disk"),
        ({"licences": {"matlab": 1}}, "licences"),
        ({"gpus_per_node": 1, "gpu_type": "a100"}, "gpu_type"),
        ({"queue": "workq@elsewhere"}, "queue"),
        ({"constraint": "ib=true+9:ncpus=64"}, "constraint"),
        ({"constraint": "ncpus=64"}, "constraint"),
        ({"architecture": "arm", "cpus": 5}, "architecture"),
        ({"cpus": 5, "tasks": 2}, "cpus"),
        *(({"native": n}, "native") for n in ({"N": "x"}, {"l.select": ""}, {"l.a": "1,b=2"})),
        *(({"native": n}, "native") for n in ({"h": "x"}, {"p": ""}, {"W.block": "true"})),
    ],
    ids=str,
)
def test_refusals_name_the_field(wanted, named):
    with pytest.raises(UnsupportedFeature) as refusal:
        options("pbspro", **wanted)
    assert named in refusal.value.names
