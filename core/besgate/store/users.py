"""Users that an administrator has added, everyone's tokens, and bars."""

import attrs
from sqlalchemy import Connection, bindparam, func, select

from besgate.model import clock
from besgate.store.database import Database
from besgate.store.prepared import Prepared
from besgate.store.records import TokenRecord, User
from besgate.store.tables import bars, tokens, users

_TOKEN = Prepared(select(tokens).where(tokens.c.hash == bindparam("hash")))
_TOKEN_FIELDS = tokens.c.keys()
_BARS = Prepared(select(bars.c.name))


def set_bar(write: Connection, name: str, barred: bool) -> None:
    write.execute(bars.delete().where(bars.c.name == name))
    if barred:
        write.execute(bars.insert(), {"name": name})


class Users:
    def __init__(self, database: Database) -> None:
        self._database = database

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

    def bars(self) -> frozenset[str]:
        return frozenset(row[0] for row in self._database.look_up(_BARS))

    def set_barred(self, name: str, barred: bool) -> None:
        with self._database.write() as write:
            set_bar(write, name, barred)


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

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
        with self._database.write() as write:
            write.execute(tokens.delete().where(tokens.c.id == token_id))
