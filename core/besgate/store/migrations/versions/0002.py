"""The second format: a job's surroundings."""

import sqlalchemy as sa
from alembic import op

from besgate.store.columns import Number, Text

revision = "0002"
down_revision = "0001"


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
    owner = sa.ForeignKey("jobs.id", ondelete="CASCADE")
    op.create_table(
        "surroundings",
        sa.Column("job_id", Number, owner, primary_key=True, nullable=False),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
    )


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
    texts = "owner account backend name project queue native_id state substate outcome"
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
