"""Jobs share an admission only where no plugin could tell them apart."""

import sys

import pytest

from besgate import Job, Resources
from besgate.hookspecs import Sweep, reads
from besgate.jsdl import Reading
from besgate.model import BesgateError, Staging, UnsupportedFeature
from besgate.service.submit import routing, sweeps
from besgate.testing import undeclared_reads
from support.in_process import InProcess
from support.service import install_plugin

ADMIT = """
import attrs

seen, closed = [], []

@hookimpl
{declaration}
def besgate_admit(job):
    seen.append(job.name)
    if closed or job.name == "bad":
        raise UnsupportedFeature("not that")
    return attrs.evolve(job, {change})
"""
TWO_JOBS_EACH = """
owners = []

@hookimpl
def besgate_route(submitter):
    owners.append(submitter.owner)
    if owners.count(submitter.owner) > 2:
        raise UnsupportedFeature("two jobs are enough")
"""
REWRITE = """
import attrs

@hookimpl
def besgate_rewrite(job):
    if not job.sweep and "n" not in job.environment:
        return Rewrite(attrs.evolve(job, sweep={"n": "1..3"}), notices=("it runs three times",))
"""
TWO_HOURS = """
@hookimpl
def besgate_admit_sweep(members):
    if sum(job.resources.wall_time for job in members) > 7200:
        raise UnsupportedFeature("a sweep may take two hours in all")
"""
OTHER_MEMBERS = """
import attrs

@hookimpl
def besgate_admit_sweep(members):
    return {change}
"""


@pytest.fixture
def start(tmp_path, monkeypatch, request):
    monkeypatch.setattr(routing, "_REUSE_SECONDS", 10**9)

    def start(declaration="", change="setup=['true']", source=ADMIT):
        source = source.replace("{declaration}", declaration).replace("{change}", change)
        monkeypatch.syspath_prepend(install_plugin(tmp_path, source)["PYTHONPATH"])
        monkeypatch.delitem(sys.modules, "site_plugin", raising=False)
        request.addfinalizer((front := InProcess(tmp_path / "state")).close)
        return front, front.session(front.add_user("ann")), sys.modules["site_plugin"]

    return start


@pytest.mark.parametrize(
    ("declaration", "asked_about"),
    [
        ("", "abc"),
        ("@reads('name')", "abc"),
        ("@reads('setup', all_with=['hold'])", "abc"),
        ("@reads('setup')", "a"),
    ],
)
def test_a_hook_sees_every_job_unless_it_has_said_what_it_reads(start, declaration, asked_about):
    _, ann, plugin = start(declaration)
    for name in ("a1", "b1", "c1"):
        job = ann.submit(Job("echo", [name], name=name, environment={"N": name}, hold=True))
        stored = ann.description(job.id)
        assert (job.name, stored.arguments, stored.environment) == (name, (name,), {"N": name})
        assert stored.setup == ("true",)
    assert "".join(name[0] for name in plugin.seen if name) == asked_about


def test_other_resources_and_other_users_are_asked_about(start):
    front, ann, plugin = start("@reads('resources')")
    ann.submit(Job("true", name="a"))
    ann.submit(Job("true", name="b", resources=Resources(wall_time=60)))
    front.session(front.add_user("bob")).submit(Job("true", name="c"))
    assert "".join(filter(None, plugin.seen)) == "abc"


def test_what_a_hook_writes_is_not_lost_on_the_next_job(start):
    _, ann, _ = start("@reads()", "labels={'site': 'yes'}")
    assert [ann.submit(Job("true", name=name)).labels for name in "ab"] == [{"site": "yes"}] * 2


@pytest.mark.parametrize("event", ["reload", "time"])
def test_an_answer_is_not_kept_past_a_reload_or_its_second(start, monkeypatch, event):
    front, ann, plugin = start("@reads()")
    ann.submit(Job("true"))
    plugin.closed.append(True)
    if event == "reload":
        front.service.admission.reload()
    else:
        monkeypatch.setattr(routing, "_REUSE_SECONDS", 1e-3)
    with pytest.raises(UnsupportedFeature, match="not that"):
        ann.submit(Job("true"))


def test_a_misspelt_field_is_an_error():
    with pytest.raises(TypeError, match="no field 'argument'"):
        reads("argument")


