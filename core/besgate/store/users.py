"""Users that an administrator has added, everyone's tokens, bars, and the accounts' uids."""

import time
from collections.abc import Set

import attrs
from sqlalchemy import Connection, bindparam, func, select, union

from besgate.model import clock
from besgate.store.database import Prepared, Repository
from besgate.store.records import VIA, Removal, TokenRecord, User, is_barred
from besgate.store.tables import (
    EVERY_UNFINISHED,
    accounts,
    bars,
    job_counts,
    jobs,
    metadata,
    removals,
    tokens,
    users,
)

_TOKEN = Prepared(select(tokens).where(tokens.c.hash == bindparam("hash")))
_TOKEN_FIELDS = tokens.c.keys()
_BARS = Prepared(select(bars.c.name))


def begin_removal(write: Connection, removal: Removal) -> None:
    """The service finds their other tokens, by the site's map."""
    name = removal.name
    for table, column in ((users, users.c.name), (tokens, tokens.c.identity)):
        theirs = (table.c.account == name) | ((column == name) & (not removal.has_new_uid))
        if table is tokens:  # an identity's own are kept until then, for their claims
            theirs &= ~tokens.c.identity.contains(":")
        write.execute(table.delete().where(theirs, table.c.created_at <= removal.at))
    write.execute(removals.delete().filter_by(name=name, at=removal.at))  # by an earlier restore
    write.execute(removals.insert(), attrs.asdict(removal))


def _set_aside(write: Connection, removal: Removal) -> None:
    """Give the former holder's rows a name that nobody can log in or run as."""
    name, mark = removal.name, f"#{removal.at:.0f}"
    users_of_it = write.scalars(select(jobs.c.owner).where(jobs.c.account == name).distinct())
    owners = {f"unix:{name}", f"pam:{name}"}
    owners |= {each for each in users_of_it if each.partition(VIA)[0].rpartition(":")[2] == name}
    for table in set(metadata.sorted_tables) - {users, tokens}:
        for key, names in (("owner", owners), ("account", {name})):
            if (column := table.c.get(key)) is not None:
                write.execute(table.update().where(column.in_(names)).values({key: column + mark}))


def set_bar(write: Connection, name: str, barred: bool) -> None:
    write.execute(bars.delete().where(bars.c.name == name))
    if barred:
        write.execute(bars.insert(), {"name": name})


class Users(Repository):
    def add(self, user: User, token: TokenRecord, *, replace: bool = False) -> bool:
        """False if the name is taken."""
        named = users.c.name == user.name
        with self._database.write() as write:
            if replace:
                write.execute(users.delete().where(named))
                write.execute(tokens.delete().where(tokens.c.identity == user.name))
            elif write.execute(select(users.c.name).where(named)).first():
                return False
            write.execute(users.insert(), attrs.asdict(user))
            write.execute(tokens.insert(), attrs.asdict(token))
        return True

    def remove(self, name: str) -> bool:
        """Remove a user and their tokens. False if there was neither."""
        with self._database.write() as write:
            revoked = write.execute(tokens.delete().where(tokens.c.identity == name)).rowcount
            return write.execute(users.delete().where(users.c.name == name)).rowcount + revoked > 0

    def all(self) -> list[User]:
        rows = self._database.read(select(users).order_by(users.c.name))
        return [User(**row._asdict()) for row in rows]

    def names(self) -> set[str]:
        """Of the users that were added or are barred, and of all who have owned jobs."""
        query = union(select(users.c.name), select(bars.c.name), select(job_counts.c.owner))
        return {row[0] for row in self._database.read(query)}

    def bars(self) -> frozenset[str]:
        return frozenset(row[0] for row in self._database.look_up(_BARS))

    def set_barred(self, name: str, barred: bool) -> None:
        with self._database.write() as write:
            set_bar(write, name, barred)

    def offboard(self, name: str) -> None:
        with self._database.write() as write:
            set_bar(write, name, True)
            begin_removal(write, Removal(name, time.time(), has_new_uid=False))

    def bind(self, name: str, uid: int) -> float | None:
        """Note an account's uid. Returns when the name got it, or 0 if it has had no other; or None
        until the service has seen to what its former holder had."""
        named = accounts.c.name == name
        if not self._database.read(select(accounts).where(named, accounts.c.uid == uid)):
            with self._database.write() as write:
                if (known := write.scalar(select(accounts.c.uid).where(named))) is None:
                    write.execute(accounts.insert().values(name=name, uid=uid, since=0))
                elif known != uid:
                    write.execute(
                        accounts.update().where(named).values(uid=uid, since=(now := time.time()))
                    )
                    begin_removal(write, Removal(name, now, has_new_uid=True))
        if any(each.name == name and each.has_new_uid for each in self.removals()):
            return None
        return float(self._database.value(select(accounts.c.since).where(named)))

    def removals(self) -> list[Removal]:
        return [
            Removal(**row._asdict()) for row in self._database.read(select(removals).order_by("at"))
        ]

    def finish(self, removal: Removal) -> None:
        same = removals.delete().filter_by(name=removal.name, at=removal.at)
        with self._database.write() as write:
            if write.execute(same).rowcount and removal.has_new_uid:
                _set_aside(write, removal)

    def unfinished_jobs(self, names: Set[str], until: float) -> list[int]:
        """The jobs and sweeps that a bar on these names would hold."""
        query = select(*jobs.c["id", "owner", "account", "identity"]).order_by(jobs.c.id)
        query = query.where(EVERY_UNFINISHED, jobs.c.parent.is_(None), jobs.c.created_at <= until)
        return [
            job.id
            for job in self._database.read(query)
            if any(is_barred(names, each) for each in (job.owner, job.account, job.identity or ""))
        ]


class StoredTokens(Repository):
    def add(self, token: TokenRecord, limit: int) -> bool:
        """False if its identity has as many as the limit, or its parent has just been revoked."""
        own = tokens.c.identity == token.identity
        with self._database.write() as write:
            write.execute(tokens.delete().where(own, tokens.c.expires_at <= clock.earliest()))
            parent = select(tokens.c.id).where(tokens.c.id == token.parent)
            if token.parent and not write.execute(parent).first():
                return False
            if write.execute(select(func.count()).where(own)).scalar_one() >= limit:
                return False
            write.execute(tokens.insert(), attrs.asdict(token))
        return True

    def by_hash(self, token_hash: str) -> TokenRecord | None:
        rows = self._database.look_up(_TOKEN, hash=token_hash)
        return TokenRecord(**dict(zip(_TOKEN_FIELDS, rows[0], strict=True))) if rows else None

    def of(self, identity: str | None) -> list[TokenRecord]:
        """Oldest first. With no identity, everyone's."""
        query = select(tokens).order_by(tokens.c.created_at)
        query = query if identity is None else query.where(tokens.c.identity == identity)
        return [TokenRecord(**row._asdict()) for row in self._database.read(query)]

    def remove(self, token_id: str) -> None:
        """The tokens that were got with it go too."""
        self._database.commit(tokens.delete().where(tokens.c.id == token_id))
