"""The tables through which workers get studies and report that they are alive."""

from datetime import datetime

from sqlalchemy import ForeignKey, Index, false
from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables.base import Base, now


class Job(Base):
    """A study that a worker should attend to. While it is leased, `due_at` is the lease's end."""

    __tablename__ = "job"
    __table_args__ = (Index(None, "pipeline", "bulk", "due_at"),)

    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), primary_key=True)
    pipeline: Mapped[str]
    due_at: Mapped[datetime] = mapped_column(default=now)
    bulk: Mapped[bool] = mapped_column(server_default=false())
    lease: Mapped[str | None]
    attempts: Mapped[int] = mapped_column(default=0)


class Heartbeat(Base):
    """A worker's sign of life, for one pipeline that it serves."""

    __tablename__ = "heartbeat"

    worker: Mapped[str] = mapped_column(primary_key=True)
    pipeline: Mapped[str] = mapped_column(primary_key=True)
    bundle: Mapped[str]
    """Its title, or why there is none."""
    seen_at: Mapped[datetime]
