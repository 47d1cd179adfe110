"""The tables of what reports found in each frame, and of what reviewers said."""

from datetime import datetime

from sqlalchemy import ForeignKey, Index, String
from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables.base import Base
from models.findings import Location, Stain


class Conclusion(Base):
    """One row a study, with tallies that the index alone can sum by device and month."""

    __tablename__ = "conclusion"
    __table_args__ = (
        Index(
            "ix_conclusion_tallies",
            *["device", "pipeline", "month", "images", "not_assessed", "compared", "agreed"],
        ),
    )

    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), primary_key=True)
    device: Mapped[str]
    pipeline: Mapped[str]
    month: Mapped[str]
    """Of the examination, as 2025-03."""
    images: Mapped[int]
    not_assessed: Mapped[int]
    compared: Mapped[int] = mapped_column(default=0)
    """Images on which both the model and a reviewer made a call."""
    agreed: Mapped[int] = mapped_column(default=0)
    particulars: Mapped[str]


class ReportedFrame(Base):
    __tablename__ = "reported_frame"
    __table_args__ = (Index(None, "pipeline", "doubt"),)

    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    image_id: Mapped[int] = mapped_column(ForeignKey("image.id"), index=True)
    frame: Mapped[int]
    pipeline: Mapped[str]
    doubt: Mapped[float | None]
    """From 0 to 1: its place in the queue for review. None if it is not in the queue."""
    outcome: Mapped[str]


class Review(Base):
    """The current labels of one frame. The audit log keeps the earlier ones."""

    __tablename__ = "review"

    image_id: Mapped[int] = mapped_column(ForeignKey("image.id"), primary_key=True)
    frame: Mapped[int] = mapped_column(primary_key=True)
    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), index=True)
    uc: Mapped[bool | None]
    mayo: Mapped[int | None]
    location: Mapped[Location | None] = mapped_column(String)
    stain: Mapped[Stain | None] = mapped_column(String)
    unclear: Mapped[bool] = mapped_column(default=False)
    """The reviewer could not tell. It is then no label, but leaves the queue."""
    agrees: Mapped[bool | None]
    """With the model as the reviewer saw it: a later one may have been trained on this very label."""
    reviewer: Mapped[str]
    reviewed_at: Mapped[datetime]

    @property
    def is_verdict(self) -> bool:
        return self.unclear or self.uc is not None or self.stain is not None


class Pseudonym(Base):
    __tablename__ = "pseudonym"

    patient: Mapped[str] = mapped_column(primary_key=True)
    pseudonym: Mapped[str] = mapped_column(unique=True)
    set_aside: Mapped[bool]
    """For validation, in every export, so that no later bundle learns from them."""
