"""This revision adds orders, merges of patients, and identities that the hospital has announced by HL7."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("study", sa.Column("patient_updated_at", sa.DateTime()))
    op.add_column(
        "study_identity", sa.Column("announced", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.create_index("ix_study_identity_announced", "study_identity", ["announced"])
    op.create_table(
        "imaging_order",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("patient_id", sa.String(), nullable=False),
        sa.Column("issuer", sa.String(), nullable=False),
        sa.Column("patient_key", sa.String(), nullable=False, index=True),
        sa.Column("placer_number", sa.String(), nullable=False),
        sa.Column("filler_number", sa.String(), nullable=False),
        sa.Column("accession_numbers", sa.JSON(), nullable=False),
        sa.Column("indication", sa.String(), nullable=False),
        sa.Column("issued_at", sa.DateTime()),
        sa.Column("received", sa.Double(), nullable=False, index=True),
    )
    op.create_table(
        "patient_merge",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("former_id", sa.String(), nullable=False),
        sa.Column("former_issuer", sa.String(), nullable=False),
        sa.Column("former_key", sa.String(), nullable=False, index=True),
        sa.Column("surviving_id", sa.String(), nullable=False),
        sa.Column("surviving_issuer", sa.String(), nullable=False),
        sa.Column("surviving_key", sa.String(), nullable=False, index=True),
        sa.Column("issued_at", sa.DateTime()),
    )
    op.create_table(
        "applied_message",
        sa.Column("sha256", sa.String(), primary_key=True),
        sa.Column("received", sa.Double(), nullable=False, index=True),
    )
