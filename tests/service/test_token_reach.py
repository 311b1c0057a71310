"""A limited token reaches only what it is for."""

import contextlib

import pytest

from besgate import Job
from besgate.model import InvalidRequest, KeyConflict, NotAuthorized, UnknownJob, WrongState
from support import ROOT, sh
from support.service import run_cli, serving
from support.soap import Soap, basic_filter

COUNT = Job(application="count", arguments=["/dev/null"])


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    tables = {"plugins.templates.directory": ROOT / "examples/templates"}
    with serving(tmp_path_factory.mktemp("tokens"), tables) as service:
        yield service


def test_a_token_for_templates_has_only_the_jobs_that_it_submitted(service):
    holder = service.client
    secret, second = (holder.create_token(templates=["count"]).secret for _ in range(2))
    token = service.client_for(secret)
    others = [holder.submit(COUNT, key="k").id, service.client_for(second).submit(COUNT).id]
    own = token.wait(token.submit(COUNT).id, 60).id
    assert (token.output(own), token.files(own)) == (b"0 /dev/null\n", ())
    assert token.description(own).application == "count"
    assert [job.id for job in token.jobs()] == [own]
    assert [total.jobs for total in token.usage()] == [1]
    events = service.http("GET", "/api/v1/events?after=0&wait=0.2", secret).text
    assert [f'"job":{n},' in events.replace(" ", "") for n in (own, *others)] == [
        True,
        False,
        False,
    ]
    reply = Soap(service, "admin", secret).call(
        "bes:GetFactoryAttributesDocument", basic_filter(True, False)
    )
    assert (reply.texts("//own:Id"), reply.texts("//bes:TotalNumberOfActivities")) == (
        [str(own)],
        ["1"],
    )
    for other in others:
        for act in (token.get, token.output, token.cancel, token.wait):
            with pytest.raises(UnknownJob):
                act(other)
        with pytest.raises(InvalidRequest, match="you have no job"):
            token.submit(Job(application="count", after_any=other))
    with pytest.raises(KeyConflict):
        token.submit(COUNT, key="k")
    assert (len(token.tokens()), holder.get(own).id) == (1, own)
    with contextlib.suppress(WrongState):  # it may have ended already
        token.cancel(last := token.submit(Job(application="count", after_success=own)).id)
    assert token.wait(last, 60).state.ended


def test_a_read_only_token_reads_no_variables(service):
    variables = {"environment": {"KEY": "s3cret"}, "default_environment": {"TOO": "s3cret"}}
    job = service.client.submit(sh("true", setup=["export ALSO=s3cret"], **variables))
    token = service.client.create_token(read_only=True).secret
    for path in ("description", "jsdl"):
        assert "s3cret" in service.http("GET", f"/api/v1/jobs/{job.id}/{path}").text
        shown = service.http("GET", f"/api/v1/jobs/{job.id}/{path}", token).text
        assert ("KEY" in shown, "s3cret" in shown) == (True, False)


def test_a_token_for_metrics_reads_nothing_else(service):
    words = "user", "add", "prometheus", "--metrics", "--lifetime", "365d", "--state", service.state
    added = run_cli(*words, "--config", service.config, environment=service.environment)
    for token in (added.stdout.strip(), service.client.create_token(metrics=True).secret):
        assert "besgate_jobs" in service.http("GET", "/metrics", token).text
        client = service.client_for(token)
        for act in (lambda c=client: list(c.jobs()), client.nodes, client.create_token):
            with pytest.raises(NotAuthorized, match="only /metrics"):
                act()
        by_soap = Soap(service, "prometheus" if token in added.stdout else "admin", token)
        assert by_soap.attributes().faults == ["NotAuthorizedFault"]
    narrow = service.client.create_token(templates=["count"]).secret
    assert service.http("GET", "/metrics", narrow).status_code == 403
