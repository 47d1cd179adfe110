"""The tables of studies, their images and their results."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from sqlalchemy import Enum, ForeignKey, Index, String, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from dicom_node.ledger.tables.base import Base, now


class State(StrEnum):
    RECEIVING = "receiving"
    ANALYSING = "analysing"
    REPORTED = "reported"
    DELIVERING = "delivering"
    DELIVERED = "delivered"
    INCOMPLETE = "incomplete"
    KEPT = "kept"
    HELD = "held"
    FAILED = "failed"
    RETRACTED = "retracted"


class Study(Base):
    __tablename__ = "study"
    __table_args__ = (Index(None, "state", "closes_at"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    study_uid: Mapped[str] = mapped_column(unique=True)
    patient_id: Mapped[str] = mapped_column(index=True)
    patient_name: Mapped[str]
    accession_number: Mapped[str] = mapped_column(index=True)
    route: Mapped[str]
    """A pipeline, "hold" or "unknown"."""
    route_reason: Mapped[str]
    state: Mapped[State] = mapped_column(
        Enum(
            State,
            native_enum=False,
            length=16,
            values_callable=lambda states: [str(state) for state in states],
        )
    )
    reason: Mapped[str | None]
    """Why the study is in its state, where that needs saying."""
    received_at: Mapped[datetime] = mapped_column(default=now)
    closes_at: Mapped[datetime]
    device: Mapped[str] = mapped_column(server_default="")
    """Manufacturer, model and station of its first image."""
    bulk: Mapped[bool] = mapped_column(server_default=false())
    """Pulled from the archive, so that it waits for live work."""
    for_training: Mapped[bool] = mapped_column(server_default=false())
    """Spared by the purge."""
    delivered_at: Mapped[datetime | None] = mapped_column(index=True)
    """Since when the PACS has had all results. None while it has not, and after the purge."""

    reports: Mapped[list["Report"]] = relationship(back_populates="study", order_by="Report.version")

    def enter(self, state: State, reason: str | None = None) -> None:
        self.state, self.reason, self.delivered_at = state, reason, None


class Image(Base):
    __tablename__ = "image"

    id: Mapped[int] = mapped_column(primary_key=True)
    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), index=True)
    sop_instance_uid: Mapped[str] = mapped_column(index=True)
    sha256: Mapped[str]
    pixel_sha256: Mapped[str]
    path: Mapped[str]
    """Within the spool, which other machines may mount elsewhere."""
    purged: Mapped[bool] = mapped_column(server_default=false())
    """Its file is gone."""
    conflict: Mapped[str | None]
    """An image with a conflict is kept, but takes no part in results."""
    bundle_checksum: Mapped[str | None]
    assessment: Mapped[str | None]
    """What that bundle found in each frame, as JSON."""


class ClinicalRecord(Base):
    """HPV, cytology and transformation zone from an export, for a study that may not have arrived yet."""

    __tablename__ = "clinical_record"

    accession_number: Mapped[str] = mapped_column(primary_key=True)
    patient_id: Mapped[str] = mapped_column(primary_key=True)
    values: Mapped[str] = mapped_column("values_json")


class Report(Base):
    __tablename__ = "report"
    __table_args__ = (UniqueConstraint("study_id", "version"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"))
    version: Mapped[int]
    input_sha256: Mapped[str]
    summary: Mapped[str]
    bundle_checksum: Mapped[str | None]
    validated: Mapped[bool] = mapped_column(server_default=false())
    """The site had validated the bundle, so the results are not for research use only."""
    retracted: Mapped[str | None]
    """Why it was withdrawn."""
    created_at: Mapped[datetime] = mapped_column(default=now)

    study: Mapped[Study] = relationship(back_populates="reports")
    results: Mapped[list["Result"]] = relationship(back_populates="report", order_by="Result.id")

    @property
    def is_withdrawal(self) -> bool:
        """It answers no input, and only says that the reports before it no longer hold."""
        return not self.input_sha256


class Result(Base):
    __tablename__ = "result"

    id: Mapped[int] = mapped_column(primary_key=True)
    report_id: Mapped[int] = mapped_column(ForeignKey("report.id"), index=True)
    kind: Mapped[Literal["SR", "SEG", "overlay", "rejection"]] = mapped_column(String)
    series_uid: Mapped[str]
    sop_class_uid: Mapped[str]
    sop_instance_uid: Mapped[str] = mapped_column(unique=True)
    sha256: Mapped[str]
    path: Mapped[str]
    purged: Mapped[bool] = mapped_column(server_default=false())

    report: Mapped[Report] = relationship(back_populates="results")

    @property
    def is_notice(self) -> bool:
        """It only withdraws other results."""
        return self.kind == "rejection" or self.report.is_withdrawal


class Delivery(Base):
    """The outbox: one result for one destination."""

    __tablename__ = "delivery"
    __table_args__ = (
        UniqueConstraint("result_id", "destination"),
        Index(None, "destination", "state", "due_at"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("result.id"))
    destination: Mapped[str]
    """An AE title, so that deliveries follow a corrected address."""
    state: Mapped[Literal["pending", "stored", "delivered", "refused"]] = mapped_column(
        String, default="pending"
    )
    """It is "stored" while the destination has yet to commit to keeping it."""
    due_at: Mapped[datetime] = mapped_column(default=now)
    attempts: Mapped[int] = mapped_column(default=0)
    reason: Mapped[str | None]

    result: Mapped[Result] = relationship(lazy="joined")
