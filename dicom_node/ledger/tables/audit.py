"""The tables of the audit log."""

from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables.base import Base


class AuditEvent(Base):
    """Its columns are the exact text that is hashed."""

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
    """Words that a person typed. They may name a patient, so the audit log holds only their hash."""

    __tablename__ = "typed_reason"

    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]
    salt: Mapped[str]
    sha256: Mapped[str] = mapped_column(index=True)
