"""This module defines the table of clinical data that arrive apart from the images."""

from datetime import date, datetime

from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables.base import Base


class ClinicalRecord(Base):
    """A clinical record holds a laboratory's result for a patient, or a person's entries for one study.

    Text that is not stated is empty.
    """

    __tablename__ = "clinical_record"
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(primary_key=True)
    patient_id: Mapped[str]
    issuer: Mapped[str] = mapped_column(default="")
    patient_key: Mapped[str] = mapped_column(index=True)
    """This is the Patient ID without case and leading zeros, under which near matches are found too."""
    accession_number: Mapped[str] = mapped_column(default="")
    sampled_on: Mapped[date | None]
    result_id: Mapped[str] = mapped_column(default="", index=True)
    status: Mapped[str | None]
    """A cancelled result keeps its row, so that a late repeat cannot bring it back."""
    issued_at: Mapped[datetime | None]
    study_uid: Mapped[str] = mapped_column(default="", index=True)
    """A person entered the values on this study's page. A null among them hides the laboratory's value."""
    values: Mapped[str] = mapped_column("values_json")
    entered_at: Mapped[datetime]
    sample_days: Mapped[int] = mapped_column(default=0)
    histology_days: Mapped[int] = mapped_column(default=0)
    """The settings' two limits are kept with the result, so that every worker matches it alike."""
