"""Idempotency keys, steps that hold several slots, and jobs whose staged input is still to be removed."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("key", sa.Text(), nullable=True))
    op.create_index("ix_jobs_key", "jobs", ["key"], unique=True)
    op.add_column("jobs", sa.Column("needs_tidying", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("steps", sa.Column("slots", sa.Integer(), nullable=False, server_default="1"))
