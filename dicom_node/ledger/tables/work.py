"""This module defines the tables through which the node's processes share work and report their health."""

from datetime import datetime
from typing import Literal

from sqlalchemy import ForeignKey, Index, String, false
from sqlalchemy.orm import Mapped, mapped_column

from dicom_node.ledger.tables.base import Base, now


class Job(Base):
    """A job says that a study needs a worker. While it is leased, `due_at` is the lease's end."""

    __tablename__ = "job"
    __table_args__ = (Index(None, "pipeline", "bulk", "due_at"),)

    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), primary_key=True)
    pipeline: Mapped[str]
    due_at: Mapped[datetime] = mapped_column(default=now)
    bulk: Mapped[bool] = mapped_column(server_default=false())
    lease: Mapped[str | None]
    attempts: Mapped[int] = mapped_column(default=0)
    has_failed: Mapped[bool] = mapped_column(server_default=false())
    """After a failure, workers take its images one at a time, to find any that is at fault."""


class Heartbeat(Base):
    """A heartbeat shows that a worker is alive, for one pipeline that it serves."""

    __tablename__ = "heartbeat"

    worker: Mapped[str] = mapped_column(primary_key=True)
    pipeline: Mapped[str] = mapped_column(primary_key=True)
    bundle: Mapped[str]
    """It gives the title of the loaded bundle, or says why there is none."""
    seen_at: Mapped[datetime]


class NodeStatus(Base):
    """The node's status is a single row of facts that hold for the whole node."""

    __tablename__ = "node_status"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    spool_id: Mapped[str | None]
    """The spool has the same ID in a file. It is None until a node or a worker has first started."""
    running_seconds: Mapped[float] = mapped_column(server_default="0")
    """A node has run on this ledger for this long. Expiry goes by it, since the machine's clock can jump."""
    ticked_at: Mapped[datetime | None]
    restore: Mapped[Literal["waiting", "reconciling"] | None] = mapped_column(String)
    """After a restore the node waits for a person, and then reconciles each study before it sends any."""
    restored_at: Mapped[datetime | None]
    bug: Mapped[str | None]
    """It describes the last error that was ScopeNode's own fault."""
    bug_seen: Mapped[float | None]
    """The bug was met at this value of `running_seconds`."""
