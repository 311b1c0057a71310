"""The tables as they are today. A test holds the migrations to them. Times are Unix seconds."""

import json
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import sqlalchemy
from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    LargeBinary,
    MetaData,
    Table,
    false,
    select,
    text,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from besgate.store.records import JOB_FIELDS, Block

# 64 bits in both. Only a column declared INTEGER is SQLite's row id.
Number = sqlalchemy.BigInteger().with_variant(sqlalchemy.Integer, "sqlite")

# Ordered by code point in both, and so by no locale that an upgrade could change under an index.
Text = sqlalchemy.Text().with_variant(sqlalchemy.Text(collation="C"), "postgresql")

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


jobs = Table(
    "jobs",
    metadata,
    Column("id", Number, primary_key=True, autoincrement=False),
    Column("owner", Text, nullable=False),
    Column("account", Text, nullable=False),
    Column("backend", Text, nullable=False),
    Column("identity", Text),
    Column("parent", Number),
    Column("members", JSON(none_as_null=True)),
    Column("takes_turns", Boolean, nullable=False),
    Column("name", Text),
    Column("notices", JSON, nullable=False),
    Column("project", Text),
    Column("labels", JSON, nullable=False),
    Column("idempotency_key", Text),
    Column("request_digest", Text),
    Column("slots", Number, nullable=False),
    Column("priority", Number, nullable=False),
    Column("resources", JSON, nullable=False),
    Column("array_key", Text),
    Column("line", Text, nullable=False, server_default=""),
    Column("rerunnable", Boolean, nullable=False),
    Column("has_staging", Boolean, nullable=False),
    Column("stages_out", Boolean, nullable=False),
    Column("home", Text, nullable=False),
    Column("directory", Text, nullable=False),
    Column("blocks", Number, nullable=False),
    Column("phase", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("substate", Text),
    Column("reason", Text),
    Column("attempt", Number, nullable=False),
    Column("tag", Text),
    Column("native_id", Text),
    Column("doubts", Number, nullable=False),
    Column("reruns", Number, nullable=False),
    Column("requeue", Boolean, nullable=False),
    Column("requeue_key", Text),
    Column("queue", Text),
    Column("hosts", JSON, nullable=False),
    Column("stop", Text),
    Column("verdict", Text),
    Column("verdict_at", Double),
    Column("outcome", Text),
    Column("exit_code", Number),
    Column("usage", JSON(none_as_null=True)),
    Column("earlier_usage", JSON(none_as_null=True)),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("ended_at", Double),
    Column("expires_at", Double),
    Column("has_termination", Boolean, nullable=False, server_default=false()),
    Column("removes_results", Boolean, nullable=False, server_default=false()),
    Column("linked_by", Number),
    Column("reach", JSON(none_as_null=True)),
    Column("template_token", Text),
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

JOBS = select(*(jobs.c[name] for name in JOB_FIELDS))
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

# The homes in which expired jobs have left results.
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
strays = Table(
    "strays",
    metadata,
    Column("tag", Text, primary_key=True),
    Column("backend", Text, nullable=False),
    Column("account", Text, nullable=False),
    Column("home", Text, nullable=False),
    Column("watch_until", Double, nullable=False),
)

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

users = Table(
    "users",
    metadata,
    Column("name", Text, primary_key=True),
    Column("account", Text),
    Column("role", Text, nullable=False),
    Column("created_at", Double, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    Column("hash", Text, nullable=False),
    Column("identity", Text, nullable=False),
    Column("account", Text),
    Column("claims", JSON, nullable=False),
    Column("role", Text, nullable=False),
    Column("parent", Text, ForeignKey("tokens.id", ondelete="CASCADE")),
    Column("label", Text),
    Column("read_only", Boolean, nullable=False),
    Column("templates", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("metrics", Boolean, nullable=False, server_default=false()),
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
removals = Table(
    "removals",
    metadata,
    Column("name", Text, primary_key=True),
    Column("at", Double, primary_key=True),
    Column("has_new_uid", Boolean, nullable=False),
)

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
