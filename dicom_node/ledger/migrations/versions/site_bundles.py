"""This revision adds the site's bundles, their shadow runs and validations, and patients' pseudonyms."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "bundle",
        sa.Column("checksum", sa.String(), primary_key=True),
        sa.Column("pipeline", sa.String(), nullable=False),
        sa.Column("title", sa.String(), nullable=False),
        sa.Column("card_json", sa.String(), nullable=False),
        sa.Column("installed_at", sa.DateTime(), nullable=False),
        sa.Column("installed_by", sa.String(), nullable=False),
        sa.Column("default", sa.Boolean(), nullable=False),
        sa.Column("shadow", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "activation",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("checksum", sa.String(), sa.ForeignKey("bundle.checksum"), nullable=False),
    )
    op.create_table(
        "validation",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("checksum", sa.String(), sa.ForeignKey("bundle.checksum"), nullable=False),
        sa.Column("thresholds", sa.JSON(), nullable=False),
        sa.Column("cases_sha256", sa.String(), nullable=False),
        sa.Column("patients", sa.JSON(), nullable=False),
        sa.Column("fingerprints", sa.JSON(), nullable=False),
        sa.Column("approver", sa.String(), nullable=False),
        sa.Column("started_at", sa.DateTime(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("checks", sa.JSON(), nullable=False),
    )
    op.create_table(
        "shadow_run",
        sa.Column("checksum", sa.String(), sa.ForeignKey("bundle.checksum"), primary_key=True),
        sa.Column("study_id", sa.Integer(), sa.ForeignKey("study.id"), primary_key=True),
        sa.Column("against", sa.String(), nullable=False),
        sa.Column("due_at", sa.DateTime(), index=True),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("fault", sa.String()),
        *(
            sa.Column(count, sa.Integer(), nullable=False)
            for count in ("images", "assessed_by_both", "agreed", "only_active", "only_candidate")
        ),
        sa.Column("differs", sa.Boolean(), nullable=False),
        sa.Column("active_said", sa.String(), nullable=False),
        sa.Column("candidate_said", sa.String(), nullable=False),
    )
    op.create_table(
        "pseudonym",
        sa.Column("patient", sa.String(), primary_key=True),
        sa.Column("pseudonym", sa.String(), nullable=False),
        sa.Column("set_aside", sa.Boolean(), nullable=False),
        sa.UniqueConstraint("pseudonym", name="uq_pseudonym_pseudonym"),
    )
