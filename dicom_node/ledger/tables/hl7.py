"""This module defines the tables of what the hospital says by HL7. Text that is not stated is empty."""

from datetime import datetime

from sqlalchemy import JSON
from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables.base import Base


class Order(Base):
    """An order says why an examination was requested."""

    __tablename__ = "imaging_order"

    id: Mapped[int] = mapped_column(primary_key=True)
    patient_id: Mapped[str]
    issuer: Mapped[str]
    patient_key: Mapped[str] = mapped_column(index=True)
    """This is the Patient ID without case and leading zeros."""
    placer_number: Mapped[str]
    filler_number: Mapped[str]
    accession_numbers: Mapped[list[str]] = mapped_column(JSON)
    """Her study has one of these numbers. Sites differ in the field that holds it."""
    indication: Mapped[str]
    """Each line is one statement. A cancelled order has none, and stays so that no late repeat revives it."""
    issued_at: Mapped[datetime | None]
    received: Mapped[float] = mapped_column(index=True)
    """Its expiry is counted from this value of the node's `running_seconds`."""


class Merge(Base):
    """A merge says which Patient ID has replaced another. A surviving ID is never itself a former one."""

    __tablename__ = "patient_merge"

    id: Mapped[int] = mapped_column(primary_key=True)
    former_id: Mapped[str]
    former_issuer: Mapped[str]
    former_key: Mapped[str] = mapped_column(index=True)
    surviving_id: Mapped[str]
    surviving_issuer: Mapped[str]
    surviving_key: Mapped[str] = mapped_column(index=True)
    issued_at: Mapped[datetime | None]


class AppliedMessage(Base):
    """An applied message has changed the ledger, and must not undo a later one when it comes again."""

    __tablename__ = "applied_message"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    received: Mapped[float] = mapped_column(index=True)
    """Its expiry is counted from this value of the node's `running_seconds`."""
