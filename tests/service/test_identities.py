"""Tokens, logins, portals, bars and the audit log."""

import contextlib
import getpass
import stat

import psutil
import pytest

from besgate import Client
from besgate.client import settings
from besgate.model import InvalidRequest, NotAuthenticated, NotAuthorized, UnknownJob
from besgate.model.access import TokenRequest
from support import eventually, sh
from support.fixtures import LOCAL
from support.service import http, install_plugin, isolated_environment, run_cli, serving
from support.soap import Soap

ME = getpass.getuser()
PLUGIN = """
class Badge(Authenticator):
    name = "badge"
    async def authenticate(self, credential):
        kind, _, name = (credential.secret or "").partition("=")
        return Identity(name, claims={"floor": 2}) if kind == "badge" else None

@hookimpl
def besgate_authenticators():
    return [Badge()]
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("id")
    tables = {
        "backends.local": LOCAL | {"slots": 1},
        "server": {"socket": root / "s", "authenticators": ["token", "unix", "badge"]},
        "limits": {"token_lifetime": "1d", "failed_logins_per_minute": 1000},
        "plugins.map.rules": [
            {"identity": "badge:guest*", "claims": {"floor": 2}, "accounts": [ME]},
            {"identity": f"badge:{ME}", "accounts": [ME]},
            *({"identity": name, "portal": True} for name in ("gateway", "lapsed")),
            {"identity": "{user} via lapsed", "accounts": ["{user}"]},
            {"identity": "carol via gateway", "owner": "carol"},
        ],
    }
    with serving(root, tables, install_plugin(root, PLUGIN)) as service:
        service.socket_url = f"unix:{root}/s"
        yield service


@pytest.fixture(scope="module")
def gateway(service):
    return service.add_user("gateway")


def test_a_token_expires(service):
    client = Client(service.socket_url)
    brief = client.create_token(lifetime=1)
    with pytest.raises(NotAuthenticated, match="has expired"):
        eventually(lambda: not service.client_for(brief.secret).info())
    assert brief.id not in [token.id for token in client.tokens()]
    with pytest.raises(InvalidRequest, match="at most 1d"):
        client.create_token(lifetime=2 * 86400)


def test_a_token_cannot_outlive_the_one_that_it_was_got_with(service):
    parent = Client(service.socket_url).create_token(lifetime=600)
    child = service.client_for(parent.secret).create_token()
    assert (child.user, child.expires_at) == (f"unix:{ME}", parent.expires_at)
    assert service.client_for(child.secret).whoami().token_id == child.id
    Client(service.socket_url).revoke_token(parent.id)
    for token in (parent, child):
        with pytest.raises(NotAuthenticated, match="not valid"):
            service.client_for(token.secret).info()


def test_a_token_keeps_its_identitys_claims_and_works_as_a_password(service):
    token = service.client_for("badge=guest1").create_token().secret
    assert service.client_for(token).whoami().accounts == (ME,)
    assert service.client_for(token, user="guest1").whoami().name == "badge:guest1"
    assert service.client_for(token, user="badge:guest1").whoami().name == "badge:guest1"
    assert Soap(service, "badge:guest1", token).statuses().status == 200


def test_one_name_from_three_authenticators_is_three_people(service):
    clients = [
        Client(service.socket_url),
        service.client_for(f"badge={ME}"),
        service.client_for(service.add_user(ME)),
    ]
    jobs = [client.submit(sh("true"), key="same") for client in clients]
    assert [job.owner for job in jobs] == [f"unix:{ME}", f"badge:{ME}", ME]
    assert [[job.id for job in client.jobs()] for client in clients] == [[job.id] for job in jobs]


def test_an_identity_that_is_mapped_to_nothing_stays_out(service):
    with pytest.raises(NotAuthorized, match="maps badge:stranger to no account"):
        service.client_for("badge=stranger").nodes()


def test_a_wrong_secret_is_not_made_good_by_the_connection(service):
    with pytest.raises(NotAuthenticated):
        Client(service.socket_url, "guess").info()


def test_a_portal_says_on_whose_behalf(service, gateway):
    dan, eva = (service.client_for(gateway, on_behalf_of=name) for name in ("dan", "eva"))
    job = dan.wait(dan.submit(sh("true")).id, 60)
    assert (job.owner, job.account) == ("dan via gateway", ME)
    for other in (eva, service.client_for(gateway)):
        with pytest.raises(UnknownJob):
            other.get(job.id)
    soap = Soap(service, "gateway", gateway, headers={"Besgate-On-Behalf-Of": "dan"})
    assert soap.statuses(job.id).states == ["Finished"]
    assert [total.name for total in service.client.usage(where={"owner": job.owner})] == [job.owner]
    assert list(service.client.jobs({"user_name": job.owner})) == []
    assert service.audit("submit", job=job.id, user=job.owner, identity="gateway")
    assert service.client_for(gateway, on_behalf_of="carol").whoami().name == "carol"
    with pytest.raises(NotAuthorized, match="cannot manage tokens"):
        dan.create_token()
    for name in ("", "a b", "unix:root", "x" * 129):
        with pytest.raises(InvalidRequest, match="portal's user"):
            service.client_for(gateway, on_behalf_of=name).info()


def test_a_portal_whose_account_is_out_brings_nobody_in(service):
    token = service.add_user("lapsed", account="nobody")
    with pytest.raises(NotAuthorized, match="must run as nobody"):
        service.client_for(token, on_behalf_of=ME).info()


@pytest.mark.parametrize("wanted", [{"lifetime": 0}, {"lifetime": 1e13}, {"label": "x" * 201}])
def test_a_bad_request_for_a_token_is_named(wanted):
    with pytest.raises(InvalidRequest, match=next(iter(wanted))):
        TokenRequest(**wanted)


def test_nobody_else_may(service):
    with pytest.raises(NotAuthorized, match="not a portal"):
        service.client_for(service.token, on_behalf_of="dan").info()


def test_one_command_bars_a_user_and_holds_their_waiting_jobs(service, gateway, gate):
    client = service.client_for(gateway, on_behalf_of="carol")
    running, waiting = client.submit(gate.job()), client.submit(sh("true"))
    gate.wait_for_start()
    assert service.cli("user", "bar", "gateway", "--state", service.state).stderr == ""
    with pytest.raises(NotAuthorized, match="barred"):
        client.get(running.id)
    gate.open()
    assert service.client.wait(running.id, 60).outcome == "succeeded"
    assert service.run(sh("true")).outcome == "succeeded"  # which came later, and needed the slot
    assert service.client.get(waiting.id).native_id is None
    assert service.cli("user", "unbar", "gateway", "--state", service.state).returncode == 0
    assert client.wait(waiting.id, 60).outcome == "succeeded"
    assert service.audit("bar", name="gateway")


@pytest.mark.parametrize(
    "before",
    [
        '\ufeff# mine\r\n[services.old]\r\nurl = "http://old"\r\ntoken = "kept"  # why\r\n',
        'url = "http://old"\ntoken = "kept"\n',
    ],
    ids=["named", "a copy of the service's"],
)
def test_login_and_logout_keep_the_rest_of_the_file(service, tmp_path, before):
    environment, path = isolated_environment(tmp_path), tmp_path / "config/besgate/client.toml"
    path.parent.mkdir(parents=True)
    path.write_text(before)
    logged_in = run_cli("login", service.socket_url, "--read-only", environment=environment)
    token = settings.read(path).token
    assert (logged_in.returncode, token in logged_in.stderr + logged_in.stdout) == (0, False)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert service.client_for(token).whoami().permissions == ("read",)
    assert run_cli("logout", environment=environment).returncode == 0
    with pytest.raises(NotAuthenticated):
        service.client_for(token).info()
    assert [address.token for address in settings.read_all(path).services.values()] == [
        "kept",
        None,
    ]
    assert path.read_text().count("#") == before.count("#")


def test_login_refuses_to_go_in_clear(tmp_path):
    refused = run_cli("login", "http://hpc.invalid", environment=isolated_environment(tmp_path))
    assert "not https" in refused.stderr


def test_the_audit_log_says_who_did_what_to_which_job(service, gate):
    owner, other = (service.client_for(service.add_user(name)) for name in ("gus", "hal"))
    job = owner.submit(gate.job(name='"}\n{"action": "forged'))
    with pytest.raises(UnknownJob):
        other.cancel(job.id)
    with pytest.raises(NotAuthorized):
        other.submit(sh("true", user='x"} {"action": "forged'))
    service.client.output(job.id)
    service.client.cancel(job.id)
    (submitted,) = service.audit("submit", job=job.id)
    assert submitted.items() >= {"user": "gus", "account": ME, "address": "127.0.0.1"}.items()
    assert submitted["token"] == owner.whoami().token_id
    assert [entry.get("jobs") for entry in service.audit("refused", user="hal")] == [[job.id], None]
    for action in ("read output", "cancel"):
        assert service.audit(action, user="admin", job=job.id, owner="gus")
    assert service.audit("forged") == []


def test_no_secret_is_kept_or_shown(service):
    token = Client(service.socket_url).create_token().secret
    job = service.client_for(token).submit(sh("true"))
    replies = [
        http("GET", f"{service.url}/api/v1/jobs", auth=(token, "hunter2")).text,
        http("GET", f"{service.url}/api/v1/jobs", auth=("nobody", token)).text,
        service.http("GET", "/api/v1/jobs", f"{token}x").text,
        service.http("DELETE", f"/api/v1/tokens/{token}").text,
        service.http("GET", "/api/v1/tokens").text,
        Soap(service, "nobody", token).statuses(job.id).content.decode(),
    ]
    assert len(service.audit("failed login")) >= 4
    service.client.wait(job.id)  # so that all its files are there

    def read_all():
        with contextlib.suppress(FileNotFoundError):  # renamed into place: read it by its new name
            files = [p for p in service.state.rglob("*") if p.is_file() and p.name != "client.toml"]
            return [file.read_text("latin-1") for file in files]

    kept = eventually(read_all)
    processes = [service.process.pid, *(worker.pid for worker in service.descendants("worker"))]
    shown = [repr(psutil.Process(pid).as_dict(["cmdline", "environ"])) for pid in processes]
    everything = "".join([*replies, *shown, service.log, *kept])
    assert [secret for secret in (token, service.token, "hunter2") if secret in everything] == []
