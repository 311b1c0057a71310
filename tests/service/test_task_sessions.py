"""The session that a plugin's background task can get for a job: its submitter's, and no more."""

from functools import partial

import pytest

from besgate import Client, Job
from besgate.process.login import Login
from support import eventually
from support.service import install_plugin, serving
from support.tls import Authority, TlsService

PLUGIN = """
import attrs

@attrs.frozen
class Mark:
    on: bool = False

class Marked(JobExtension):
    name, value_class, tags = "marked", Mark, ()
    def read(self, elements, job): return job
    def write(self, value): return ()

KEPT = {}
CALLS = {
    "whoami": lambda session, job: session.whoami(),
    "submit": lambda session, job: session.submit(Job("true")),
    "token": lambda session, job: session.create_token(),
    "files": lambda session, job: session.job_files(job).list(),
    "close": lambda session, job: session.set_accepting(False),
}

async def pieces(*chunks):
    for chunk in chunks:
        yield chunk

async def read(session, job):
    if (files := KEPT.get(("files", job))) is None:
        KEPT["files", job] = files = session.job_files(job)
        await files.write("a", pieces(b"text"))
        await files.describe("a")
    return Reply(b"".join([piece async for piece in files.read("a", 0, 4)]))

async def watch(session, job):
    if ("watch", job) not in KEPT:
        KEPT["watch", job] = await session.watch(after=0)
    else:
        await KEPT["context"].cancel([job], list(Phase), "for an event")
    async for events, _ in KEPT["watch", job]:
        if events:
            return Reply(str(events))

async def output(session, job):
    if (kept := KEPT.get(("output", job))) is None:
        if (kept := await session.read_output(job)).size:
            KEPT["output", job] = kept
        return Reply(str(kept.size))
    return Reply(b"".join([piece async for piece in kept]))

CALLS |= {"read": read, "watch": watch, "output": output}

async def act(call, what):
    if (job := int(call.id)) not in KEPT:
        KEPT[job] = await KEPT["context"].session(job)
    return await CALLS[what](KEPT[job], job)

@hookimpl
def besgate_job_extensions():
    return [Marked()]

@hookimpl
def besgate_tasks(context):
    KEPT["context"] = context
    return ()

@hookimpl
def besgate_operations():
    return [RestOperation("/as/{id}/{what}", act, None, parameters=[Parameter("what", "path")])]
"""
MARKED = Job("true", await_uploads=True, extensions={"marked": {"on": True}})


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    with serving(root, {}, install_plugin(root, PLUGIN)) as service:
        yield service


def new_user(service, name):
    return service.client_for(service.add_user(name))


def act(service, job, what):
    return service.http("GET", f"/as/{job.id}/{what}")


def refusal(service, job, what):
    reply = act(service, job, what)
    assert reply.status_code == 403, reply.text
    return reply.json()["detail"]


def test_it_acts_as_the_submitter_and_is_audited_as_the_plugin(service):
    job = new_user(service, "ann").submit(MARKED)
    child = act(service, job, "submit").json()
    assert child["owner"] == "ann"
    assert service.audit("submit", job=child["id"], user="ann", plugin="site")
    assert act(service, job, "files").ok
    assert refusal(service, job, "close")
    assert service.audit("refused", job=job.id, plugin="site")


def test_it_issues_no_token_even_for_an_administrator(service):
    assert "token" in refusal(service, service.client.submit(MARKED), "token")


def test_there_is_none_for_a_job_without_the_plugins_extension(service):
    job = service.client.submit(Job("true", hold=True))
    assert "no unfinished job with an extension of site" in refusal(service, job, "whoami")


@pytest.mark.parametrize("what", ["submit", "files", "read"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [("end", "no unfinished job"), ("revoke", "revoked"), ("bar", "barred")],
)
def test_one_that_is_kept_is_checked_at_each_call(service, what, change, cause):
    client = new_user(service, name := f"{what}-{change}")
    job = client.submit(MARKED)
    assert act(service, job, what).ok
    if change == "end":
        client.wait(client.cancel(job.id).id, 60)
    elif change == "revoke":
        client.revoke_token(client.tokens()[0].id)
    else:
        assert service.cli("user", "bar", name, "--state", service.state).returncode == 0
    assert cause in refusal(service, job, what)


def test_it_ends_when_the_jobs_token_expires(service):
    token = new_user(service, "brief").create_token(lifetime=3)
    job = service.client_for(token.secret).submit(MARKED)
    eventually(lambda: not act(service, job, "whoami").ok)
    assert "expired" in refusal(service, job, "whoami")


def test_an_open_stream_of_events_stops(service):
    job = new_user(service, "watcher").submit(MARKED)
    assert f"job={job.id}" in act(service, job, "watch").text
    assert service.cli("user", "bar", "watcher", "--state", service.state).returncode == 0
    assert refusal(service, job, "watch")


def test_open_output_has_its_size_and_stops(service):
    client = new_user(service, "reader")
    job = client.submit(Job("sh", ["-c", "echo text; sleep 60"], extensions=MARKED.extensions))
    eventually(lambda: act(service, job, "output").text == "5")
    client.revoke_token(client.tokens()[0].id)
    assert "revoked" in refusal(service, job, "output")
    service.client.cancel(job.id)


def test_it_ends_when_the_submitters_certificate_is_revoked(tmp_path):
    ca, rule = Authority(tmp_path), {"identity": "x509:*", "accounts": [Login.current().user]}
    server = {"certificate": ca.server(tmp_path / "server.pem"), "client_ca": ca.path}
    tables = {"server": server, "plugins.map": {"rules": [rule]}}
    with serving(tmp_path, tables, install_plugin(tmp_path, PLUGIN), TlsService) as service:
        job = service.client_for(None, certificate=(path := ca.client("CN=Ann"))).submit(MARKED)
        whoami = partial(service.http, "GET", f"/as/{job.id}/whoami", verify=ca.path)
        assert whoami().json()["name"] == "x509:/CN=Ann"
        ca.revoke(path)
        eventually(lambda: whoami().status_code == 403)
        assert "certificate of the job's submitter is revoked" in whoami().json()["detail"]


def test_it_ends_when_the_submitters_way_to_log_in_is_turned_off(tmp_path):
    tables = {"server": {"socket": tmp_path / "s", "authenticators": ["token", "unix"]}}
    with serving(tmp_path, tables, install_plugin(tmp_path, PLUGIN)) as service:
        job = Client(f"unix:{tmp_path}/s").submit(MARKED)
        assert act(service, job, "whoami").json()["name"].startswith("unix:")
        service.stop()
        service.config.write_text(service.config.read_text().replace(', "unix"', ""))
        service.start()
        assert "a way that is now off" in refusal(service, job, "whoami")
