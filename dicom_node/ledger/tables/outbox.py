"""This module defines the tables of what the node sends to its peers, and fetches from them."""

from datetime import datetime
from typing import Literal

from sqlalchemy import ForeignKey, Index, String, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from dicom_node.ledger.tables.base import Base, now
from dicom_node.ledger.tables.studies import Result


class TrainingPull(Base):
    """A training pull marks a study that `pull --for-training` is fetching.

    It is a row because, by C-MOVE, the images reach another process.
    """

    __tablename__ = "training_pull"

    study_uid: Mapped[str] = mapped_column(primary_key=True)
    started: Mapped[float]
    """The pull began at this value of the node's `running_seconds`."""


DeliveryState = Literal["pending", "stored", "delivered", "refused", "suspended", "cancelled"]


class Delivery(Base):
    """A delivery is the outbox's row for one result and one destination."""

    __tablename__ = "delivery"
    __table_args__ = (
        UniqueConstraint("result_id", "destination"),
        Index(None, "destination", "state", "due_at"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("result.id"))
    destination: Mapped[str]
    """The destination is named by its AE title, so that deliveries follow a corrected address."""
    state: Mapped[DeliveryState] = mapped_column(String, default="pending")
    """It is "stored" until the destination commits to keeping it, and "suspended" while that is not in the
    settings."""
    sent: Mapped[bool] = mapped_column(server_default=false())
    """The destination may have it. This is committed before the first byte leaves."""
    confirmed: Mapped[bool] = mapped_column(server_default=false())
    """The destination has answered that it has it, and has not said otherwise since."""
    due_at: Mapped[datetime] = mapped_column(default=now)
    attempts: Mapped[int] = mapped_column(default=0)
    """This counts the destination's refusals, and the requests for its commitment."""
    postponements: Mapped[int] = mapped_column(server_default="0")
    """This counts the tries in a row that met a fault which may pass."""
    reason: Mapped[str | None]

    result: Mapped[Result] = relationship(lazy="joined")
