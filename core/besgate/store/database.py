"""How the store speaks to a database, which `sqlite` and `postgresql` provide.

A statement has one text for both, with a `?` for each value. Nothing that a user wrote is ever
part of the text. A LIMIT is a value too where a table is large, or PostgreSQL may settle on one
plan for all values, which reads the table until it has enough.
"""

import contextlib
import enum
import json
import re
import sqlite3
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, Generic, TypeVar, get_origin, get_type_hints

import msgspec

from besgate.model import ServiceUnavailable, codec

T = TypeVar("T")
Row = tuple[Any, ...]

BUSY_SECONDS = 30
"""For how long a write waits for its turn."""
CHANNEL = "besgate"
"""In PostgreSQL every commit is announced on it, by the writer's name or as the engine's."""
HEAD_LENGTH = 256
_ROWS_AT_ONCE = 128

# Where the two differ: what we write, and what SQLite and PostgreSQL get instead, if anything.
_DIALECTS = (
    # A list of ids, of any length.
    (r"\bIN \?", "IN (SELECT value FROM json_each(?))", "= ANY(?)"),
    # As much of a text as goes into an index. PostgreSQL refuses an entry of over 2,704 bytes.
    (r"\bhead\((.+?)\)", r"\1", rf"left(\1, {HEAD_LENGTH})"),
    (r"(\w+) ->> '(\w+)'", r"json_extract(\1, '$.\2')", None),
    # Ordered by code point in both, and so by no locale that an upgrade could change.
    (r"(?<!AS )\bTEXT\b", None, 'TEXT COLLATE "C"'),
    (r"\bINTEGER (.*) AUTOINCREMENT", None, r"BIGSERIAL \1"),
    (r"\bINTEGER\b", None, "BIGINT"),
    (r"\bDOUBLE\b", None, "DOUBLE PRECISION"),
    (r"\bBLOB\b", None, "BYTEA"),
    ("%", None, "%%"),
    (r"\?", None, "%s"),
)

own_epoch: ContextVar[int | None] = ContextVar("own_epoch", default=None)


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


@lru_cache(maxsize=512)
def _in_dialect(sql: str, is_sqlite: bool) -> str:
    for ours, in_sqlite, in_postgresql in _DIALECTS:
        if theirs := in_sqlite if is_sqlite else in_postgresql:
            sql = re.sub(ours, theirs, sql)
    return sql


_encode = json.JSONEncoder(check_circular=False).encode


# Most of a job's JSON columns are empty, and `json` is slow to find that out.
def to_json(value: object) -> str:
    return "{}" if value == {} else "[]" if value == () else _encode(value)


def from_json(stored: str | float | None) -> Any:
    if not isinstance(stored, str):  # SQLite keeps a bare number as a number
        return stored
    return {} if stored == "{}" else [] if stored == "[]" else json.loads(stored)


class Database(ABC):
    """Any thread may use a store's. What cannot be done just now raises `ServiceUnavailable`."""

    last_write_failed = False

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (ServiceUnavailable, sqlite3.OperationalError):
            self.last_write_failed = True
            raise
        self.last_write_failed = False

    @abstractmethod
    def read(self, sql: str, *values: object) -> list[Row]:
        """As of the latest commit. JSON comes as text, and from SQLite a boolean as a number."""

    def value(self, sql: str, *values: object) -> Any:
        """The first column of the first row, or None if there is no row."""
        return rows[0][0] if (rows := self.read(sql, *values)) else None

    def column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self.read(sql, *values)]

    @abstractmethod
    def write(self) -> contextlib.AbstractContextManager["Connection"]:
        """A transaction that is on disk by the time the block has ended.

        There is one at a time among all processes. So what it reads stays true until it ends, and
        the numbers that it gives out are in the order of the commits.
        """

    def require_room(self) -> None:  # noqa: B027
        """Raise if what room is left must be kept for stopping and removing jobs."""

    def empty_log(self) -> bool:
        """Drop the copies of deleted rows, where we can. False if that must be tried again."""
        return True  # in PostgreSQL, only the server's administrator can


