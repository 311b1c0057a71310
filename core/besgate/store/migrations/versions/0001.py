"""The first format."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from besgate.store.tables import Head, Number, Text

revision = "0001"
down_revision = None


def _required(kind: "sa.types.TypeEngine[Any] | type[Any]", *names: str) -> "list[sa.Column[Any]]":
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: "sa.types.TypeEngine[Any] | type[Any]", *names: str) -> "list[sa.Column[Any]]":
    return [sa.Column(name, kind) for name in names]


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def _job_id() -> sa.Column[int]:
    owner = sa.ForeignKey("jobs.id", ondelete="CASCADE")
    return sa.Column("job_id", Number, owner, primary_key=True, nullable=False)


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", Number, primary_key=True, autoincrement=False),
        *_required(Text, "owner", "account", "backend", "phase", "state", "home", "directory"),
        *_optional(Text, "name", "idempotency_key", "request_digest", "substate", "reason"),
        *_optional(Text, "tag", "native_id", "queue", "stop", "verdict", "outcome", "project"),
        *_optional(sa.Double, "verdict_at"),
        *_required(Number, "slots", "attempt", "doubts", "priority", "blocks", "reruns"),
        *_optional(Text, "identity", "array_key", "requeue_key"),
        *_optional(Number, "exit_code"),
        *_optional(sa.JSON, "usage", "members"),
        *_optional(Number, "parent"),
        *_required(sa.Boolean, "rerunnable", "requeue", "takes_turns"),
        *_required(sa.Boolean, "has_staging", "stages_out"),
        *_required(sa.Double, "created_at"),
        *_optional(sa.Double, "started_at", "ended_at", "expires_at"),
        *_required(sa.JSON, "labels", "hosts", "resources", "notices"),
    )
    op.create_index("jobs_by_owner", "jobs", ["owner", "id"])
    in_order = sa.text("priority DESC")
    op.create_index("jobs_by_phase", "jobs", ["backend", "phase", "owner", in_order, "id"])
    for name, columns, condition in (
        ("jobs_by_key", ["owner", "idempotency_key"], "idempotency_key IS NOT NULL"),
        ("jobs_to_stop", ["backend"], "stop IS NOT NULL AND outcome IS NULL"),
        ("jobs_to_activate", ["id"], "blocks = 16"),
        ("jobs_unfinished", ["created_at"], "outcome IS NULL"),
        ("jobs_by_expiry", ["expires_at"], "expires_at IS NOT NULL"),
    ):
        unique = name == "jobs_by_key"
        op.create_index(name, "jobs", columns, unique=unique, **_where(condition))

    for name in ("account", "state", "created_at"):
        op.create_index(f"jobs_by_{name}", "jobs", [name])
    for name in ("substate", "outcome", "parent"):
        op.create_index(f"jobs_by_{name}", "jobs", [name], **_where(f"{name} IS NOT NULL"))
    for name in ("name", "project", "queue", "native_id"):
        head = Head(sa.column(name))
        op.create_index(f"jobs_by_{name}", "jobs", [head], **_where(f"{name} IS NOT NULL"))

    op.create_table(
        "labels",
        sa.Column("job_id", Number, sa.ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
        *_required(Text, "name", "value"),
    )
    op.create_index("labels_by_job", "labels", ["job_id"])
    heads = (Head(sa.column(name)) for name in ("name", "value"))
    op.create_index("labels_by_value", "labels", [*heads, "job_id"])
    op.create_table(
        "job_counts",
        sa.Column("owner", Text, primary_key=True),
        *_required(Number, "jobs", "unfinished"),
    )
    op.create_table(
        "ended_counts",
        sa.Column("backend", Text, primary_key=True),
        sa.Column("outcome", Text, primary_key=True),
        *_required(Number, "kept", "ever"),
    )
    op.create_table("descriptions", _job_id(), *_required(sa.JSON, "description"))
    op.create_table(
        "dependencies",
        _job_id(),
        sa.Column("awaited_id", Number, primary_key=True),
        sa.Column("kind", Text, primary_key=True),
        *_optional(Text, "outcome"),
    )
    op.create_index("dependencies_by_awaited", "dependencies", ["awaited_id"])
    op.create_table(
        "requests",
        sa.Column("number", Number, primary_key=True),
        *_required(Text, "backend"),
        *_required(sa.JSON, "request"),
        *_optional(sa.Double, "answered_at"),
        *_optional(sa.JSON, "refusal"),
        sqlite_autoincrement=True,
    )
    op.create_table("secrets", _job_id(), *_required(sa.LargeBinary, "sealed"))
    op.create_table(
        "events",
        sa.Column("number", Number, primary_key=True),
        *_required(Number, "job_id"),
        *_optional(Number, "parent"),
        *_required(sa.Double, "at"),
        *_required(Text, "owner", "state"),
        *_optional(Text, "substate", "outcome", "reason"),
        *_optional(Number, "exit_code"),
        *_optional(sa.Double, "orphaned_at"),
        sqlite_autoincrement=True,
    )
    op.create_index("events_by_job", "events", ["job_id"])
    for name, table, column, condition in (
        ("dependencies_settled", "dependencies", "outcome", "outcome IS NOT NULL"),
        ("requests_open", "requests", "backend", "answered_at IS NULL"),
        ("events_orphaned", "events", "orphaned_at", "orphaned_at IS NOT NULL"),
    ):
        op.create_index(name, table, [column], **_where(condition))
    op.create_table(
        "plugin_records",
        sa.Column("plugin", Text, primary_key=True),
        sa.Column("key", Text, primary_key=True),
        *_required(sa.JSON, "value"),
    )
    op.create_table(
        "strays",
        sa.Column("tag", Text, primary_key=True),
        *_required(Text, "backend", "account", "home"),
        *_required(sa.Double, "watch_until"),
    )
    lease = op.create_table(
        "lease",
        sa.Column("epoch", Number, primary_key=True, autoincrement=False),
        *_optional(Text, "holder"),
        *_required(sa.Double, "expires_at"),
    )
    op.bulk_insert(lease, [{"epoch": 0, "expires_at": 0}])
    op.create_table(
        "unconfirmed",
        sa.Column("tag", Text, primary_key=True),
        sa.Column("epoch", Number, primary_key=True),
        *_required(Number, "job_id"),
        *_required(Text, "backend", "account", "home"),
        *_required(sa.Double, "since"),
    )
    op.create_table(
        "users",
        sa.Column("name", Text, primary_key=True),
        *_required(Text, "role"),
        *_optional(Text, "account"),
        *_required(sa.Double, "created_at"),
    )
    op.create_table(
        "tokens",
        sa.Column("id", Text, primary_key=True),
        sa.Column("parent", Text, sa.ForeignKey("tokens.id", ondelete="CASCADE")),
        *_required(Text, "hash", "identity", "role"),
        *_optional(Text, "account", "label"),
        *_required(sa.JSON, "claims", "templates"),
        *_required(sa.Boolean, "read_only"),
        *_required(sa.Double, "created_at"),
        *_optional(sa.Double, "expires_at"),
    )
    op.create_index("tokens_by_hash", "tokens", ["hash"], unique=True)
    op.create_index("tokens_by_identity", "tokens", ["identity"])
    op.create_table("bars", sa.Column("name", Text, primary_key=True))
    op.create_table("facts", sa.Column("key", Text, primary_key=True), *_required(sa.JSON, "value"))
    counters = op.create_table(
        "counters", sa.Column("name", Text, primary_key=True), *_required(Number, "value")
    )
    op.bulk_insert(counters, [{"name": "job", "value": 0}])
