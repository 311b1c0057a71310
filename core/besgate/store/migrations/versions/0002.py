"""The second format: a job's surroundings."""

import sqlalchemy as sa
from alembic import op

from besgate.store.columns import Number

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    owner = sa.ForeignKey("jobs.id", ondelete="CASCADE")
    op.create_table(
        "surroundings",
        sa.Column("job_id", Number, owner, primary_key=True, nullable=False),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
    )