class Connection(Database):
    """One of `sqlite3`'s or `psycopg`'s, for one thread at a time.

    `write` gives one. A repository that is made on it reads and writes within that transaction.
    """

    def __init__(self, driver: Any) -> None:
        self.driver, self.is_sqlite = driver, isinstance(driver, sqlite3.Connection)

    def run(self, sql: str, *values: object) -> Any:
        """Returns the driver's cursor."""
        if self.is_sqlite and "IN ?" in sql:
            values = tuple(json.dumps(each) if type(each) is list else each for each in values)
        return self.driver.execute(_in_dialect(sql, self.is_sqlite), values)

    def read(self, sql: str, *values: object) -> list[Row]:
        rows: list[Row] = self.run(sql, *values).fetchall()
        return rows

    def write(self) -> contextlib.AbstractContextManager["Connection"]:
        return contextlib.nullcontext(self)

    def run_many(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        if len(rows) == 1:  # for which PostgreSQL's pipeline would only cost time
            self.run(sql, *rows[0])
        elif rows:
            self.driver.cursor().executemany(_in_dialect(sql, self.is_sqlite), rows)

    def insert(self, table: str, /, **row: object) -> None:
        self.insert_rows(table, row, [tuple(row.values())])

    def insert_rows(self, table: str, columns: Collection[str], rows: Sequence[Row]) -> None:
        """Many to a statement, since after each the thread must wait for the interpreter's lock."""
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            marks = ", ".join([f"(?{', ?' * (len(columns) - 1)})"] * len(some))
            self.run(f"INSERT INTO {table} ({', '.join(columns)}) VALUES {marks}", *chain(*some))

    def number_after(self, table: str, last: int) -> None:
        """Have a table's `number` go on from there. SQLite goes on from the highest by itself."""
        if not self.is_sqlite:
            self.run("SELECT setval(pg_get_serial_sequence(?, 'number'), ?)", table, last)

    def announce(self, topic: Topic) -> None:
        """Tell any other replicas of this write, once it is committed."""
        if not self.is_sqlite:
            self.run(f"NOTIFY {CHANNEL}, '{topic}'")


class Repository:
    """The queries about one kind of thing, as an attribute of `Store`."""

    def __init__(self, database: Database) -> None:
        self._database = database


class Table(Generic[T]):
    """A table with a column for each field of a record. A field of a generic type is JSON."""

    def __init__(self, name: str, record: type[T], **decoders: Callable[[Any], Any]) -> None:
        kinds = {field: codec.unwrap(kind)[0] for field, kind in get_type_hints(record).items()}
        self.name, self.record, self.fields = name, record, tuple(kinds)
        self._select = f"SELECT {', '.join(kinds)} FROM {name} "
        self._json = {field for field, kind in kinds.items() if get_origin(kind)}
        self._decoders = (dict.fromkeys(self._json, from_json) | decoders).items()
        # A driver is slow to take anything but a plain number or text.
        self._encoders = dict.fromkeys(self._json, to_json) | {
            field: int if issubclass(kind, int) else str
            for field, kind in kinds.items()
            if isinstance(kind, enum.EnumType)
        }

    def select(self, source: Database, rest: str, *values: object) -> list[T]:
        """`rest` is what follows the table's name."""
        records = []
        for row in source.read(self._select + rest, *values):
            fields = dict(zip(self.fields, row, strict=True))
            for name, decode in self._decoders:
                if fields[name] is not None:
                    fields[name] = decode(fields[name])
            records.append(msgspec.convert(fields, self.record, strict=False))
        return records

    def insert(self, write: Connection, records: Iterable[T]) -> None:
        """Of at least one."""
        rows = map(attrgetter(*self.fields), records)
        columns = dict(zip(self.fields, zip(*rows, strict=True), strict=True))
        for name, encode in self._encoders.items():
            first, size = (column := columns[name])[0], len(column)
            some = [first] if column.count(first) == size else column
            stored = tuple([None if each is None else encode(each) for each in some])
            columns[name] = stored * (size // len(some))
        # A column that is all null is left out, to save time.
        filled = {n: each for n, each in columns.items() if each.count(None) < len(each)}
        write.insert_rows(self.name, filled, list(zip(*filled.values(), strict=True)))

    def update(self, database: Database, changes: Mapping[int, Mapping[str, Any]]) -> None:
        """Set some fields of each row, by its id."""
        alike, encode = defaultdict(list), self._encoders
        for row_id, change in changes.items():
            pairs = change.items()
            stored = [encode[n](v) if n in encode and v is not None else v for n, v in pairs]
            alike[", ".join(f"{name} = ?" for name in change)].append([*stored, row_id])
        with database.write() as write:
            for columns in filter(None, alike):
                write.run_many(f"UPDATE {self.name} SET {columns} WHERE id = ?", alike[columns])
