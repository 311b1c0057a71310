"""Users that an administrator has added, everyone's tokens, bars, and the accounts' uids."""

import time
from collections.abc import Set

from besgate.model import clock
from besgate.store.commits import EVERY_UNFINISHED
from besgate.store.database import Connection, Repository, Table
from besgate.store.records import VIA, Removal, TokenRecord, User, is_barred

CLOSED = "closed"
"""The stored key that says that an administrator has stopped everyone's new jobs."""

_USERS = Table("users", User)
_TOKENS = Table("tokens", TokenRecord)
_REMOVALS = Table("removals", Removal)
_REVISE = "UPDATE counters SET value = value + 1 WHERE name = 'access'"
_FORGET_REMOVAL = "DELETE FROM removals WHERE name = ? AND at = ?"
# The tables that have such a column, other than those of users and tokens.
_NAMED_IN = {
    "owner": ("jobs", "past_jobs", "leftovers", "job_counts", "events", "requests"),
    "account": ("jobs", "past_jobs", "leftovers", "strays", "unconfirmed"),
}


def revoke(write: Connection, where: str, *values: object) -> int:
    """Remove tokens, and have every front forget those that it knows. Returns how many."""
    write.run(_REVISE)
    return int(write.run(f"DELETE FROM tokens WHERE {where}", *values).rowcount)


def begin_removal(write: Connection, removal: Removal) -> None:
    """The service finds their other tokens, by the site's map."""
    values = (removal.at, removal.name, None if removal.has_new_uid else removal.name)
    write.run("DELETE FROM users WHERE created_at <= ? AND (account = ? OR name = ?)", *values)
    # An identity's own are kept until then, for their claims.
    theirs = "created_at <= ? AND (account = ? OR identity = ?) AND identity NOT LIKE '%:%'"
    revoke(write, theirs, *values)
    write.run(_FORGET_REMOVAL, removal.name, removal.at)  # by an earlier restore
    _REMOVALS.insert(write, [removal])


def _set_aside(write: Connection, removal: Removal) -> None:
    """Give the former holder's rows a name that nobody can log in or run as."""
    name, mark = removal.name, f"#{removal.at:.0f}"
    users_of_it = write.column("SELECT DISTINCT owner FROM jobs WHERE account = ?", name)
    owners = {f"unix:{name}", f"pam:{name}"}
    owners |= {each for each in users_of_it if each.partition(VIA)[0].rpartition(":")[2] == name}
    for column, names in (("owner", owners), ("account", {name})):
        for table in _NAMED_IN[column]:
            rename = f"UPDATE {table} SET {column} = ? WHERE {column} = ?"
            write.run_many(rename, [(each + mark, each) for each in names])


class Users(Repository):
    def add(self, user: User, token: TokenRecord, *, replace: bool = False) -> bool:
        """False if the name is taken."""
        with self._database.write() as write:
            if replace:
                Users(write).remove(user.name)
            elif write.read("SELECT 1 FROM users WHERE name = ?", user.name):
                return False
            _USERS.insert(write, [user])
            _TOKENS.insert(write, [token])
        return True

    def remove(self, name: str) -> bool:
        """Remove a user and their tokens. False if there was neither."""
        with self._database.write() as write:
            revoked = revoke(write, "identity = ?", name)
            return bool(revoked + write.run("DELETE FROM users WHERE name = ?", name).rowcount)

    def all(self) -> list[User]:
        return _USERS.select(self._database, "ORDER BY name")

    def names(self) -> set[str]:
        """Of the users that were added or are barred, and of all who have owned jobs."""
        query = "SELECT name FROM users UNION SELECT owner FROM job_counts"
        return {*self._database.column(query), *self.bars()}

    def is_closed(self) -> bool:
        return bool(self._database.value("SELECT 1 FROM facts WHERE key = ?", CLOSED))

    def revision(self) -> int:
        """It changes with each bar, and each token that is revoked."""
        return int(self._database.value("SELECT value FROM counters WHERE name = 'access'"))

    def bars(self) -> frozenset[str]:
        return frozenset(self._database.column("SELECT name FROM bars"))

    def set_barred(self, name: str, barred: bool) -> None:
        with self._database.write() as write:
            write.run(_REVISE)
            write.run("DELETE FROM bars WHERE name = ?", name)
            if barred:
                write.insert("bars", name=name)

    def offboard(self, name: str) -> None:
        with self._database.write() as write:
            Users(write).set_barred(name, True)
            begin_removal(write, Removal(name, time.time(), has_new_uid=False))

    def bind(self, name: str, uid: int) -> float | None:
        """Note an account's uid. Returns when the name got it, or 0 if it has had no other; or None
        until the service has seen to what its former holder had."""
        known_uid = "SELECT uid FROM accounts WHERE name = ?"
        if self._database.value(known_uid, name) != uid:
            with self._database.write() as write:
                if (known := write.value(known_uid, name)) is None:
                    write.insert("accounts", name=name, uid=uid, since=0)
                elif known != uid:
                    now = time.time()
                    write.run(
                        "UPDATE accounts SET uid = ?, since = ? WHERE name = ?", uid, now, name
                    )
                    begin_removal(write, Removal(name, now, has_new_uid=True))
        if any(each.name == name and each.has_new_uid for each in self.removals()):
            return None
        return float(self._database.value("SELECT since FROM accounts WHERE name = ?", name))

    def removals(self) -> list[Removal]:
        return _REMOVALS.select(self._database, "ORDER BY at")

    def finish(self, removal: Removal) -> None:
        with self._database.write() as write:
            was_open = write.run(_FORGET_REMOVAL, removal.name, removal.at).rowcount
            if was_open and removal.has_new_uid:
                _set_aside(write, removal)

    def unfinished_jobs(self, names: Set[str], until: float) -> list[int]:
        """The jobs and sweeps that a bar on these names would hold."""
        query = f"""
            SELECT id, owner, account, coalesce(identity, '') FROM jobs
            WHERE {EVERY_UNFINISHED} AND parent IS NULL AND created_at <= ? ORDER BY id"""
        rows = self._database.read(query, until)
        return [n for n, *whose in rows if any(is_barred(names, each) for each in whose)]


class StoredTokens(Repository):
    def add(self, token: TokenRecord, limit: int) -> bool:
        """False if its identity has as many as the limit, or its parent has just been revoked."""
        own = "tokens WHERE identity = ?"
        with self._database.write() as write:
            write.run(f"DELETE FROM {own} AND expires_at <= ?", token.identity, clock.earliest())
            if token.parent and not write.read("SELECT 1 FROM tokens WHERE id = ?", token.parent):
                return False
            if write.value(f"SELECT count(*) FROM {own}", token.identity) >= limit:
                return False
            _TOKENS.insert(write, [token])
        return True

    def by_hash(self, token_hash: str) -> TokenRecord | None:
        return next(iter(_TOKENS.select(self._database, "WHERE hash = ?", token_hash)), None)

    def of(self, identity: str | None) -> list[TokenRecord]:
        """Oldest first. With no identity, everyone's."""
        if identity is None:
            return _TOKENS.select(self._database, "ORDER BY created_at")
        return _TOKENS.select(self._database, "WHERE identity = ? ORDER BY created_at", identity)

    def remove(self, token_id: str) -> None:
        """The tokens that were got with it go too."""
        with self._database.write() as write:
            revoke(write, "id = ?", token_id)
