"""This module defines the tables of studies, their images and their results."""

import hashlib
import secrets
from dataclasses import astuple, fields
from datetime import date, datetime
from enum import StrEnum
from typing import Literal

from sqlalchemy import ForeignKey, Index, String, UniqueConstraint, false, true
from sqlalchemy.engine.default import DefaultExecutionContext
from sqlalchemy.orm import Mapped, mapped_column, relationship

from dicom_node.imaging.identity import Conflict, Identity
from dicom_node.ledger.folding import search_text
from dicom_node.ledger.tables.audit import TypedReason
from dicom_node.ledger.tables.base import Base, enum_column, now

NEVER_REUSE_IDS = {"sqlite_autoincrement": True}
"""After an erasure, a page or a task that still has a number must not find another patient under it."""


class State(StrEnum):
    """A state says where a study is in its life. `ledger.studies.lifecycle` has the rules of each."""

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
    EXPIRED = "expired"
    DISCARDED = "discarded"


class Hold(StrEnum):
    """A hold says why a study gets no new report until a person routes it."""

    CONFLICT = "conflict"
    RETRACTED = "retracted"
    NEWER_IN_PACS = "newer in PACS"
    CHANGED_IN_PACS = "changed in PACS"


class Study(Base):
    """A study holds the images of one Study Instance UID, and has one state at a time."""

    __tablename__ = "study"
    __table_args__ = (
        Index(None, "state", "closes_at"),
        Index(None, "state", "purged", "state_since"),
        NEVER_REUSE_IDS,
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    study_uid: Mapped[str] = mapped_column(unique=True)
    # These four repeat the current identity, for lists and searches.
    patient_id: Mapped[str] = mapped_column(index=True)
    patient_name: Mapped[str]
    accession_number: Mapped[str] = mapped_column(index=True)
    examined_on: Mapped[date | None] = mapped_column(index=True)
    route: Mapped[str]
    """The route is a pipeline's name, "hold" or "unknown"."""
    route_reason: Mapped[str]
    state: Mapped[State] = mapped_column(enum_column(State), default=State.RECEIVING)
    state_since: Mapped[float] = mapped_column(server_default="0")
    """Its expiry is counted from this value of the node's `running_seconds`."""
    reason: Mapped[str | None]
    """The reason tells people why the study is in its state. No decision depends on it."""
    hold: Mapped[Hold | None] = mapped_column(enum_column(Hold))
    received_at: Mapped[datetime] = mapped_column(default=now)
    closes_at: Mapped[datetime]
    device: Mapped[str] = mapped_column(server_default="")
    """The device is named by the manufacturer, model and station of the first image."""
    bulk: Mapped[bool] = mapped_column(server_default=false())
    """It was pulled, or came from a bulk sender, so it waits for live work."""
    for_training: Mapped[bool] = mapped_column(server_default=false())
    """It is kept for training, and does not expire."""
    purged: Mapped[bool] = mapped_column(server_default=false())
    """None of its files is left in the spool."""
    last_version: Mapped[int] = mapped_column(server_default="0")
    """No report of the study has had a higher version, erased ones included."""
    reconciled: Mapped[bool] = mapped_column(server_default=true(), index=True)
    """It is false after a restore, until the study is compared with the PACS. Nothing is sent meanwhile."""
    patient_updated_at: Mapped[datetime | None]
    """The hospital issued its latest HL7 message about the patient at this time."""

    identities: Mapped[list[StudyIdentity]] = relationship(order_by="StudyIdentity.id")
    reports: Mapped[list[Report]] = relationship(back_populates="study", order_by="Report.version")

    @property
    def identity(self) -> StudyIdentity:
        """Return the identity under which the study's next report is filed."""
        return next(each for each in self.identities if each.status == "current")

    @property
    def announced(self) -> StudyIdentity | None:
        """Return the identity that the hospital has announced, and that nobody has confirmed yet."""
        return next((each for each in self.identities if each.announced), None)

    @property
    def explanation(self) -> str | None:
        """Return the reason to show for the state. That of a retraction was typed, and may name a patient."""
        return self.reports[-1].retracted if self.state == State.RETRACTED else self.reason

    @property
    def current_report(self) -> Report | None:
        """Return the newest report, unless that was withdrawn."""
        return self.reports[-1] if self.reports and not self.reports[-1].retraction else None


def _search_text(context: DefaultExecutionContext) -> str:
    row = context.get_current_parameters()  # type: ignore[no-untyped-call]
    return search_text(row["name"], row["patient_id"], row["accession_number"])


class StudyIdentity(Base):
    """A study identity is one that a study has or had, or that one of its images claims."""

    __tablename__ = "study_identity"

    id: Mapped[int] = mapped_column(primary_key=True)
    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), index=True)
    status: Mapped[Literal["current", "former", "other"]] = mapped_column(String)
    """A former identity is the current patient's too. Any other may be somebody else's."""
    announced: Mapped[bool] = mapped_column(server_default=false(), default=False, index=True)
    """An HL7 message has named it. The study gets no report until the PACS or a person confirms it."""
    patient_id: Mapped[str] = mapped_column(index=True)
    issuer: Mapped[str]
    universal_issuer: Mapped[str]
    name: Mapped[str]
    birth_date: Mapped[str]
    sex: Mapped[str]
    accession_number: Mapped[str]
    search_text: Mapped[str] = mapped_column(default=_search_text, server_default="")
    """The worklist searches this folded copy of the name, the Patient ID and the accession number."""
    patient_study: Mapped[bytes]
    """The DICOM attributes of the patient and the study are encoded here as results carry them."""
    salt: Mapped[str] = mapped_column(default=lambda: secrets.token_hex(16))

    @property
    def values(self) -> Identity:
        """Return the identity's attributes, apart from its row."""
        return Identity(**{each.name: getattr(self, each.name) for each in fields(Identity)})

    @property
    def sha256(self) -> str:
        """Return the hash by which the audit log names the identity.

        Once the salt is erased, no guess can be tested against it.
        """
        return hashlib.sha256("\n".join([self.salt, *astuple(self.values)]).encode()).hexdigest()


