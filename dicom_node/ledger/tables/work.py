"""The tables through which the node's processes share work, and report how they are."""

from datetime import datetime
from typing import Literal

from sqlalchemy import ForeignKey, Index, String, false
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
    has_failed: Mapped[bool] = mapped_column(server_default=false())
    """Workers then take its images one at a time, to find any that is at fault."""


class Heartbeat(Base):
    """A worker's sign of life, for one pipeline that it serves."""

    __tablename__ = "heartbeat"

    worker: Mapped[str] = mapped_column(primary_key=True)
    pipeline: Mapped[str] = mapped_column(primary_key=True)
    bundle: Mapped[str]
    """Its title, or why there is none."""
    seen_at: Mapped[datetime]


class NodeStatus(Base):
    """The one row of facts that hold for the whole node."""

    __tablename__ = "node_status"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    spool_id: Mapped[str | None]
    """The spool has it too, in a file. None until a node or a worker has first started."""
    running_seconds: Mapped[float] = mapped_column(server_default="0")
    """How long a node has run on this ledger. Expiry goes by it, since the machine's clock can jump."""
    ticked_at: Mapped[datetime | None]
    restore: Mapped[Literal["waiting", "reconciling"] | None] = mapped_column(String)
    """After a restore the node waits for a person, and then reconciles each study before it sends any."""
    restored_at: Mapped[datetime | None]
    bug: Mapped[str | None]
    """The last error that was ScopeNode's own fault."""
    bug_seen: Mapped[float | None]
    """In `running_seconds`."""
