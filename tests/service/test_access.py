"""Nobody gets in without a credential, and nobody sees another's jobs."""

import json
import stat

import attrs
import pytest

from besgate import Client
from besgate.model import NotAuthenticated, NotAuthorized, UnknownJob
from support import sh
from support.service import http
from support.soap import Soap, username_token

OPERATIONS = [
    *(f"bes:{name}" for name in ("CreateActivity", "GetActivityStatuses", "TerminateActivities")),
    *(f"bes:{name}" for name in ("GetActivityDocuments", "GetFactoryAttributesDocument")),
    *(f"mgmt:{verb}AcceptingNewActivities" for verb in ("Stop", "Start")),
]


@pytest.fixture(scope="module")
def bob(service):
    return service.add_user("bob")


def test_every_rest_operation_needs_a_credential(service):
    paths = http("GET", f"{service.url}/api/v1/openapi.json").json()["paths"]
    requests = [
        (m, path.format(id=1, stream="stdout", path="f", term="node_status", action="hold"))
        for path in paths
        for m in paths[path]
        if path != "/api/v1/login"
    ]
    assert len(requests) > 10
    for method, path in requests:
        response = http(method, service.url + path)
        assert (response.status_code, "Bearer" in response.headers["www-authenticate"]) == (
            401,
            True,
        )


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_soap_operation_needs_a_credential(soap, operation):
    reply = soap.call(operation, header="")
    assert (reply.faults, reply.texts("//faultcode")) == (["NotAuthorizedFault"], ["soap:Client"])


def test_a_token_works_as_a_bearer_token_and_as_a_password(service, bob):
    soap = Soap(service, "bob", bob)
    request = soap.envelope("<bes:GetActivityStatuses/>", header="")
    for options in ({"auth": ("bob", bob)}, {"headers": {"Authorization": f"bearer {bob}"}}):
        assert http("GET", f"{service.url}/api/v1/jobs", **options).status_code == 200
        assert soap.post(request, **options).status == 200
    assert soap.statuses().status == 200


def test_wrong_credentials(service, soap, bob):
    for user, password in (("bob", "guess"), ("bob", ""), ("admin", bob), ("", bob)):
        assert http("GET", f"{service.url}/api/v1/jobs", auth=(user, password)).status_code == 401
        reply = soap.call("bes:GetActivityStatuses", header=username_token(user, password))
        assert reply.faults == ["NotAuthorizedFault"]
    for header in ("Bearer", "Bearer \xe9", "Basic !!!", "Basic \xe9", "Digest x", bob):
        response = service.http("GET", "/api/v1/jobs", headers={"Authorization": header})
        assert (response.status_code, bob in response.text) == (401, False)


def test_another_sites_page_cannot_use_a_remembered_password(service, bob):
    options = {"auth": ("bob", bob), "headers": {"Sec-Fetch-Site": "cross-site"}}
    assert http("POST", f"{service.url}/api/v1/jobs", **options).status_code == 401


def test_a_user_sees_and_cancels_only_their_own_jobs(service, bob, gate):
    theirs, client, soap = (
        service.client.submit(gate.job()),
        Client(service.url, bob),
        Soap(service, "bob", bob),
    )
    own = client.submit(gate.job())
    for operation in (client.get, client.cancel, client.events, client.description, client.output):
        with pytest.raises(UnknownJob):
            operation(theirs.id)
    assert service.http("GET", f"/api/v1/jobs/{theirs.id}/jsdl", bob).status_code == 404
    for operation in (soap.statuses, soap.terminate, soap.documents):
        assert operation(theirs.id).faults == ["UnknownActivityIdentifierFault"]
    assert [job.id for job in client.jobs()] == [own.id]
    assert soap.attributes().texts("//bes:TotalNumberOfActivities | //own:Id") == ["1", str(own.id)]
    assert not service.client.get(theirs.id).cancel_requested
    assert service.client.cancel(own.id).cancel_requested


def test_management_needs_the_admin_role(service, bob):
    with pytest.raises(NotAuthorized, match="administrator"):
        Client(service.url, bob).set_accepting(False)
    assert Client(service.url, service.add_user("operator", "admin")).set_accepting(True).accepting


def test_tokens_are_stored_only_as_hashes(service, bob):
    assert stat.S_IMODE(service.state.stat().st_mode) == 0o700
    assert stat.S_IMODE((service.state / "client.toml").stat().st_mode) == 0o600
    stored = b"".join(path.read_bytes() for path in service.state.glob("besgate.db*"))
    if service.postgresql:
        with service.store() as store:
            stored = str(list(map(attrs.astuple, store.tokens.of(None)))).encode()
    assert b"bob" in stored
    for token in (bob, service.token):
        assert token.encode() not in stored + service.log.encode()


def test_user_add_list_and_remove(service):
    def user(*arguments):
        return service.cli("user", *arguments, *service.serve_arguments[1:])

    added = user("add", "carol")
    assert "carol shares the account" in added.stderr
    client = Client(service.url, added.stdout.strip())
    assert list(client.jobs()) == []
    client.submit(sh("true"))
    assert "exists" in user("add", "carol").stderr
    assert "not a user name" in user("add", "a:b").stderr
    assert "no account 'nosuchaccount'" in user("add", "dave", "--account", "nosuchaccount").stderr
    listed = {row["name"]: row["role"] for row in json.loads(user("list", "--json").stdout)}
    assert (listed["carol"], listed["admin"], "dave" in listed) == ("user", "admin", False)
    assert "did you mean 'carol'" in user("remove", "carl").stderr
    assert user("remove", "carol").returncode == 0
    with pytest.raises(NotAuthenticated):
        client.info()
    assert "would get them" in user("add", "carol", "--account", "nobody").stderr


def test_a_job_never_runs_as_another_account_than_its_users(service):
    client = Client(service.url, service.add_user("guest", account="nobody"))
    with pytest.raises(NotAuthorized, match="must run as nobody"):
        client.submit(sh("true"))