class Image(Base):
    """An image is one received DICOM instance, whose file is in the spool."""

    __tablename__ = "image"
    __table_args__ = (NEVER_REUSE_IDS,)

    id: Mapped[int] = mapped_column(primary_key=True)
    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), index=True)
    identity_id: Mapped[int] = mapped_column(ForeignKey("study_identity.id"), index=True)
    sop_instance_uid: Mapped[str] = mapped_column(index=True)
    sha256: Mapped[str]
    pixel_sha256: Mapped[str]
    path: Mapped[str]
    """The path is relative to the spool, which other machines may mount elsewhere."""
    purged: Mapped[bool] = mapped_column(server_default=false())
    """Its file was deleted on purpose."""
    damaged: Mapped[bool] = mapped_column(server_default=false())
    """Its file was found missing or altered."""
    conflict: Mapped[Conflict | None] = mapped_column(enum_column(Conflict))
    """An image with a conflict is kept, but takes no part in results."""
    left_out: Mapped[bool] = mapped_column(server_default=false())
    """A person has settled its conflict, and the study goes on without it."""
    attempts: Mapped[int] = mapped_column(server_default="0")
    """Workers have failed this many times in a row while they worked on this image alone."""
    bundle_checksum: Mapped[str | None]
    assessment: Mapped[str | None]
    """The assessment holds what that bundle found in each frame, as JSON."""

    identity: Mapped[StudyIdentity] = relationship()


class Arrival(Base):
    """An arrival records that an image came from one origin. A higher ID is a later arrival.

    Only the latest from each origin is kept.
    """

    __tablename__ = "arrival"

    id: Mapped[int] = mapped_column(primary_key=True)
    image_id: Mapped[int] = mapped_column(ForeignKey("image.id"), index=True)
    origin: Mapped[str]
    """The origin is a peer's AE title, or "account NAME"."""
    destination: Mapped[str | None]
    """This destination got the origin's results at the time, whatever the settings say later."""
    for_training: Mapped[bool] = mapped_column(server_default=false())
    """It was pulled for training, and asks for no results."""


class Report(Base):
    """A report is one version of what the node says of a study, and owns that version's results."""

    __tablename__ = "report"
    __table_args__ = (UniqueConstraint("study_id", "version"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"))
    identity_id: Mapped[int] = mapped_column(ForeignKey("study_identity.id"), index=True)
    version: Mapped[int]
    kind: Mapped[Literal["findings", "withdrawal", "recovered"]] = mapped_column(String, default="findings")
    """A withdrawal takes back the reports before it. A recovered one was in the PACS after a restore."""
    input_sha256: Mapped[str | None]
    content_sha256: Mapped[str | None]
    """This hash covers all that the report says. No new version is written while it stays the same."""
    sign_off_id: Mapped[int | None] = mapped_column(index=True)
    """The report carries this sign-off, and so is verified."""
    summary: Mapped[str]
    bundle_checksum: Mapped[str | None]
    validated: Mapped[bool] = mapped_column(server_default=false())
    """The site had validated the bundle, so the results are not for research use only."""
    retraction_id: Mapped[int | None] = mapped_column(ForeignKey("typed_reason.id"), index=True)
    created_at: Mapped[datetime] = mapped_column(default=now)

    study: Mapped[Study] = relationship(back_populates="reports")
    identity: Mapped[StudyIdentity] = relationship()
    retraction: Mapped[TypedReason | None] = relationship()
    results: Mapped[list[Result]] = relationship(back_populates="report", order_by="Result.id")

    @property
    def retracted(self) -> str | None:
        """Return the reason for which the report was withdrawn, if it was."""
        return self.retraction.text if self.retraction else None


class Result(Base):
    """A result is one DICOM object of a report. A SEG that a later version repeats moves to that report."""

    __tablename__ = "result"
    __table_args__ = (NEVER_REUSE_IDS,)

    id: Mapped[int] = mapped_column(primary_key=True)
    report_id: Mapped[int] = mapped_column(ForeignKey("report.id"), index=True)
    kind: Mapped[Literal["SR", "SEG", "overlay", "PDF", "rejection"]] = mapped_column(String)
    series_uid: Mapped[str]
    sop_class_uid: Mapped[str]
    sop_instance_uid: Mapped[str] = mapped_column(unique=True)
    sha256: Mapped[str]
    path: Mapped[str]
    purged: Mapped[bool] = mapped_column(server_default=false())
    damaged: Mapped[bool] = mapped_column(server_default=false())
    first_version: Mapped[int | None]
    content_sha256: Mapped[str | None]
    """This hash covers all that a SEG says, so that the next version can tell that it has not changed."""
    retraction_id: Mapped[int | None] = mapped_column(ForeignKey("typed_reason.id"), index=True)
    """The result announces this retraction."""

    report: Mapped[Report] = relationship(back_populates="results")
    retraction: Mapped[TypedReason | None] = relationship()

    @property
    def is_notice(self) -> bool:
        """Tell whether the result only withdraws other results."""
        return self.retraction_id is not None
