"""What the store asks of a database, which `sqlite` and `postgresql` provide, and its format."""

import contextlib
import enum
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, Row, Select, Table, literal, select
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import OperationalError

from besgate.model import ConfigError, ServiceUnavailable
from besgate.store.secrets import SecretKey
from besgate.store.tables import from_json

_OPTIONS: dict[str, Any] = {"paramstyle": "named", "json_deserializer": from_json}
_DIALECT = sqlite.dialect(**_OPTIONS)
BUSY_SECONDS = 30
"""For how long a write waits for its turn."""

own_epoch: ContextVar[int | None] = ContextVar("own_epoch", default=None)
_MIGRATIONS = Path(__file__).with_name("migrations")


class Prepared:
    """Its parameters must be all of its values, and each a plain string or number."""

    def __init__(self, query: Select[Any]) -> None:
        self.query = query

    @cached_property
    def _sql(self) -> str:
        return str(self.query.compile(dialect=_DIALECT))

    @cached_property
    def _converters(self) -> list[tuple[int, Any]]:
        kinds = (column.type.dialect_impl(_DIALECT) for column in self.query.selected_columns)
        every = (kind.result_processor(_DIALECT, None) for kind in kinds)
        return [(index, convert) for index, convert in enumerate(every) if convert]

    def run(self, driver: sqlite3.Connection, values: Mapping[str, Any]) -> list[Sequence[Any]]:
        rows: list[Any] = list(map(list, driver.execute(self._sql, values)))
        for row in rows:
            for index, convert in self._converters:
                row[index] = convert(row[index])
        return rows


def keep_to_epoch(epoch: int | None) -> None:
    """Have this task's writes raise `Superseded` once the lease has left that epoch. The tasks
    that it starts from now on inherit this, and so do their threads."""
    own_epoch.set(epoch)


class Topic(enum.StrEnum):
    """What a commit means to the other replicas."""

    WORK = "work"
    """A front has made it, so the engine may have something to do."""
    ENGINE = "engine"
    """The engine has made it, so there may be events for clients."""
    RECORDS = "records"
    """A plugin's records have changed."""


class Database(ABC):
    """Any thread may use it. What cannot be done just now raises `ServiceUnavailable`."""

    last_write_failed = False

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (ServiceUnavailable, OperationalError):
            self.last_write_failed = True
            raise
        self.last_write_failed = False

    @abstractmethod
    def read(
        self, query: Executable, parameters: Mapping[str, Any] | None = None
    ) -> Sequence[Row[Any]]:
        """The rows, as of the latest commit."""

    def look_up(self, prepared: "Prepared", **values: object) -> Sequence[Sequence[Any]]:
        """As `read`, but faster where the database allows."""
        return self.read(prepared.query, values)

    @abstractmethod
    def write(self) -> AbstractContextManager[Connection]:
        """A transaction that is on disk by the time the block has ended.

        There is one at a time among all processes. So what it reads stays true until it ends, and
        the numbers that it gives out are in the order of the commits.
        """

    def require_room(self) -> None:  # noqa: B027
        """Raise if what room is left must be kept for stopping and removing jobs."""

    def value(self, query: Executable, **parameters: object) -> Any:
        """Of a query that gives one row of one column."""
        return self.read(query, parameters)[0][0]

    def commit(self, change: Executable, rows: Sequence[Mapping[str, Any]] | None = None) -> None:
        """A `write` of one statement, which runs once for each of the `rows`."""
        with self.write() as write:
            write.execute(change, rows)

    def delete_any(self, table: Table, condition: ColumnElement[bool]) -> None:
        """It looks first, so that an idle service makes no commit."""
        if self.read(select(literal(1)).select_from(table).where(condition).limit(1)):
            self.commit(table.delete().where(condition))

    def announce(self, write: Connection, topic: Topic) -> None:  # noqa: B027
        """Tell any other replicas of the write, once it is committed."""

    def empty_log(self) -> bool:
        """Drop the copies of deleted rows, where we can. False if that must be tried again."""
        return True  # in PostgreSQL, only the server's administrator can

    @abstractmethod
    def close(self) -> None: ...


class Repository:
    """The queries about one kind of thing, as an attribute of `Store`."""

    def __init__(self, database: Database) -> None:
        self._database = database


def is_newest(version: str, place: object) -> bool:
    """Whether a format is today's. Refuses a newer one."""
    known = sorted(script.stem for script in (_MIGRATIONS / "versions").glob("[0-9]*.py"))
    if version not in known:
        raise ConfigError(
            f"{place} was written by a newer version of besgate (format {version}; this one reads "
            f"up to {known[-1]}). It has been left as it is: upgrade besgate to use it"
        )
    return version == known[-1]


def upgrade(write: Connection, secret_key: SecretKey | None = None) -> None:
    """Create the tables, or bring them up to date."""
    # Alembic takes longer to import than the rest of a start-up does.
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    config.attributes.update(connection=write, secret_key=secret_key)
    command.upgrade(config, "head")
