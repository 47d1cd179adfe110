"""This module defines the table of clinical data that arrive apart from the images."""

from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables.base import Base


class ClinicalRecord(Base):
    """A clinical record holds HPV, cytology and transformation zone for a study, which may come later."""

    __tablename__ = "clinical_record"

    accession_number: Mapped[str] = mapped_column(primary_key=True)
    patient_id: Mapped[str] = mapped_column(primary_key=True)
    values: Mapped[str] = mapped_column("values_json")
