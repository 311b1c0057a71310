"""Every operation, for every kind of caller, on their own job and on another's."""

import json
import tempfile
import time
from pathlib import Path

import pytest

from besgate import Job
from besgate.fronts.soap import control, factory
from besgate.model import NotAuthorized, Role
from besgate.process.login import Login
from besgate.service.access.tokens import new_token
from support import ROOT, sh
from support.service import http, install_plugin, serving
from support.soap import Soap, basic_filter, reference
from support.store import new_job

CALLERS = ("user", "observer", "admin", "read-only", "templates")
"""The last two are an administrator's limited tokens. That for templates has submitted no job."""

# For each of the callers: what they get for their own job, then for another's.
# Y: it is done or shown.  n: it is refused.  -: it is as if there were no such thing.
TABLE = """
                                        user observer admin read-only templates
GET /login                              YY   YY       YY    YY        YY
GET /me                                 YY   YY       YY    YY        YY
GET /service                            YY   YY       YY    YY        YY
GET /nodes                              YY   YY       YY    YY        YY
GET /queues                             YY   YY       YY    YY        YY
GET /templates                          YY   YY       YY    YY        YY
POST /jobs                              YY   nn       YY    nn        YY
GET /jobs                               Y-   YY       YY    YY        --
GET /usage                              Y-   YY       YY    YY        --
GET /reports/{term}                     Y-   YY       YY    YY        --
GET /jobs/{id}                          Y-   YY       YY    YY        --
GET /jobs/{id}/events                   Y-   YY       YY    YY        --
GET /jobs/{id}/description              Y-   Yn       YY    YY        --
GET /jobs/{id}/jsdl                     Y-   Yn       YY    YY        --
GET /jobs/{id}/output/{stream}          Y-   Yn       YY    YY        --
GET /output                             Y-   Yn       YY    YY        --
POST /jobs/{id}/cancel                  Y-   nn       YY    nn        --
POST /jobs/{id}/hold                    Y-   nn       YY    nn        --
POST /jobs/{id}/release                 Y-   nn       YY    nn        --
POST /jobs/{id}/suspend                 Y-   nn       YY    nn        --
POST /jobs/{id}/resume                  Y-   nn       YY    nn        --
POST /jobs/{id}/requeue                 Y-   nn       YY    nn        --
PATCH /jobs/{id}                        Y-   nn       YY    nn        --
DELETE /jobs/{id}                       Y-   nn       YY    nn        --
POST /bulk/jobs                         YY   nn       YY    nn        YY
POST /bulk/{action}                     Y-   nn       YY    nn        --
GET /events                             Y-   YY       YY    YY        --
GET /submissions                        Y-   YY       YY    YY        --
GET /jobs/{id}/files                    Y-   Yn       YY    YY        --
GET /jobs/{id}/files/{path}             Y-   Yn       YY    YY        --
POST /jobs/{id}/pack                    Y-   Yn       YY    YY        --
PUT /jobs/{id}/files/{path}             Y-   nn       Yn    nn        --
POST /jobs/{id}/unpack                  Y-   nn       Yn    nn        --
POST /jobs/{id}/start                   Y-   nn       Yn    nn        --
GET /files                              YY   nn       YY    nn        nn
GET /files/tree                         YY   nn       YY    nn        nn
GET /files/content                      YY   nn       YY    nn        nn
POST /files/pack                        YY   nn       YY    nn        nn
PUT /files/content                      YY   nn       YY    nn        nn
POST /files/unpack                      YY   nn       YY    nn        nn
PUT /files/directory                    YY   nn       YY    nn        nn
DELETE /files                           YY   nn       YY    nn        nn
GET /leftovers                          Y-   Y-       Y-    Y-        nn
POST /leftovers/remove                  Y-   nn       YY    nn        nn
PATCH /service                          nn   nn       YY    nn        nn
POST /tokens                            YY   YY       YY    nn        nn
GET /tokens                             Y-   Y-       YY    --        --
DELETE /tokens/{id}                     Y-   Y-       YY    nn        nn
GET /drain                              nn   nn       YY    nn        nn
bes:CreateActivity                      YY   nn       YY    nn        YY
bes:GetActivityStatuses                 Y-   YY       YY    YY        --
bes:GetActivityDocuments                Y-   Yn       YY    YY        --
bes:TerminateActivities                 Y-   nn       YY    nn        --
bes:GetFactoryAttributesDocument        Y-   YY       YY    YY        --
own:CreateActivities                    YY   nn       YY    nn        YY
own:ControlActivities                   Y-   nn       YY    nn        --
own:GetLeftovers                        Y-   Y-       Y-    Y-        nn
own:RemoveLeftovers                     Y-   nn       YY    nn        nn
mgmt:StopAcceptingNewActivities         nn   nn       YY    nn        nn
mgmt:StartAcceptingNewActivities        nn   nn       YY    nn        nn
own:Drain                               nn   nn       YY    nn        nn
"""
ROWS = {line[:40].strip(): line[40:].split() for line in TABLE.splitlines()[2:]}

