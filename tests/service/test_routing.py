"""Which of several backends gets a job."""

import contextlib
from collections import Counter

import attrs
import pytest

from besgate.backend import Settings
from besgate.builtin import fit
from besgate.builtin.ranking import Standing
from besgate.hookspecs import Target
from besgate.model import (
    BesgateError,
    FileSystem,
    InvalidRequest,
    Job,
    Node,
    Queue,
    Resources,
    UnsupportedFeature,
)
from support import eventually, sh
from support.service import Service, install_plugin, isolated_environment, run_cli

_SITE = """
    import time

    @hookimpl
    def besgate_route(job, target):
        if job.labels.get("dawdle") == target.name:
            time.sleep(1.1)  # until the jobs are due to be counted again
        if job.labels.get("avoid") == target.name:
            raise UnsupportedFeature("the site says no", ["labels"])
        return 10 if job.labels.get("favour") == target.name else None

    @hookimpl
    def besgate_rank(candidates):
        size = candidates[0][2]
        if size == 3:
            return {target.name: "reversed" for target, *_ in reversed(candidates)}
        return {"aside": "no candidate"} if size == 4 else None
"""
_TEMPLATE = """<JobDefinition xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl"><JobDescription>
    <Application><ApplicationName>special</ApplicationName>
      <POSIXApplication xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl-posix">
        <Executable>true</Executable></POSIXApplication></Application>
    <Backend xmlns="urn:besgate:jsdl:1">aside</Backend></JobDescription></JobDefinition>"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("routing")
    (root / "templates").mkdir()
    (root / "templates/special.jsdl").write_text(_TEMPLATE)
    backends = {
        "first": {"slots": 1, "preference": 1, "spill_at": 2, "file_systems": []},
        "left": {"slots": 4, "file_systems": []},
        "right": {"slots": 4},
        "aside": {"slots": 64, "routed": False},
    }
    tables = {
        **{f"backends.{name}": {"driver": "local", **table} for name, table in backends.items()},
        "file_systems.SCRATCH": root,
        "plugins.templates.directory": "templates",
    }
    with contextlib.closing(Service(root, tables, install_plugin(root, _SITE))) as service:
        service.start()
        eventually(lambda: all(each.inventory_at for each in service.client.info().backends))
        yield service
        assert "Traceback" not in service.log


@pytest.mark.parametrize(
    ("job", "backends"),
    [
        (sh("true"), ["first"]),
        (sh("true", backend="aside"), ["aside"]),
        (sh("true", resources=Resources(cpus=3)), ["left", "right"]),
        (sh("true", file_systems=[FileSystem("SCRATCH")]), ["right"]),
        (sh("true", labels={"avoid": "first"}), ["left", "right"]),
        (sh("true", labels={"favour": "left"}), ["left"]),
        (sh("true {i}", sweep={"i": "1..2"}, labels={"favour": "right"}), ["right"]),
        (sh("true {i}", sweep={"i": "1..3"}), ["right"]),
        (Job(script="#!/bin/sh\n", clean_environment=True, labels={"favour": "left"}), ["left"]),
        (Job(application="special", clean_environment=True), ["aside"]),
    ],
)
def test_a_job_goes_where_it_fits_best(service, job, backends):
    ended = service.run(job)
    assert (ended.outcome, ended.backend in backends) == ("succeeded", True), ended


def test_a_full_backend_spills_over_and_equals_share_the_load(service, gate):
    """Jobs are counted afresh before the first, and again while none is stored yet."""
    slow = attrs.evolve(gate.job(), labels={"dawdle": "first"})
    jobs = [result.id for result in service.client.submit_all([slow, *[gate.job()] * 5] * 2)]
    placed = Counter(service.client.get(job).backend for job in jobs)
    service.cancel_all()
    assert placed == {"first": 2, "left": 5, "right": 5}
    assert (
        service.run(sh("true", labels=slow.labels)).backend == "first"
    )  # none of them is counted for ever


def test_a_ranking_cannot_choose_a_backend_that_has_not_admitted_the_job(service):
    with pytest.raises(
        BesgateError, match=r"ranking of backends failed.*must name first, left, right"
    ):
        service.client.submit(sh("true {i}", sweep={"i": "1..4"}))


def test_a_repeat_gets_the_same_job_wherever_it_would_go_now(service):
    first = service.client.submit(sh("true"), key="routed")
    assert service.client.submit(sh("true"), key="routed").id == first.id


def test_the_fault_says_why_for_each(service):
    job = sh(
        "true",
        file_systems=[FileSystem("SCRATCH")],
        resources=Resources(cpus=3),
        labels={"avoid": "right"},
    )
    with pytest.raises(UnsupportedFeature) as refusal:
        service.client.submit(job)
    first, left, right = str(refusal.value).split("[")[1:]
    assert (first[:6], "cpus" in first) == ("first]", True)
    assert (left[:5], "no file system SCRATCH" in left) == ("left]", True)
    assert (right[:6], "the site says no" in right) == ("right]", True)
    assert refusal.value.names == ("cpus", "file_systems", "labels")


def test_a_named_backend_is_not_left_for_another(service):
    with pytest.raises(UnsupportedFeature, match="'left' has no file system SCRATCH"):
        service.client.submit(sh("true", backend="left", file_systems=[FileSystem("SCRATCH")]))


def test_a_fault_that_all_share_is_said_once(service):
    with pytest.raises(InvalidRequest, match=r"^[^[]* needs a warning_time$"):
        service.client.submit(sh("true", warning_signal="USR1"))


def test_check_shows_the_choice(service, tmp_path):
    (file := tmp_path / "job.json").write_text('{"executable": "true", "resources": {"cpus": 3}}')
    environment = isolated_environment(tmp_path)
    shown = run_cli("check", file, "--config", service.config, environment=environment).stdout
    assert "left: CHOSEN (preference 0, load 0.00)\nright: could take it" in shown
    assert "\nfirst: cannot honour cpus" in shown


@pytest.mark.parametrize(
    ("online", "healthy"), [([], True), ([False], False), ([False, True], True)]
)
def test_a_cluster_with_every_node_offline_is_down(online, healthy):
    nodes = tuple(Node(name="n", online=each) for each in online)
    target = Target(name="c", driver="c", settings=Settings(), nodes=lambda: nodes)
    assert Standing.of(target, Counter(), answers=True).healthy is healthy


_NODES = [
    Node(name="a1", cpus=8, memory=16, gpus=0, queues=("short",)),
    Node(name="a2", cpus=8, memory=16, gpus=0, queues=("short",)),
    Node(name="b1", cpus=32, memory=64, gpus=2, queues=("long",)),
]
_QUEUES = [Queue(name="short", default=True, max_wall_time=60), Queue(name="long")]


@pytest.mark.parametrize(
    ("resources", "lacking"),
    [
        ({"wall_time": 60, "nodes": 2, "cpus": 16, "memory": 32}, None),
        ({"queue": "long", "wall_time": 10**6, "gpus_per_node": 2}, None),
        ({"queue": "other"}, "queue"),
        ({"wall_time": 61}, "wall_time"),
        ({"gpus_per_node": 1}, "gpus_per_node"),
        ({"cpus_per_task": 9}, "cpus_per_task"),
        ({"memory_per_node": 17}, "memory_per_node"),
        ({"nodes": 3}, "nodes"),
        ({"nodes": 1, "cpus": 9}, "cpus"),
        ({"cpus": 4, "memory_per_cpu": 9}, "memory"),
    ],
)
def test_a_cluster_is_passed_over_for_what_it_lacks(resources, lacking):
    target = Target(
        name="c", driver="c", settings=Settings(), nodes=lambda: _NODES, queues=lambda: _QUEUES
    )
    job, names = Job("true", resources=Resources(**resources)), (None,)
    fit.besgate_route(job, target, is_choice=False)  # the scheduler judges a job that names it
    try:
        fit.besgate_route(job, target, is_choice=True)
    except UnsupportedFeature as refusal:
        names = refusal.names
    assert names == (lacking,)


def test_the_file_systems_are_the_backends_own_and_not_its_underlying_drivers():
    own = Settings(file_systems=("HOME",))
    target = Target(name="c", driver="c", settings=Settings(), own_settings=own, nodes=lambda: ())
    fit.besgate_route(Job("true", file_systems=[FileSystem("HOME")]), target, is_choice=True)
    with pytest.raises(UnsupportedFeature, match="has no file system SCRATCH"):
        fit.besgate_route(Job("true", file_systems=[FileSystem("SCRATCH")]), target, is_choice=True)
