"""The tables as they are today. A test holds the migrations to them. Times are Unix seconds."""

import json
from collections.abc import Iterable, Sequence
from itertools import compress
from types import NoneType
from typing import Any, get_args, get_origin

import attrs
import sqlalchemy
from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    LargeBinary,
    MetaData,
    Table,
    select,
    text,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from besgate.store.records import Block, JobRecord, Removal, Stray, TokenRecord, User

# 64 bits in both. Only a column declared INTEGER is SQLite's row id.
Number = sqlalchemy.BigInteger().with_variant(sqlalchemy.Integer, "sqlite")

# Ordered by code point in both, and so by no locale that an upgrade could change under an index.
Text = sqlalchemy.Text().with_variant(sqlalchemy.Text(collation="C"), "postgresql")

_KINDS: dict[type, Any] = {bool: Boolean, int: Number, float: Double, str: Text}

HEAD_LENGTH = 256
metadata = MetaData()

# SQLite uses a partial index only for a query that has the same literal.
TO_ACTIVATE = text(f"blocks = {Block.ACTIVATION.value}")


class Head(FunctionElement[str]):
    """As much of a text as goes into an index. PostgreSQL refuses an entry of over 2,704 bytes."""

    type = sqlalchemy.Text()
    inherit_cache = True


@compiles(Head)
def _whole(head: Head, compiler: SQLCompiler, **options: Any) -> str:
    return compiler.process(head.clauses, **options)


@compiles(Head, "postgresql")
def _beginning(head: Head, compiler: SQLCompiler, **options: Any) -> str:
    return f"left({compiler.process(head.clauses, **options)}, {HEAD_LENGTH})"


def rows_of(names: Sequence[str], values: Iterable[Sequence[Any]]) -> list[dict[str, Any]]:
    """For an insert. Columns that are null in all are left out, as each costs time in every row."""
    rows = list(values)
    filled = [column.count(None) < len(rows) for column in zip(*rows, strict=True)]
    kept = list(compress(names, filled))
    return [dict(zip(kept, compress(row, filled), strict=True)) for row in rows]


# Most of a job's JSON columns are empty, and `json` is slow to find that out.
def to_json(value: object) -> str:
    return "{}" if value == {} else "[]" if value == () else json.dumps(value)


def from_json(text: str) -> object:
    return {} if text == "{}" else [] if text == "[]" else json.loads(text)


def _where(condition: str) -> dict[str, Any]:
    """A partial index. The migrations give PostgreSQL the same condition; to name that dialect
    here would load it into every process."""
    return {"sqlite_where": text(condition)}


def _job_id() -> Column[int]:
    owner = ForeignKey("jobs.id", ondelete="CASCADE")
    return Column("job_id", Number, owner, primary_key=True, nullable=False)


def _table_of(name: str, record: type[Any], key: Sequence[str], *more: Any) -> Table:
    """A table with a column for each of the record's fields, in their order."""
    columns: list[Column[Any]] = []
    for field in attrs.fields(record):
        is_optional = NoneType in get_args(field.type)
        held = get_args(field.type)[0] if is_optional else field.type
        plain = (
            kind for base, kind in _KINDS.items() if issubclass(get_origin(held) or held, base)
        )
        kind, is_key = next(plain, JSON(none_as_null=is_optional)), field.name in key
        columns.append(
            Column(field.name, kind, nullable=is_optional, primary_key=is_key, autoincrement=False)
        )
    return Table(name, metadata, *columns, *more)


jobs = _table_of(
    "jobs",
    JobRecord,
    ["id"],
    Index("jobs_by_owner", "owner", "id"),
    Index("jobs_by_template_token", "template_token", **_where("template_token IS NOT NULL")),
    Index("jobs_by_account_and_owner", "account", "owner"),
    Index("jobs_to_activate", "id", **_where(TO_ACTIVATE.text)),
    Index(
        "jobs_by_key",
        "owner",
        "idempotency_key",
        unique=True,
        **_where("idempotency_key IS NOT NULL"),
    ),
    Index("jobs_to_stop", "backend", **_where("stop IS NOT NULL AND outcome IS NULL")),
    Index("jobs_unfinished", "created_at", **_where("outcome IS NULL")),
    Index("jobs_by_expiry", "expires_at", **_where("expires_at IS NOT NULL")),
    # For the filter terms.
    *(Index(f"jobs_by_{name}", name) for name in ("account", "state", "created_at")),
    *(
        Index(f"jobs_by_{name}", name, **_where(f"{name} IS NOT NULL"))
        for name in ("substate", "outcome", "parent")
    ),
)

INDEXED_BY_HEAD = ("name", "project", "queue", "native_id")
for name in INDEXED_BY_HEAD:
    Index(f"jobs_by_{name}", Head(jobs.c[name]), **_where(f"{name} IS NOT NULL"))

Index("jobs_by_phase", *jobs.c["backend", "phase", "line"], jobs.c.priority.desc(), jobs.c.id)

JOBS = select(jobs)
"""Its rows are what `JobRecord.of` takes."""

# The second condition is always true. It steers SQLite to the index of unfinished jobs.
EVERY_UNFINISHED = jobs.c.outcome.is_(None) & (jobs.c.created_at > 0)

