"""A rule binds whom it names, however they log in, and one that names nobody stops the start."""

from types import SimpleNamespace

import pytest

from besgate import Job
from besgate.config import Config
from besgate.hookspecs import Applicant, Submitter
from besgate.model import ConfigError, Resources, UnsupportedFeature

BY_CERTIFICATE = Submitter("x509:/CN=Alice", "x509:/CN=Alice", "alice")


def is_bound(rule, submitter, **job):
    hooks = Config(plugins={"policy": {"ceilings": [rule | {"cpus": 1}]}}).open_hooks()
    try:
        hooks.admit(Job("true", resources=Resources(cpus=2), **job), submitter, lambda job: job)
    except UnsupportedFeature:
        return True
    return False


@pytest.mark.parametrize(
    "rule", [{"users": ["alice"]}, {"users": ["unix:alice"]}, {"accounts": ["a*"]}], ids=str
)
def test_a_rule_for_an_account_binds_whoever_runs_as_it(rule):
    other = Submitter("x509:/CN=Bob", "x509:/CN=Bob", "bob")
    assert (is_bound(rule, BY_CERTIFICATE), is_bound(rule, other)) == (True, False)
    assert is_bound(rule, other, user="alice")


def test_a_rule_for_an_identity_binds_it_under_another_owners_name():
    joined = Submitter("unix:alice", "x509:/CN=Alice", "alice")
    assert is_bound({"users": ["x509:*"]}, joined)
    assert not is_bound({"users": ["x509:/CN=Bob"]}, joined)


def test_an_exemption_does_not_spread_to_those_who_share_the_account():
    assert is_bound({"users": ["!alice"]}, BY_CERTIFICATE)
    assert not is_bound({"accounts": ["!alice"]}, BY_CERTIFICATE)


def test_a_quota_counts_an_accounts_identities_together():
    hooks = Config(plugins={"policy": {"quotas": [{"per": "account", "jobs": 1}]}}).open_hooks()
    first, second, other = (
        Applicant(id=n, owner=f"owner {n}", account=account, backend="b", resources=Resources())
        for n, account in enumerate(("alice", "alice", "bob"))
    )
    (round_,) = hooks.activation_filters()
    round_.count(first)
    assert round_.obstacle(second) == "it waits for the quota of 1 job for account alice"
    assert round_.obstacle(other) is None


def start(rule):
    owners = {"added", "unix:*", "x509:*"}
    site = SimpleNamespace(sole_account=None, calendars={"slurm": None}, owners=lambda: owners)
    hooks = Config(plugins={"policy": {"ceilings": [rule | {"cpus": 1}]}}).open_hooks()
    (call,) = (call for entry, call in hooks._calls["tasks"] if entry.name == "policy")
    return call.function(site)


@pytest.mark.parametrize(
    "rule",
    [
        *({"users": [name]} for name in ("nobody-such", "unix:nobody-such", "x590:*", "* via b")),
        *({"users": ["root", "campus:7"]}, {"users": ["!*"]}, {"queues": ["a", "!a*"]}),
        *({"accounts": ["nobody-such"]}, {"accounts": ["unix:*"]}, {"backends": ["slrum"]}),
    ],
    ids=str,
)
def test_a_rule_that_can_match_nobody(rule):
    with pytest.raises(ConfigError, match=rf"policy\.ceilings\[0\]\.{next(iter(rule))}: "):
        start(rule)


def test_rules_that_can_match():
    users = ["added", "root", "unix:root", "x509:/CN=A", "x509:/O=Lab/*", "* via added", "g*", "!b"]
    assert start({"users": users, "accounts": ["root", "p*"], "backends": ["s*"]}) == ()


def test_such_a_rule_stops_the_service(start_service):
    def tables(name):
        return {"plugins.policy.ceilings": [{"users": [name], "cpus": 1}]}

    (service := start_service(tables("admin"))).add_user("alice")
    service.stop()
    with pytest.raises(AssertionError, match="'alcie' can match nothing"):
        start_service(tables("alcie"))
    assert "Traceback" not in start_service(tables("alice")).log
