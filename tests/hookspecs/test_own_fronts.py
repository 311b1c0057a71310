"""What a plugin needs to be a front: paths of its own, any kind of reply, and a way to log in."""

import pytest

from besgate.model import Role
from support import sh
from support.service import http, install_plugin, isolated_environment, run_cli, serving

FRONT = """
from pathlib import Path

async def echo(call, path, times, greeting):
    async def pieces():
        for _ in range(times):
            yield f"{greeting} {path};"
    return Reply(pieces())

async def by_cookie(call):
    async with call.log_in(Credential(secret=call.headers["cookie"])) as session:
        job = await session.submit(Job("true"))
        return Reply(str(job.id))

PARAMETERS = [
    Parameter("path", "path"),
    Parameter("times", "query", schema={"type": "integer", "default": 1}, parse=int),
    Parameter("x-greeting", "header", keyword="greeting"),
]

def plainly(error):
    return Reply(f"no: {error.code}", 418)

@hookimpl
def besgate_operations():
    return [
        RestOperation.static("/own/source", Path(__file__), "text/plain"),
        RestOperation("/own/echo/{path}", echo, parameters=PARAMETERS, media_type="text/plain"),
        RestOperation("/own/submit", by_cookie, None, method="POST", on_error=plainly),
    ]
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("front")
    with serving(root, {}, install_plugin(root, FRONT)) as service:
        yield service


def test_a_static_file_needs_no_login(service):
    reply = http("GET", f"{service.url}/own/source")
    assert (reply.headers["content-type"], reply.text.endswith(FRONT)) == ("text/plain", True)


def test_a_prefix_with_parameters_and_a_streamed_reply(service):
    reply = service.http("GET", "/own/echo/a/b?times=2", headers={"X-Greeting": "hi"})
    assert (reply.text, reply.headers["transfer-encoding"]) == ("hi a/b;hi a/b;", "chunked")
    assert http("GET", f"{service.url}/own/echo/a").status_code == 401


def test_a_credential_becomes_a_session_with_its_holders_rights(service):
    def submit(token):
        return http("POST", f"{service.url}/own/submit", headers={"Cookie": token})

    job = service.client.get(int(submit(service.add_user("ann")).text))
    assert job.owner == "ann"
    assert service.audit("submit", job=job.id, user="ann")
    assert submit(service.add_user("eye", Role.OBSERVER)).text == "no: not-authorized"
    assert (submit("bgt_wrong").status_code, service.run(sh("true")).id) == (418, job.id + 1)


@pytest.mark.parametrize(
    "path", ["jobs/{id}", "jobs/7", "/api/{path}", "/{path}", "/healthz", "/bes"]
)
def test_a_path_that_is_taken_stops_the_start(tmp_path, path):
    source = f"""
        async def shadow(call) -> Reply: ...

        @hookimpl
        def besgate_operations():
            return [RestOperation({path!r}, shadow)]
    """
    environment = isolated_environment(tmp_path) | install_plugin(tmp_path, source)
    refused = run_cli("serve", "--port", 0, environment=environment)
    assert refused.returncode == 1
    assert "the plugin 'site' has the path" in refused.stderr
