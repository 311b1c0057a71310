"""Against a real provider. The tests hold its keys, so as to sign what it never would."""

import asyncio
import contextlib
import getpass
import json
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import jwt
import pytest
import requests
from cryptography.hazmat.primitives.asymmetric import rsa

from besgate.client import settings
from besgate.config import Config
from besgate.model import ConfigError, NotAuthenticated, NotAuthorized, ServiceUnavailable
from besgate_auth.provider import Provider as KeyKeeper
from support import eventually, missing, servers, sh
from support.service import BESGATE, free_port, isolated_environment, serving
from support.soap import Soap

ME = getpass.getuser()
KEYS = {name: rsa.generate_private_key(65537, 2048) for name in ("old", "new")}


class Provider:
    def __init__(self):
        self._port, self._process = free_port(), None
        self.issuer = f"http://127.0.0.1:{self._port}"

    def start(self, *names):
        self.stop()
        keys = [
            jwt.algorithms.RSAAlgorithm.to_jwk(KEYS[n], as_dict=True) | {"kid": n} for n in names
        ]
        keys = [{field: v for field, v in key.items() if field != "key_ops"} for key in keys]
        script = Path(__file__).with_name("provider.cjs")
        command = ["node", script, str(self._port), json.dumps({"keys": keys})]
        self._process = subprocess.Popen(command, env=os.environ | {"ACCOUNT": ME})
        eventually(self._listens)

    def _listens(self):
        assert self._process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def token(self, key="old", kid=None, **changes):
        claims = {"iss": self.issuer, "aud": "besgate", "sub": "7", "exp": time.time() + 600}
        claims |= {"preferred_username": ME, "groups": ["staff", "hpc"]} | changes
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(claims, KEYS[key], "RS256", {"kid": kid or key})


@pytest.fixture(scope="module")
def provider():
    found = ["node", "-e", "require.resolve('oidc-provider')"]
    if not shutil.which("node") or subprocess.run(found, capture_output=True).returncode:
        missing("Node.js, with the package oidc-provider in NODE_PATH")
    provider = Provider()
    try:
        provider.start("old")
        yield provider
    finally:
        provider.stop()


@pytest.fixture(scope="module")
def service(tmp_path_factory, provider):
    rule = {"identity": "campus:*", "claims": {"preferred_username": "{user}", "groups": "hpc"}}
    tables = {
        "server.authenticators": ["token", "campus", "down"],
        "limits.failed_logins_per_minute": 10_000,
        "plugins.oidc.campus": {
            "issuer": provider.issuer,
            "client_id": "besgate",
            "leeway": 0,
            "refresh_interval": 1,
        },
        "plugins.oidc.down": {"issuer": f"{provider.issuer}/down", "client_id": "besgate"},
        "plugins.map.rules": [rule | {"accounts": ["{user}"]}],
    }
    with serving(tmp_path_factory.mktemp("oidc"), tables) as service:
        yield service


def test_a_token_is_an_identity_and_its_claims_choose_the_account(service, provider):
    job = service.client_for(provider.token()).submit(sh("true"))
    assert (job.owner, job.account) == ("campus:7", ME)
    assert (
        Soap(service, "anyone", provider.token(aud=["x", "besgate"])).statuses(job.id).faults == []
    )
    with pytest.raises(NotAuthorized, match="no account"):
        service.client_for(provider.token(groups=["staff"])).info()


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"exp": 1}, "has expired"),
        ({"exp": None}, "lacks the claim exp"),
        ({"nbf": 2**32}, "not valid yet"),
        ({"aud": "another"}, "another audience"),
        ({"aud": None}, "lacks the claim aud"),
        ({"sub": None}, "lacks the claim sub"),
        ({"sub": ""}, "empty"),
        ({"iss": "https://elsewhere.invalid"}, "token is not valid"),
        ({"key": "new", "kid": "old"}, "none of the provider's keys"),
    ],
    ids=str,
)
def test_tokens_that_are_refused(service, provider, changes, said):
    token = provider.token(**changes)
    with pytest.raises(NotAuthenticated, match=said) as refusal:
        service.client_for(token).info()
    told = str(refusal.value) + service.log + (service.state / "audit.log").read_text()
    assert token.rpartition(".")[2] not in told