def test_a_plugin_can_rewrite_a_job_into_a_sweep(start):
    _, ann, _ = start(source=REWRITE)
    sweep = ann.submit(Job("echo", ["{n}"]))
    assert sweep.notices == ("it runs three times",)
    assert [ann.description(n).arguments for n in sweep.member_ids] == [("1",), ("2",), ("3",)]


def test_a_plugin_can_judge_a_sweep_as_a_whole(start):
    _, ann, _ = start(source=TWO_HOURS)
    hour = Resources(wall_time=3600)
    assert len(ann.submit(Job("true", resources=hour, sweep={"n": "1..2"})).member_ids) == 2
    with pytest.raises(UnsupportedFeature, match="two hours in all"):
        ann.submit(Job("true", resources=hour, sweep={"n": "1..3"}))


@pytest.mark.parametrize(
    "change",
    [
        "{3: [None, None]}",
        "{0: [None]}",
        "members[1:]",
    ],
)
def test_a_plugin_cannot_change_which_members_run(start, change):
    _, ann, _ = start(change=change, source=OTHER_MEMBERS)
    staging = [Staging(name, source=f"https://data.invalid/{name}") for name in "ab"]
    with pytest.raises(BesgateError, match="a plugin's sweep filter failed"):
        ann.submit(Job("echo", ["{n}"], staging=staging, sweep={"n": "1..3"}))
    assert ann.jobs() == []


def test_a_hook_that_leaves_out_the_job_is_still_called_for_each(start):
    _, ann, _ = start(source=TWO_JOBS_EACH)
    ann.submit(Job("true"))
    ann.submit(Job("true"))
    with pytest.raises(UnsupportedFeature, match="two jobs are enough"):
        ann.submit(Job("true"))


@pytest.mark.parametrize(
    ("name", "forced", "other"),
    [
        ("labels", {"site": "yes"}, {"site": "no"}),
        ("environment", {}, {"LD_PRELOAD": "mine.so"}),
        ("arguments", (), ("--mine",)),
        ("name", None, "mine"),
        ("name", "x", "mine"),
    ],
)
def test_a_hook_overwrites_a_value_after_a_job_that_had_it_already(start, name, forced, other):
    _, ann, _ = start("@reads()", f"{name}={forced!r}")
    for value in (forced, other):
        job = ann.submit(Job("true", **{name: value}))
        assert getattr(ann.description(job.id), name) == forced


def test_a_backend_that_admission_replaces_does_not_keep_a_job_from_being_read(start):
    first = ADMIT.replace("@hookimpl", "@hookimpl(tryfirst=True)")  # as a template is applied
    _, ann, _ = start(change="backend=None", source=first)
    sweep = ann.submit(Job("echo", ["{n}"], sweep={"n": "1..2"}, backend="gone"))
    assert [ann.description(n).arguments for n in sweep.member_ids] == [("1",), ("2",)]
    with pytest.raises(UnsupportedFeature, match="no backend 'gone'"):
        ann.submit(Job(script="#!/bin/sh\n#SBATCH --time=1\ntrue\n", backend="gone"))


def test_members_that_a_plugin_gives_as_jobs_go_where_their_sweep_is_routed():
    class Pair(Sweep):
        size = 2

        def members(self):
            return iter([Job("a"), Job("b")])

    request = Reading(Job("a"), sweep=Pair()).bound_for("far")
    assert [each.job.backend for each in sweeps.members(request, None)] == ["far", "far"]


@pytest.mark.parametrize(
    ("declaration", "change", "undeclared"),
    [
        ("@reads()", "setup=job.arguments", {"name", "arguments"}),
        ("@reads('name')", "setup=job.changed(hold=True).arguments", {"arguments"}),
        ("@reads('name')", "hold=True", set()),
        ("@reads(all_with=['hold'])", "hold=False", {"name"}),
        ("@reads(all_with=['executable'])", "setup=job.arguments", set()),
        ("", "setup=job.arguments", set()),
    ],
)
def test_the_kit_finds_what_a_hook_has_not_declared(start, declaration, change, undeclared):
    _, ann, _ = start(declaration, change)
    with undeclared_reads() as found:
        ann.submit(Job("echo", ["true"]))
    assert found == {f"site_plugin.besgate_admit reads {name}" for name in undeclared}
