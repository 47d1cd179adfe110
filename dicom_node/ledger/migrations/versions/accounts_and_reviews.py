"""This revision adds logins, the findings that the console shows, and what reviewers said."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

TALLIES = ["images", "not_assessed", "compared", "agreed"]


def upgrade() -> None:
    op.create_table(
        "account",
        sa.Column("name", sa.String(), primary_key=True),
        sa.Column("role", sa.String(), nullable=False),
        sa.Column("password_hash", sa.String()),
    )
    op.create_table(
        "credential",
        sa.Column("sha256", sa.String(), primary_key=True),
        sa.Column("account_name", sa.String(), sa.ForeignKey("account.name"), nullable=False, index=True),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("issued_at", sa.DateTime(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
    )
    op.create_table(
        "conclusion",
        sa.Column("study_id", sa.Integer(), sa.ForeignKey("study.id"), primary_key=True),
        *(sa.Column(name, sa.String(), nullable=False) for name in ("device", "pipeline", "month")),
        *(sa.Column(name, sa.Integer(), nullable=False) for name in TALLIES),
        sa.Column("particulars", sa.String(), nullable=False),
        sa.Index("ix_conclusion_tallies", "device", "pipeline", "month", *TALLIES),
    )
    op.create_table(
        "reported_frame",
        sa.Column("study_id", sa.Integer(), sa.ForeignKey("study.id"), primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True),
        sa.Column("image_id", sa.Integer(), sa.ForeignKey("image.id"), nullable=False, index=True),
        sa.Column("frame", sa.Integer(), nullable=False),
        sa.Column("pipeline", sa.String(), nullable=False),
        sa.Column("doubt", sa.Double()),
        sa.Column("outcome", sa.String(), nullable=False),
        sa.Index("ix_reported_frame_pipeline_doubt", "pipeline", "doubt"),
    )
    op.create_table(
        "review",
        sa.Column("image_id", sa.Integer(), sa.ForeignKey("image.id"), primary_key=True),
        sa.Column("frame", sa.Integer(), primary_key=True),
        sa.Column("study_id", sa.Integer(), sa.ForeignKey("study.id"), nullable=False, index=True),
        sa.Column("uc", sa.Boolean()),
        sa.Column("mayo", sa.Integer()),
        sa.Column("location", sa.String()),
        sa.Column("stain", sa.String()),
        sa.Column("unclear", sa.Boolean(), nullable=False),
        sa.Column("agrees", sa.Boolean()),
        sa.Column("reviewer", sa.String(), nullable=False),
        sa.Column("reviewed_at", sa.DateTime(), nullable=False),
    )
