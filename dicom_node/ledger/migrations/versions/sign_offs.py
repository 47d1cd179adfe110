"""This revision lets clinicians sign reports."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("account", sa.Column("full_name", sa.String(), server_default="", nullable=False))
    op.add_column("report", sa.Column("content_sha256", sa.String()))
    op.add_column("report", sa.Column("sign_off_id", sa.Integer(), index=True))
    op.create_table(
        "sign_off",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("study_id", sa.Integer(), sa.ForeignKey("study.id"), nullable=False, index=True),
        sa.Column("inputs_sha256", sa.String(), nullable=False),
        sa.Column("decision", sa.String(), nullable=False),
        sa.Column("signed_at", sa.DateTime(), nullable=False),
        sa.Column("bundle_checksum", sa.String()),
        sa.Column("verification", sa.String(), nullable=False),
        sa.Column("shown", sa.String(), nullable=False),
        sqlite_autoincrement=True,
    )