# The same as `jobs.labels`, in a form that can be searched.
labels = Table(
    "labels",
    metadata,
    Column("job_id", Number, ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    Column("name", Text, nullable=False),
    Column("value", Text, nullable=False),
    Index("labels_by_job", "job_id"),
)
Index("labels_by_value", Head(labels.c.name), Head(labels.c.value), labels.c.job_id)

# Read for every submission and for the factory attributes, where counting rows would be too slow.
job_counts = Table(
    "job_counts",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("jobs", Number, nullable=False),
    Column("unfinished", Number, nullable=False),
)

# For the metrics, which are asked for every few seconds.
ended_counts = Table(
    "ended_counts",
    metadata,
    Column("backend", Text, primary_key=True),
    Column("outcome", Text, primary_key=True),
    Column("kept", Number, nullable=False),
    Column("ever", Number, nullable=False),
)

# What a job that has been removed had used, and what the totals can be filtered by.
past_jobs = Table(
    "past_jobs",
    metadata,
    Column("id", Number, primary_key=True, autoincrement=False),
    *(Column(name, Number) for name in ("parent", "exit_code")),
    *(Column(name, Text) for name in ("owner", "account", "backend", "name", "project", "queue")),
    *(Column(name, Text) for name in ("native_id", "state", "substate", "outcome")),
    Column("template_token", Text),
    *(Column(name, Double) for name in ("created_at", "started_at", "ended_at")),
    *(Column(name, Double) for name in ("wall_time", "core_time", "cpu_time")),
    Column("max_memory", Number),
    *(Index(f"past_jobs_by_{name}", name) for name in ("owner", "created_at")),
)

# The directories in which expired jobs have left results.
leftovers = Table(
    "leftovers",
    metadata,
    Column("id", Number, primary_key=True, autoincrement=False),
    *(Column(name, Text) for name in ("owner", "account", "name", "home")),
    Column("ended_at", Double),
    Index("leftovers_by_owner", "owner", "id"),
    Index("leftovers_by_home", "home"),
)

# Apart from `jobs`, whose rows are read often and so should stay small.
descriptions = Table(
    "descriptions",
    metadata,
    _job_id(),
    Column("description", JSON, nullable=False),
)

# The commit that ends a job sets `outcome` in the rows that wait for it.
dependencies = Table(
    "dependencies",
    metadata,
    _job_id(),
    Column("awaited_id", Number, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("outcome", Text),
    Index("dependencies_by_awaited", "awaited_id"),
    Index("dependencies_settled", "outcome", **_where("outcome IS NOT NULL")),
)

# What the front asks the engine to do to a job, and the answer.
requests = Table(
    "requests",
    metadata,
    Column("number", Number, primary_key=True),
    Column("backend", Text, nullable=False),
    Column("request", JSON, nullable=False),
    Column("answered_at", Double),
    Column("refusal", JSON(none_as_null=True)),
    Index("requests_open", "backend", **_where("answered_at IS NULL")),
    sqlite_autoincrement=True,
)

# A job's staging with its credentials, sealed. The commit that ends it erases them.
secrets = Table("secrets", metadata, _job_id(), Column("sealed", LargeBinary, nullable=False))

# A job's `SECRET_FIELDS`, sealed too. A sweep has one row. It goes once their files have.
surroundings = Table(
    "surroundings", metadata, _job_id(), Column("sealed", LargeBinary, nullable=False)
)

# Events outlive their job for a while, so that whoever follows them misses none.
events = Table(
    "events",
    metadata,
    Column("number", Number, primary_key=True),
    Column("job_id", Number, nullable=False),
    Column("parent", Number),
    Column("owner", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("state", Text, nullable=False),
    Column("substate", Text),
    Column("outcome", Text),
    Column("exit_code", Number),
    Column("reason", Text),
    Column("orphaned_at", Double),
    Index("events_by_job", "job_id"),
    Index("events_orphaned", "orphaned_at", **_where("orphaned_at IS NOT NULL")),
    sqlite_autoincrement=True,
)

# Attempts that can no longer run, but may still sit in a scheduler's queue. They outlive their job.
strays = _table_of("strays", Stray, ["tag"])

# One row: which replica runs the engine. No one does once it has expired, by the database's clock.
lease = Table(
    "lease",
    metadata,
    Column("epoch", Number, primary_key=True, autoincrement=False),
    Column("holder", Text),
    Column("expires_at", Double, nullable=False),
)

# Attempts that were being submitted when an epoch ended. Its engine may wake, and submit them yet.
unconfirmed = Table(
    "unconfirmed",
    metadata,
    Column("tag", Text, primary_key=True),
    Column("epoch", Number, primary_key=True),
    Column("job_id", Number, nullable=False),
    Column("backend", Text, nullable=False),
    Column("account", Text, nullable=False),
    Column("home", Text, nullable=False),
    Column("since", Double, nullable=False),
)

users = _table_of("users", User, ["name"])

tokens = _table_of(
    "tokens",
    TokenRecord,
    ["id"],
    ForeignKeyConstraint(["parent"], ["tokens.id"], ondelete="CASCADE"),
    Index("tokens_by_hash", "hash", unique=True),
    Index("tokens_by_identity", "identity"),
)

# The users, accounts and portals that an administrator has barred.
bars = Table("bars", metadata, Column("name", Text, primary_key=True))

# The uid that each of a site's accounts had when last seen, and when that changed, if ever.
accounts = Table(
    "accounts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("uid", Number, nullable=False),
    Column("since", Double, nullable=False),
)

# Those whose jobs, tokens and plugins' records the service has yet to see to.
removals = _table_of("removals", Removal, ["name", "at"])

# The last job id that was given out, and the revision of each plugin's records.
counters = Table(
    "counters",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Number, nullable=False),
)

plugin_records = Table(
    "plugin_records",
    metadata,
    Column("plugin", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", JSON, nullable=False),
    Column("sealed", LargeBinary),  # in place of the value
)

# The rows of `KeyValues`.
key_values = Table(
    "facts",
    metadata,
    Column("key", Text, primary_key=True),
    Column("value", JSON, nullable=False),
)
