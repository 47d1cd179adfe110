"""These tables hold what reports found in each frame, and what reviewers said."""

from datetime import datetime

from sqlalchemy import JSON, ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables.base import Base
from models.spec import LabelValue


class Conclusion(Base):
    """A conclusion sums up a study's newest report. Its index holds all the counts by device and month."""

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
    """This is the month of the examination, such as 2025-03."""
    images: Mapped[int]
    not_assessed: Mapped[int]
    compared: Mapped[int] = mapped_column(default=0)
    """This counts the images for which both the model and a reviewer gave an answer."""
    agreed: Mapped[int] = mapped_column(default=0)
    particulars: Mapped[str]


class ReportedFrame(Base):
    """A reported frame holds what a study's newest report says of one frame."""

    __tablename__ = "reported_frame"
    __table_args__ = (Index(None, "pipeline", "doubt"),)

    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    image_id: Mapped[int] = mapped_column(ForeignKey("image.id"), index=True)
    frame: Mapped[int]
    pipeline: Mapped[str]
    doubt: Mapped[float | None]
    """The review queue is ordered by this number from 0 to 1. None keeps the frame out of the queue."""
    outcome: Mapped[str]
    seconds: Mapped[float | None]
    """A clip's frame lies this far into the clip, if the header states its timing."""


class Review(Base):
    """A review holds one reviewer's current labels of one frame. The audit log keeps the earlier ones."""

    __tablename__ = "review"

    image_id: Mapped[int] = mapped_column(ForeignKey("image.id"), primary_key=True)
    frame: Mapped[int] = mapped_column(primary_key=True)
    reviewer: Mapped[str] = mapped_column(primary_key=True)
    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), index=True)
    labels: Mapped[dict[str, LabelValue]] = mapped_column(JSON, server_default="{}")
    """The names and values are those of the pipeline's spec."""
    unclear: Mapped[bool] = mapped_column(default=False)
    """The reviewer could not tell. It is then no label, but leaves the queue."""
    agrees: Mapped[bool | None]
    """This compares with the model that the reviewer saw: a later one may have learnt this very label."""
    model_answer: Mapped[LabelValue | None] = mapped_column(JSON(none_as_null=True))
    """That model gave this main label, which a report that follows the review no longer shows."""
    reviewed_at: Mapped[datetime]


class Pseudonym(Base):
    """A pseudonym stands for one patient in every exported data set."""

    __tablename__ = "pseudonym"

    patient: Mapped[str] = mapped_column(primary_key=True)
    pseudonym: Mapped[str] = mapped_column(unique=True)
    set_aside: Mapped[bool]
    """Every export keeps such a patient for validation, so that no later bundle learns from them."""