PLUGIN = '''
async def drain(call) -> Template:
    """Only an administrator may."""
    return Template(name="drained", version=None, description=None, default=False)

async def by_soap(call):
    pass

@hookimpl
def besgate_operations():
    yield RestOperation("drain", drain, Permission.MANAGE)
    yield SoapOperation(namespace="urn:besgate:bes:1", name="Drain", action_prefix="urn:site",
                        handler=by_soap, permission=Permission.MANAGE)
'''
COUNT = """<bes:ActivityDocument><jsdl:JobDefinition><jsdl:JobDescription><jsdl:Application>
  <jsdl:ApplicationName>count</jsdl:ApplicationName>
</jsdl:Application></jsdl:JobDescription></jsdl:JobDefinition></bes:ActivityDocument>"""
BODIES = {
    "POST /jobs": {"application": "count"},
    "POST /bulk/jobs": {"jobs": [{"application": "count"}]},
    "PATCH /jobs/{id}": {"resources": {"priority": 1}},
    "PATCH /service": {"accepting": True},
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("roles")
    tables = {
        "plugins.templates.directory": ROOT / "examples/templates",
        "files.roots": [root / "files"],
        # All five own the same jobs, as an observer could not submit any.
        "plugins.map.rules": [
            {"identity": name, "owner": "user", "accounts": [Login.current().user], "shell": True}
            for name in CALLERS
        ],
    }
    with serving(root, tables, install_plugin(root, PLUGIN)) as service:
        service.tokens = {
            role.value: service.add_user(role, role) for role in Role if role != "admin"
        }
        service.tokens |= {"admin": service.token, "other": service.add_user("other")}
        for name in ("read-only", "templates"):
            limit = {"read_only": True} if name == "read-only" else {"templates": ["count"]}
            service.tokens[name] = service.add_user(name, Role.ADMIN, **limit)
        service.ended = {}
        for owner in ("user", "other"):
            client = service.client_for(service.tokens[owner])
            service.ended[owner] = client.wait(client.submit(sh("touch f")).id, 60)
        yield service


def test_the_table_has_every_operation(service):
    paths = http("GET", f"{service.url}/api/v1/openapi.json").json()["paths"]
    # Those of a plugin that happens to be installed too are for its own tests to cover.
    listed = json.loads(service.cli("plugins", "--json").stdout)
    ours = (p for p in listed if p["distribution"] in ("besgate", "site-plugin"))
    names = (p["name"] for p in ours if p["kind"] == "operation")
    foreign = {p["name"].split()[-1] for p in listed if p["distribution"].startswith("besgate-")}
    paths = {path: paths[path] for path in paths if path.removeprefix("/api/v1/") not in foreign}
    plugged_in = [name for name in names if f"/api/v1/{name}" not in paths]
    offered = {
        *(f"{m.upper()} {path.removeprefix('/api/v1')}" for path in paths for m in paths[path]),
        *(f"bes:{each.name}" for each in factory.factory({}, "")),
        *(f"mgmt:{each.name}" for each in factory.MANAGING),
        *(f"own:{name}" for name in (*plugged_in, *(each.name for each in control.OPERATIONS))),
    }
    assert offered == set(ROWS)
    assert set(CALLERS) >= set(Role)


@pytest.mark.parametrize("operation", ROWS)
def test_who_may(service, operation, gate):
    results = [
        "".join(attempt(service, operation, caller, owner, gate) for owner in ("user", "other"))
        for caller in CALLERS
    ]
    assert dict(zip(CALLERS, results, strict=True)) == dict(
        zip(CALLERS, ROWS[operation], strict=True)
    )


def with_leftovers(service, operation, caller, owner):
    (home := Path(tempfile.mkdtemp(dir=service.root))).joinpath("stdout").touch()
    ended = {"phase": "done", "state": "Finished", "outcome": "succeeded", "ended_at": 2.0}
    with service.store() as store:
        new = new_job(owner=owner, account=service.ended[owner].account, home=str(home), **ended)
        (job,) = store.jobs.add([new])
        store.jobs.delete([job.id], left=[job.id])
    token, removes = service.tokens[caller], "remove" in operation.lower()
    if "/" in operation:
        method, path = operation.split()
        text = service.http(method, f"/api/v1{path}", token, json={"ids": [job.id]}).text
    else:
        reply = Soap(service, caller, token).call(operation, reference(job.id) if removes else "")
        text = " ".join([*reply.faults, *reply.texts("//own:Path")])
    if "not-authorized" in text or "NotAuthorized" in text:
        return "n" if home.exists() else "!"
    return "Y" if (not home.exists() if removes else str(home) in text) else "-"


def attempt(service, operation, caller, owner, gate):
    if "leftovers" in operation.lower():
        return with_leftovers(service, operation, caller, owner)
    job, cancels = service.ended[owner], "cancel" in operation or "Terminate" in operation
    if cancels:
        job = service.client_for(service.tokens[owner]).submit(gate.job())
    elif operation == "DELETE /jobs/{id}":
        job = (client := service.client_for(service.tokens[owner])).submit(sh("true", hold=True))
        client.wait(client.cancel(job.id).id, 60)
    try:
        result = (by_rest if "/" in operation else by_soap)(service, operation, caller, job)
        if cancels:
            assert service.client.get(job.id).cancel_requested == (result == "Y")
            service.client.cancel(job.id)
        assert service.client.info().accepting == ("Stop" not in operation or result != "Y")
        return result
    finally:
        service.client.set_accepting(True)


def by_rest(service, operation, caller, job):
    method, path = operation.split()
    subject = job.id
    if "/tokens" in path:
        subject = a_token_of(service, caller if job.owner == "user" else "other")
    words = {"stream": "stdout", "path": "f", "term": "usage_record_format", "action": "hold"}
    url = "/api/v1" + path.format(id=subject, **words)
    selects = operation in ("GET /jobs", "GET /usage", "GET /reports/{term}")
    query = {"activity_id_range": f"{job.id}..{job.id}"} if selects else {}
    query |= {"jobs": job.id} if path in ("/events", "/submissions", "/output") else {}
    if path.startswith("/files"):
        (folder := service.root / "files").mkdir(exist_ok=True)
        (folder / "f").touch()
        query = {"path": folder / ("d" if "directory" in path else "f")}
    body = {"ids": [job.id]} if "{action}" in path else BODIES.get(operation)
    if path.endswith("/pack"):
        body = {"paths": [str(query.pop("path", "f"))]}
    given = {"data": bytes(1024)} if path.endswith("/unpack") else {"json": body}
    reply = service.http(method, url, service.tokens[caller], params=query, **given)
    for problem, result in (("wrong-state", "Y"), ("unknown-job", "-"), ("not-authorized", "n")):
        if f":problem:{problem}" in reply.text:  # only past the guards does the state count
            return result
    if not reply.ok:
        hidden = reply.status_code == 404 or "you have no token" in reply.text
        return "-" if hidden else {403: "n"}[reply.status_code]
    if selects:
        return "Y" if next(iter(reply.json().values())) else "-"
    return "-" if operation == "GET /tokens" and subject not in reply.text else "Y"


def a_token_of(service, name):
    """Not the one that they call with. A limited token cannot get one, so the store is asked."""
    token, _ = new_token(identity=name, role=Role.USER, created_at=time.time())
    with service.store() as store:
        assert store.tokens.add(token, 100)
    return token.id


def by_soap(service, operation, caller, job):
    content = {
        "bes:CreateActivity": COUNT,
        "own:CreateActivities": COUNT,
        "bes:GetFactoryAttributesDocument": basic_filter(True, False),
    }.get(operation, reference(job.id) if operation.startswith("bes:") else "")
    soap = Soap(service, caller, service.tokens[caller])
    if operation == "own:Drain":  # which no official schema has
        reply = http("POST", soap.url, data=soap.envelope(f"<{operation}/>"))
        return "n" if "NotAuthorizedFault" in reply.text else {200: "Y"}[reply.status_code]
    reply = (
        soap.control("hold", job.id) if "Control" in operation else soap.call(operation, content)
    )
    if reply.faults not in ([], ["CantApplyOperationToCurrentStateFault"]):
        return {"NotAuthorizedFault": "n", "UnknownActivityIdentifierFault": "-"}[reply.faults[0]]
    assert reply.status == 200, reply.message
    return "-" if "Attributes" in operation and str(job.id) not in reply.texts("//own:Id") else "Y"


@pytest.mark.parametrize(
    "fields",
    [
        {"application": "other"},
        {"executable": "/bin/sh"},
        {"setup": ["id"]},
        {"environment": {"LD_PRELOAD": "x"}},
        {"stdout": "/home/x/.profile"},
        {"working_directory": "/"},
        {"backend": "local"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_token_for_templates_runs_nothing_else(service, fields):
    with pytest.raises(NotAuthorized) as refusal:
        service.client_for(service.tokens["templates"]).submit(
            Job(**{"application": "count"} | fields)
        )
    assert refusal.value.names == tuple(fields)
