"""This module defines the table of clinicians' decisions on reports."""

from datetime import datetime
from typing import Literal

from sqlalchemy import ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables.base import Base, now
from dicom_node.ledger.tables.studies import NEVER_REUSE_IDS


class SignOff(Base):
    """A sign-off is a clinician's signed decision on one version of a study's report."""

    __tablename__ = "sign_off"
    __table_args__ = (NEVER_REUSE_IDS,)

    id: Mapped[int] = mapped_column(primary_key=True)
    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), index=True)
    inputs_sha256: Mapped[str]
    """This hash covers the study's images, patient and clinical data. The signature lapses if they change."""
    decision: Mapped[Literal["accepted", "amended", "rejected"]] = mapped_column(String)
    signed_at: Mapped[datetime] = mapped_column(default=now)
    bundle_checksum: Mapped[str | None]
    verification: Mapped[str]
    """This JSON holds who signed, and all that they entered and drew."""
    shown: Mapped[str] = mapped_column(deferred=True)
    """This JSON holds the model's answer as the clinician saw it."""
