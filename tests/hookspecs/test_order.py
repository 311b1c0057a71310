"""pluggy's options on our hooks, and how often a job is admitted."""

import sys

import pytest

from besgate import Job
from besgate.hookspecs import Identity, Submitter
from besgate.model import ConfigError
from besgate.registry import Hooks
from support import lines, sh
from support.fixtures import LOCAL
from support.service import install_plugin

ADMIT = """
import attrs

@hookimpl({options})
def besgate_admit(job):
    return attrs.evolve(job, annotations=(*job.annotations, {name!r}))
"""
MAP = """
@hookimpl({options})
def besgate_map(identity):
    return [Grant(accounts=[{name!r}])]
"""


@pytest.fixture
def hooks_with(tmp_path, monkeypatch):
    def hooks_with(**sources):
        for name, source in sources.items():
            monkeypatch.syspath_prepend(install_plugin(tmp_path, source, name)["PYTHONPATH"])
            monkeypatch.delitem(sys.modules, f"{name}_plugin", raising=False)
        return Hooks()

    return hooks_with


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, "abc"),
        ({"c": "tryfirst=True"}, "cab"),
        ({"a": "trylast=True"}, "bca"),
        ({"b": "tryfirst=True", "c": "tryfirst=True"}, "bca"),
    ],
)
def test_plugins_are_called_by_name_unless_they_ask_otherwise(hooks_with, options, order):
    source = ADMIT + MAP
    hooks = hooks_with(**{n: source.format(name=n, options=options.get(n, "")) for n in "abc"})
    job = hooks.admit(Job("true"), Submitter("ann", "ann", None, frozenset()), lambda job: job)
    assert "".join(job.annotations) == order
    assert "".join(grant.accounts[0] for grant in hooks.map(Identity("ann"))) == order


def test_a_wrapper_sees_and_changes_the_answers(hooks_with):
    wrapper = """
        @hookimpl(wrapper=True)
        def besgate_map(identity):
            return [[Grant(accounts=[g.accounts[0] * 2]) for g in each] for each in (yield)]
    """
    hooks = hooks_with(a=MAP.format(name="a", options=""), b=wrapper)
    assert [grant.accounts for grant in hooks.map(Identity("ann"))] == [["aa"]]


@pytest.mark.parametrize("option", ["wrapper", "hookwrapper"])
def test_a_wrapper_on_a_chained_hook_is_refused_at_the_start(hooks_with, option):
    with pytest.raises(ConfigError, match=r"'b'.*besgate_admit.*takes no wrapper"):
        hooks_with(b=f"@hookimpl({option}=True)\ndef besgate_admit(job):\n    yield")


def test_a_job_is_admitted_once_for_each_backend(tmp_path, start_service):
    source = f"""
        def note(*words):
            with open({str(log := tmp_path / "calls")!r}, "a") as file:
                print(*words, file=file)

        @hookimpl
        def besgate_confines(submitter): ...

        @hookimpl
        def besgate_admit(job):
            note("admit")

        @hookimpl
        def besgate_route(target, is_choice):
            note("route", is_choice)
    """
    tables = {f"backends.{name}": LOCAL | {"driver": "local"} for name in ("one", "two")}
    start_service(tables, install_plugin(tmp_path, source)).client.submit(sh("true"))
    assert lines(log) == ["admit", "route True", "admit", "route True", "route False"]
