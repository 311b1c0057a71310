"""The hooks, through plugins that are installed as anyone else's would be."""

import itertools
from functools import partial

import pytest

from besgate import BesgateError, Resources
from besgate.builtin.smoa import SmoaModel
from besgate.hookspecs import Status
from besgate.model import Phase, State
from support import sh
from support.fixtures import LOCAL
from support.service import install_plugin, isolated_environment, run_cli
from support.soap import Soap

MODEL = """
class Model(StateModel):
    name, namespace = {name!r}, "urn:site"
    def status(self, phase, previous):
        return {status}

@hookimpl
def besgate_state_models():
    return [Model()]
"""


@pytest.fixture
def install(tmp_path):
    """Returns the environment in which the plugin is installed."""
    return partial(install_plugin, tmp_path)


@pytest.fixture
def with_model(install, start_service):
    def with_model(status):
        environment = install(MODEL.format(name="site", status=status))
        return start_service(
            {"jobs": {"state_model": "site"}, "backends.local": LOCAL}, environment
        )

    return with_model


def test_smoas_sub_states():
    model = SmoaModel()
    fresh = {
        phase: model.status(phase, State.PENDING) for phase in Phase if phase is not Phase.DONE
    }
    assert [(status.state, status.substate) for status in fresh.values() if status.substate] == [
        *(("Pending", name) for name in ("Stage-In", "Queued", "Held")),
        *(("Running", name) for name in ("Executing", "Suspended", "Stage-Out")),
    ]
    assert model.status(Phase.QUEUED, State.RUNNING) == Status(State.RUNNING, "Requeued")


def test_a_sites_own_state_model(with_model, gate):
    service = with_model("Status(State.RUNNING, phase.title())")
    job = service.reach(service.client.submit(gate.job()).id, "Executing")
    assert (
        Soap(service).statuses(job.id).find("//bes:ActivityStatus/*")[0].tag
        == "{urn:site}Executing"
    )
    assert service.history(job.id)[0] == ("Pending", None)
    assert ("Running", "Submitting") in service.history(job.id)


@pytest.mark.parametrize(
    "status",
    [
        "1 / 0",
        "Status(State.FINISHED)",
        "Status(State.RUNNING if phase == 'queued' else State.PENDING)",
        "Status(State.PENDING, 'not <a> name')",
    ],
)
def test_only_legal_transitions_show_whatever_a_model_says(with_model, status):
    service = with_model(status)
    history = service.history(service.run(sh("true")).id)
    assert [step for step, _ in itertools.groupby(history)] == [
        ("Pending", None),
        ("Running", None),
        ("Finished", None),
    ]


def test_a_sites_filter_honours_more_and_overrides_by_key(install, start_service):
    environment = install("""
        @hookimpl
        def besgate_jsdl_filter(job, target):
            if job.resources.queue == "broken":
                raise KeyError("oops")
            if job.resources.queue == "short":
                return Translation(options={"wall_time": "1"}, honoured=frozenset({"queue"}))
    """)
    service = start_service(environment=environment)
    with pytest.raises(BesgateError, match=r"filter failed.*oops"):
        service.client.submit(sh("true", resources=Resources(queue="broken")))
    job = service.run(sh("sleep 600", resources=Resources(queue="short", wall_time=600)))
    assert job.outcome == "time_limit"
    assert ["site-plugin", "1.0", "JSDL", "filter", "site"] in map(
        str.split, service.cli("plugins").stdout.splitlines()
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_module", "absent_module"),
        ("@hookimpl\ndef besgate_jsdl_filters(job, target): ...", "besgate_jsdl_filters"),
        (MODEL.format(name="smoa", status="None"), "already has a state model 'smoa'"),
    ],
    ids=["import", "misspelt hook", "duplicate name"],
)
def test_a_plugin_that_fails_to_load_stops_start_up_with_its_name(install, tmp_path, source, cause):
    refused = run_cli(
        "serve", "--port", 0, environment=isolated_environment(tmp_path) | install(source)
    )
    assert refused.returncode == 1
    assert "the plugin 'site'" in refused.stderr
    assert cause in refused.stderr
