"""This module defines the tables of installed bundles, their validations and their shadow runs."""

from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from sqlalchemy import JSON, ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

from dicom_node.ledger.tables.base import Base, now
from dicom_node.ledger.validation_minimum import shows_minimum
from models.card import Card
from models.plugins import PipelineName


class InstalledBundle(Base):
    """An installed bundle has its card in this table, and its files in the spool."""

    __tablename__ = "bundle"

    checksum: Mapped[str] = mapped_column(primary_key=True)
    pipeline: Mapped[PipelineName] = mapped_column(String)
    title: Mapped[str]
    card_json: Mapped[str] = mapped_column(deferred=True)
    """The card is stored without the fingerprints of its training data, which may run to megabytes."""
    installed_at: Mapped[datetime] = mapped_column(default=now)
    installed_by: Mapped[str]
    default: Mapped[bool] = mapped_column(default=False)
    """The node's settings name it, so it serves while nobody has activated another."""
    shadow: Mapped[bool] = mapped_column(default=False)

    validations: Mapped[list[Validation]] = relationship(order_by="Validation.id")

    @cached_property
    def card(self) -> Card:
        return Card.model_validate_json(self.card_json)

    @property
    def validation(self) -> Validation | None:
        """Return the validation that is in force, if any. A later failure ends it."""
        passed = self._last_passed
        return passed if passed and shows_minimum(self.card.outputs, passed.checks) else None

    @property
    def _last_passed(self) -> Validation | None:
        scored = [each for each in self.validations if each.state != "started"]
        return scored[-1] if scored and scored[-1].state == "passed" else None

    @property
    def status(self) -> str:
        """Say in words whether the bundle is validated, or for research use."""
        if validation := self.validation:
            return f"validated on {validation.started_at:%Y-%m-%d}, approved by {validation.approver}"
        if self._last_passed:
            return "for research use, as its validation does not show that it beats a trivial baseline"
        return "for research use"


class Activation(Base):
    """Activations form a stack: a pipeline's newest row counts, and a roll-back removes it.

    The audit log keeps them all.
    """

    __tablename__ = "activation"

    id: Mapped[int] = mapped_column(primary_key=True)
    checksum: Mapped[str] = mapped_column(ForeignKey("bundle.checksum"))


class Validation(Base):
    """A validation tests a bundle on the site's cases. Its thresholds are committed before any is scored."""

    __tablename__ = "validation"

    id: Mapped[int] = mapped_column(primary_key=True)
    checksum: Mapped[str] = mapped_column(ForeignKey("bundle.checksum"))
    thresholds: Mapped[dict[str, Any]] = mapped_column(JSON)
    cases_sha256: Mapped[str]
    patients: Mapped[list[str]] = mapped_column(JSON, deferred=True)
    fingerprints: Mapped[list[str]] = mapped_column(JSON, deferred=True)
    approver: Mapped[str]
    started_at: Mapped[datetime] = mapped_column(default=now)
    state: Mapped[Literal["started", "passed", "failed", "withdrawn"]] = mapped_column(
        String, default="started"
    )
    checks: Mapped[list[dict[str, Any]]] = mapped_column(JSON, default=list)
    """Each gives a threshold's `requirement` and what was `measured`, in words, and whether it is `met`."""


class ShadowRun(Base):
    """A shadow run compares a candidate's findings for one study with those that were reported."""

    __tablename__ = "shadow_run"

    checksum: Mapped[str] = mapped_column(ForeignKey("bundle.checksum"), primary_key=True)
    study_id: Mapped[int] = mapped_column(ForeignKey("study.id"), primary_key=True)
    against: Mapped[str]
    due_at: Mapped[datetime | None] = mapped_column(index=True)
    """It is None once the run is done."""
    attempts: Mapped[int] = mapped_column(default=0)
    fault: Mapped[str | None]
    images: Mapped[int] = mapped_column(default=0)
    assessed_by_both: Mapped[int] = mapped_column(default=0)
    agreed: Mapped[int] = mapped_column(default=0)
    only_active: Mapped[int] = mapped_column(default=0)
    only_candidate: Mapped[int] = mapped_column(default=0)
    differs: Mapped[bool] = mapped_column(default=False)
    """The two bundles reach different conclusions for the whole study."""
    active_said: Mapped[str] = mapped_column(default="")
    candidate_said: Mapped[str] = mapped_column(default="")
