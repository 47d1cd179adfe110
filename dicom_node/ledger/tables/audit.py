"""This module defines the tables of the audit log."""

from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables.base import Base


class AuditEvent(Base):
    """An audit event is one row of the audit log. Its columns hold the exact text that is hashed."""

    __tablename__ = "audit_event"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    at: Mapped[str]
    action: Mapped[str]
    actor: Mapped[str]
    study_uid: Mapped[str | None] = mapped_column(index=True)
    detail: Mapped[str]
    previous_hash: Mapped[str] = mapped_column(unique=True)
    hash: Mapped[str]


class TypedReason(Base):
    """A typed reason holds a person's own words.

    They may name a patient, so the audit log holds only their hash.
    """

    __tablename__ = "typed_reason"

    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]
    salt: Mapped[str]
    sha256: Mapped[str] = mapped_column(index=True)