@pytest.mark.parametrize(("algorithm", "key"), [("none", None), ("HS256", "k" * 32)])
def test_only_a_public_keys_signature_counts(service, provider, algorithm, key):
    claims = jwt.decode(provider.token(), options={"verify_signature": False})
    with pytest.raises(NotAuthenticated, match="not signed with a public key"):
        service.client_for(jwt.encode(claims, key, algorithm, {"kid": "old"})).info()


def test_a_provider_whose_keys_cannot_be_had_is_no_verdict_on_the_token(service, provider):
    with pytest.raises(ServiceUnavailable, match="cannot get the keys"):
        service.client_for(provider.token(iss=f"{provider.issuer}/down")).info()


def test_keys_are_not_fetched_through_a_redirect_that_leaves_https():
    with servers.scripted() as web:
        away, path = f"ftp://127.0.0.1:{free_port()}/keys", "/.well-known/openid-configuration"
        web.answers[path] = lambda request: request.reply(b"", 302, Location=away)
        keeper = KeyKeeper(web.url, None, 60)
        with pytest.raises(ServiceUnavailable, match="/keys' is not an https URL"):
            asyncio.run(keeper.keys("any", "RS256"))


def in_a_browser(page, **answer):
    with requests.Session() as browser:
        browser.trust_env = False
        shown = browser.get(page)
        for more in ({}, answer):
            fields = dict(re.findall(r'name="(xsrf|user_code)" value="([^"]*)"', shown.text))
            shown = browser.post(page.partition("?")[0], fields | more)


@pytest.mark.parametrize("answer", ["confirm", "abort"])
def test_login_by_the_device_flow(service, tmp_path, answer):
    """The provider demands PKCE."""
    command, environment = [*BESGATE, "login", service.url], isolated_environment(tmp_path)
    environment["no_proxy"] = "127.0.0.1"
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as login:
        try:
            in_a_browser(
                re.search(r"open (\S+) and", login.stderr.readline())[1], **{answer: "yes"}
            )
            said = login.communicate(timeout=60)[1]
        finally:
            login.kill()
    path = tmp_path / "config/besgate/client.toml"
    if answer == "abort":
        assert (login.returncode, "refused the login" in said, path.exists()) == (1, True, False)
        return
    assert login.returncode == 0, said
    me = service.client_for(settings.read(path).token).whoami()
    assert (me.name, me.accounts, bool(me.token_id)) == ("campus:248289761001", (ME,), True)


def test_keys_are_rotated_and_outlast_an_outage(service, provider):
    def works(key):
        with contextlib.suppress(NotAuthenticated, ServiceUnavailable):
            return bool(service.client_for(provider.token(key)).info())
        return False

    assert (works("old"), works("new")) == (True, False)
    provider.stop()
    eventually(lambda: works("old") and f"keys of {provider.issuer}:" in service.log)
    assert works("old")
    provider.start("new")
    eventually(lambda: works("new"))
    assert not works("old")
    provider.start("old")


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"a": {"issuer": "http://login.example.org", "audience": "x"}}, "not an https URL"),
        ({"a": {"issuer": "https://a"}}, "needs an audience"),
        ({"unix": {"issuer": "https://a", "audience": "x"}}, "already has"),
        ({"token": {"issuer": "https://a", "audience": "x"}}, "cannot be an authenticator's name"),
        ({"issuer": "https://a"}, "expected a table"),
    ],
)
def test_a_mistake_in_the_settings_is_named(table, said):
    with pytest.raises(ConfigError, match=said):
        Config(plugins={"oidc": table}).open_hooks()


def test_the_ca_can_be_under_the_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    table = {"issuer": "https://127.0.0.1", "audience": "a", "ca": "~/absent.pem"}
    with pytest.raises(ConfigError, match=f"from {tmp_path}/absent.pem"):
        Config(plugins={"oidc": {"lab": table}}).open_hooks()


def test_a_name_cannot_pass_to_another_issuer(start_service):
    def tables(**settings):
        return {"plugins.oidc.campus": {"client_id": "besgate", **settings}}

    first, second = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    start_service(tables(issuer=first)).stop()
    with pytest.raises(AssertionError, match=f"campus has been {first}"):
        start_service(tables(issuer=second))
    start_service(tables(issuer=second, former_issuer=first)).stop()
    assert start_service(tables(issuer=second)).running
