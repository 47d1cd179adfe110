"""This revision keeps each reviewer's labels apart, and adds folded names and examination dates."""

import json
from contextlib import suppress
from datetime import date
from io import BytesIO

import sqlalchemy as sa
from alembic import op
from pydicom.filereader import read_dataset

from dicom_node.ledger.folding import search_text

revision = "0010"
down_revision = "0009"

BATCH = 5000
REVIEW_COLUMNS = "image_id, frame, reviewer, study_id, labels, unclear, agrees, reviewed_at"
IDENTITIES = sa.text(
    "SELECT i.id, i.study_id, i.status, i.name, i.patient_id, i.accession_number, i.patient_study, "
    "c.particulars FROM study_identity i LEFT JOIN conclusion c ON c.study_id = i.study_id "
    "WHERE i.id > :after ORDER BY i.id LIMIT :batch"
)
SET_TEXT = sa.text("UPDATE study_identity SET search_text = :text WHERE id = :id")
SET_DATE = sa.text("UPDATE study SET examined_on = :day WHERE id = :id").bindparams(
    sa.bindparam("day", type_=sa.Date)
)


def upgrade() -> None:
    key_reviews_by_reviewer()
    op.add_column("reported_frame", sa.Column("seconds", sa.Double()))
    op.add_column("study", sa.Column("examined_on", sa.Date(), index=True))
    op.add_column("study_identity", sa.Column("search_text", sa.String(), server_default="", nullable=False))
    connection = op.get_bind()
    last_id = 0
    while rows := connection.execute(IDENTITIES, {"after": last_id, "batch": BATCH}).all():
        last_id = rows[-1].id
        texts = [
            {"id": row.id, "text": search_text(row.name, row.patient_id, row.accession_number)}
            for row in rows
        ]
        connection.execute(SET_TEXT, texts)
        dates = [
            {"id": row.study_id, "day": examination_date(row.patient_study, row.particulars)}
            for row in rows
            if row.status == "current"
        ]
        if dates:
            connection.execute(SET_DATE, dates)


def key_reviews_by_reviewer() -> None:
    """Copy the table, since its old primary key has no name by which both databases could drop it."""
    op.create_table(
        "new_review",
        sa.Column("image_id", sa.Integer(), sa.ForeignKey("image.id", name="fk_review_image_id")),
        sa.Column("frame", sa.Integer()),
        sa.Column("reviewer", sa.String()),
        sa.Column(
            "study_id", sa.Integer(), sa.ForeignKey("study.id", name="fk_review_study_id"), nullable=False
        ),
        sa.Column("labels", sa.JSON(), server_default="{}", nullable=False),
        sa.Column("unclear", sa.Boolean(), nullable=False),
        sa.Column("agrees", sa.Boolean()),
        sa.Column("model_answer", sa.JSON()),
        sa.Column("reviewed_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("image_id", "frame", "reviewer", name="pk_review"),
    )
    op.execute(f"INSERT INTO new_review ({REVIEW_COLUMNS}) SELECT {REVIEW_COLUMNS} FROM review")
    op.drop_table("review")
    op.rename_table("new_review", "review")
    op.create_index("ix_review_study_id", "review", ["study_id"])


def examination_date(patient_study: bytes, particulars: str | None) -> date | None:
    """Return the Study Date. Of a study that was purged long ago, only the report may still have it."""
    attributes = read_dataset(BytesIO(patient_study), is_implicit_VR=False, is_little_endian=True)
    with suppress(ValueError):
        reported = json.loads(particulars or "{}").get("examined")
        return date.fromisoformat(attributes.get("StudyDate") or reported or "")
    return None
