"""The second format: a job's surroundings."""

import contextlib
import pwd

import sqlalchemy as sa
from alembic import context, op

from besgate.store.tables import Number, Text

revision = "0002"
down_revision = "0001"


def _add_reach() -> None:
    metrics = sa.Column("metrics", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("tokens", metrics)
    op.add_column("jobs", sa.Column("reach", sa.JSON(none_as_null=True)))
    op.add_column("jobs", sa.Column("template_token", Text))
    marked = sa.text("template_token IS NOT NULL")
    op.create_index(
        "jobs_by_template_token",
        "jobs",
        ["template_token"],
        sqlite_where=marked,
        postgresql_where=marked,
    )
    op.create_index("jobs_by_account_and_owner", "jobs", ["account", "owner"])
    # A user who was added with a token for templates has submitted with nothing else.
    op.execute(
        "UPDATE jobs SET template_token = coalesce(identity, owner) "
        "WHERE coalesce(identity, owner) IN "
        "(SELECT name FROM users JOIN tokens ON identity = name "
        "WHERE parent IS NULL AND CAST(templates AS TEXT) <> '[]')"
    )


def upgrade() -> None:
    op.add_column("jobs", sa.Column("line", Text, nullable=False, server_default=""))
    op.execute(
        "UPDATE jobs SET line = owner || ' ' || account || ' ' || "
        "substr(coalesce(queue, ''), 1, 256) WHERE outcome IS NULL"
    )
    op.drop_index("jobs_by_phase")
    in_order = sa.text("priority DESC")
    op.create_index("jobs_by_phase", "jobs", ["backend", "phase", "line", in_order, "id"])
    _outlive_jobs()
    _add_reach()
    owner = sa.ForeignKey("jobs.id", ondelete="CASCADE")
    op.create_table(
        "surroundings",
        sa.Column("job_id", Number, owner, primary_key=True, nullable=False),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
    )
    _seal_secrets()
    _bind_accounts()


def _seal_secrets() -> None:
    """The first format had webhooks, and the variables of a submitter's shell, in clear."""
    write, secret_key = op.get_bind(), context.config.attributes["secret_key"]
    op.add_column("plugin_records", sa.Column("sealed", sa.LargeBinary))
    sealed, job_id = sa.column("sealed", sa.LargeBinary), sa.column("job_id", Number)
    records = sa.table(
        "plugin_records", sa.column("plugin"), sa.column("key"), sa.column("value", sa.JSON), sealed
    )
    for row in write.execute(sa.select(records).where(records.c.plugin == "notify")).all():
        same = records.update().where(records.c.plugin == row.plugin, records.c.key == row.key)
        write.execute(same.values(value=sa.JSON.NULL, sealed=secret_key.seal(row.value)))

    texts = sa.table("descriptions", job_id, sa.column("description", sa.JSON))
    jobs = sa.table("jobs", sa.column("id", Number), sa.column("parent"), sa.column("outcome"))
    kept = sa.table(
        "surroundings", sa.column("job_id", Number), sa.column("sealed", sa.LargeBinary)
    )
    has_any = sa.cast(texts.c.description, sa.Text).contains('"default_environment":')
    found = sa.select(jobs).join_from(jobs, texts, job_id == jobs.c.id).where(has_any)
    done = set()
    for job in write.execute(found.order_by(jobs.c.id)).all():
        description = write.execute(
            sa.select(texts.c.description).where(job_id == job.id)
        ).scalar_one()
        variables = description["job"].pop("default_environment", None)
        if variables and "DefaultEnvironment" in description.get("document", ""):
            del description["document"]
        write.execute(texts.update().where(job_id == job.id).values(description=description))
        if variables and not job.outcome and (whose := job.parent or job.id) not in done:
            done.add(whose)
            secret = secret_key.seal({"default_environment": variables})
            write.execute(kept.insert().values(job_id=whose, sealed=secret))


def _outlive_jobs() -> None:
    op.add_column("jobs", sa.Column("earlier_usage", sa.JSON))
    op.add_column("jobs", sa.Column("linked_by", Number))
    for name in ("has_termination", "removes_results"):
        op.add_column(
            "jobs", sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
        )
    op.execute("""
        UPDATE jobs SET has_termination = true, removes_results = true
        WHERE expires_at IS NOT NULL AND (outcome IS NULL OR id IN (
            SELECT job_id FROM descriptions
            WHERE CAST(description AS TEXT) LIKE '%"termination_time": "%'
        ))
    """)
    texts = (
        "owner account backend name project queue native_id state substate outcome template_token"
    )
    times = "created_at started_at ended_at wall_time core_time cpu_time"
    op.create_table(
        "past_jobs",
        sa.Column("id", Number, primary_key=True, autoincrement=False),
        *(sa.Column(name, Number) for name in ("parent", "exit_code")),
        *(sa.Column(name, Text) for name in texts.split()),
        *(sa.Column(name, sa.Double) for name in times.split()),
        sa.Column("max_memory", Number),
        *(sa.Index(f"past_jobs_by_{name}", name) for name in ("owner", "created_at")),
    )
    op.create_table(
        "leftovers",
        sa.Column("id", Number, primary_key=True, autoincrement=False),
        *(sa.Column(name, Text) for name in ("owner", "account", "name", "home")),
        sa.Column("ended_at", sa.Double),
        sa.Index("leftovers_by_owner", "owner", "id"),
        sa.Index("leftovers_by_home", "home"),
    )


def _bind_accounts() -> None:
    """The first format knew accounts by name alone. One that is not found is bound at its next use,
    as the name service may be down."""
    accounts = op.create_table(
        "accounts",
        sa.Column("name", Text, primary_key=True),
        sa.Column("uid", Number, nullable=False),
        sa.Column("since", sa.Double, nullable=False),
    )
    op.create_table(
        "removals",
        sa.Column("name", Text, primary_key=True),
        sa.Column("at", sa.Double, primary_key=True),
        sa.Column("has_new_uid", sa.Boolean, nullable=False),
    )
    write = op.get_bind()
    in_use = sa.text("SELECT account FROM jobs UNION SELECT account FROM tokens")
    for name in filter(None, write.scalars(in_use).all()):
        with contextlib.suppress(KeyError):
            uid = pwd.getpwnam(name).pw_uid
            write.execute(accounts.insert().values(name=name, uid=uid, since=0))
