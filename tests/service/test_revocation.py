"""A front remembers tokens and bars, and still sees at once what another process has changed."""

import asyncio
import contextlib
import time

import pytest

from besgate.admin.users import UserRegistry
from besgate.config import Config
from besgate.hookspecs import Credential
from besgate.model import NotAuthenticated, NotAuthorized, Role
from besgate.model.access import TokenRequest
from besgate.process.login import Login
from besgate.service.access.authorize import Authorizer
from besgate.service.access.callers import Audit
from besgate.store import Store
from besgate.store.database import Connection


@pytest.fixture
def ann(new_place, tmp_path):
    """A function that enters as her, as it has once already; and another process's store."""
    place, config, audit = new_place(), Config(state=tmp_path), Audit(tmp_path)
    with (
        contextlib.closing(Store(place)) as own,
        contextlib.closing(Store(place)) as other,
        asyncio.Runner() as runner,
    ):
        token = UserRegistry(other, audit).add("ann", Login.current().user, Role.USER)
        authorizer = Authorizer(config, own, config.open_hooks(), None, audit)

        async def together(count):
            credential = Credential(secret=token)
            requests = (authorizer.enter(credential, "::1", number) for number in range(count))
            return await asyncio.gather(*requests)

        def enter(count=1):
            return runner.run(together(count))[0]

        assert enter().name == "ann"
        yield enter, other


@pytest.mark.parametrize(
    "revoke",
    [
        lambda store: store.tokens.remove(store.tokens.of("ann")[0].id),
        lambda store: store.users.remove("ann"),
        lambda store: store.users.offboard("ann"),
        lambda store: [store.users.bind(Login.current().user, uid) for uid in (1, 2)],
    ],
    ids=["revoked", "removed", "offboarded", "new uid"],
)
def test_a_token_ends_at_the_next_request(ann, revoke):
    enter, other = ann
    revoke(other)
    with pytest.raises(NotAuthenticated, match="not valid"):
        enter()


def test_a_known_token_still_expires(new_place, tmp_path, monkeypatch):
    config, audit = Config(state=tmp_path), Audit(tmp_path)
    with contextlib.closing(Store(new_place())) as store:
        wanted = TokenRequest(lifetime=60)
        token = UserRegistry(store, audit).add("ann", Login.current().user, Role.USER, wanted)
        authorizer = Authorizer(config, store, config.open_hooks(), None, audit)
        asyncio.run(authorizer.enter(Credential(secret=token), "::1", "connection"))
        later = time.time() + 61
        monkeypatch.setattr(time, "time", lambda: later)
        with pytest.raises(NotAuthenticated, match="expired"):
            asyncio.run(authorizer.enter(Credential(secret=token), "::1", "connection"))


@pytest.mark.parametrize("name", ["ann", Login.current().user])
def test_a_bar_begins_and_ends_at_the_next_request(ann, name):
    enter, other = ann
    other.users.set_barred(name, True)
    with pytest.raises(NotAuthorized, match="barred"):
        enter()
    other.users.set_barred(name, False)
    assert enter().name == "ann"


def test_requests_that_come_together_cost_one_statement(ann, monkeypatch):
    statements, read = [], Connection.read
    monkeypatch.setattr(Connection, "read", lambda *all_: statements.append(all_) or read(*all_))
    ann[0](5)
    assert len(statements) == 1
