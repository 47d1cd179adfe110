"""This revision adds priority, purging, retraction and workers' heartbeats."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

FLAGS = {"study": ["bulk", "for_training"], "image": ["purged"], "job": ["bulk"], "report": ["validated"]}


def upgrade() -> None:
    for table, flags in FLAGS.items():
        for flag in flags:
            op.add_column(table, sa.Column(flag, sa.Boolean(), server_default=sa.false(), nullable=False))
    op.add_column("study", sa.Column("device", sa.String(), server_default="", nullable=False))
    op.add_column("study", sa.Column("delivered_at", sa.DateTime()))
    op.execute("UPDATE study SET delivered_at = closes_at WHERE state = 'delivered'")
    # Images are assessed again, since frames now carry their numbers.
    op.execute("UPDATE image SET bundle_checksum = NULL")
    op.create_index("ix_study_delivered_at", "study", ["delivered_at"])
    op.add_column("report", sa.Column("bundle_checksum", sa.String()))
    op.add_column("report", sa.Column("retracted", sa.String()))
    op.drop_index("ix_job_pipeline_due_at", "job")
    op.create_index("ix_job_pipeline_bulk_due_at", "job", ["pipeline", "bulk", "due_at"])
    op.create_table(
        "heartbeat",
        sa.Column("worker", sa.String(), nullable=False),
        sa.Column("pipeline", sa.String(), nullable=False),
        sa.Column("bundle", sa.String(), nullable=False),
        sa.Column("seen_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("worker", "pipeline", name="pk_heartbeat"),
    )
