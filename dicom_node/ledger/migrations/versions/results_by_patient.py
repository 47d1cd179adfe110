"""This revision files clinical records under a patient and a sample date."""

from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.execute("CREATE TABLE former_clinical_record AS SELECT * FROM clinical_record")
    op.drop_table("clinical_record")
    op.create_table(
        "clinical_record",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("patient_id", sa.String(), nullable=False),
        sa.Column("issuer", sa.String(), nullable=False),
        sa.Column("patient_key", sa.String(), nullable=False, index=True),
        sa.Column("accession_number", sa.String(), nullable=False),
        sa.Column("sampled_on", sa.Date()),
        sa.Column("result_id", sa.String(), nullable=False, index=True),
        sa.Column("status", sa.String()),
        sa.Column("issued_at", sa.DateTime()),
        sa.Column("study_uid", sa.String(), nullable=False, index=True),
        sa.Column("values_json", sa.String(), nullable=False),
        sa.Column("entered_at", sa.DateTime(), nullable=False),
        sa.Column("sample_days", sa.Integer(), nullable=False),
        sa.Column("histology_days", sa.Integer(), nullable=False),
        sqlite_autoincrement=True,
    )
    # A record without a Patient ID had its study's UID in place of the accession number.
    copy = sa.text(
        "INSERT INTO clinical_record (patient_id, issuer, patient_key, accession_number, result_id, "
        "study_uid, values_json, entered_at, sample_days, histology_days) "
        "SELECT patient_id, '', patient_id, CASE WHEN patient_id = '' THEN '' ELSE accession_number END, '', "
        "CASE WHEN patient_id = '' THEN accession_number ELSE '' END, values_json, :now, 0, 0 "
        "FROM former_clinical_record"
    )
    op.execute(copy.bindparams(sa.bindparam("now", datetime.now(UTC).replace(tzinfo=None), sa.DateTime())))
    op.drop_table("former_clinical_record")
