"""This module applies an action to many studies, chosen by number, state or date."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import InstrumentedAttribute, Session, aliased

from dicom_node.errors import UserError
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import deliveries, lifecycle
from dicom_node.ledger.tables import Arrival, Delivery, Image, Report, Result, State, Study

Action = Callable[[Session, Study], str]
"""An action changes one study, and returns a sentence that says so."""

UNDELIVERED_NOTICES = (
    select(Report.study_id)
    .join(Result)
    .join(Delivery)
    # Unlike "is not null", this comparison lets SQLite use the index.
    .where(Result.retraction_id > 0, Delivery.state.in_(deliveries.UNFINISHED), Delivery.reason.is_not(None))
)
"""These studies were retracted, and a destination that has their results could not be told."""
NEEDS_ATTENTION = (
    Study.state.in_(lifecycle.NEED_A_PERSON)
    | ((Study.state == State.DELIVERING) & Study.reason.is_not(None))
    | Study.id.in_(UNDELIVERED_NOTICES)
)
"""A study needs attention if its state needs a person, or if a delivery of it has met a fault."""


@dataclass(frozen=True)
class Selection:
    """A selection takes the studies that meet all of the conditions which are given."""

    ids: Collection[int] = ()
    states: Collection[State] = ()
    days: tuple[date, date] | None = None
    """They arrived from the first to the last of these days, in local time."""
    before: int | None = None
    """Their numbers are lower than this, so that none is included which came after a person looked."""
    spare_training: bool = False
    needs_attention: bool = False
    origins: Collection[str] = ()
    """The account that acts is limited to these origins."""

    def find(self, session: Session) -> list[int]:
        """Return the numbers of the selected studies, in order."""
        if not (self.ids or self.states or self.days or self.needs_attention):
            raise UserError("Name the studies, or choose them by state or date.")
        if self.ids:  # One that does not fit is then refused by name.
            return sorted(set(self.ids))
        return list(session.scalars(select(Study.id).where(*self.conditions()).order_by(Study.id)))

    def conditions(self) -> list[ColumnElement[bool]]:
        conditions = limited_to(self.origins)
        if self.states:
            conditions.append(Study.state.in_(self.states))
        if self.needs_attention:
            conditions.append(NEEDS_ATTENTION)
        if self.days:
            conditions.append(received_on(*self.days))
        if self.before:
            conditions.append(Study.id < self.before)
        if self.spare_training:
            conditions.append(~Study.for_training)
        return conditions


@dataclass
class Outcome:
    """An outcome says what became of each study, by its number."""

    done: dict[int, str] = field(default_factory=dict)
    refused: dict[int, UserError] = field(default_factory=dict)


def apply(ledger: Ledger, selection: Selection, ids: Collection[int], action: Action) -> Outcome:
    """Change each study in a transaction of its own, if it still fits the selection by then."""
    outcome = Outcome()
    pause = 0.0
    for study_id in ids:
        time.sleep(pause)  # Intake needs the ledger too.
        started = time.monotonic()
        try:
            with ledger.write() as session:
                study = session.scalar(select(Study).where(Study.id == study_id, *selection.conditions()))
                if study is None:
                    raise UserError(f"Study {study_id} is gone, or does not fit the selection now.")
                sentence = action(session, study)
            outcome.done[study_id] = sentence
        except UserError as refusal:
            outcome.refused[study_id] = refusal
        pause = min((time.monotonic() - started) / 2, 0.1)
    return outcome


def limited_to(
    origins: Collection[str], study_id: InstrumentedAttribute[int] = Study.id
) -> list[ColumnElement[bool]]:
    """Return the conditions that keep a query to the studies of some origins, or none without origins.

    `study_id` is the query's column of study numbers. An image in conflict opens no study to its origin,
    since that study may be another patient's.
    """
    if not origins:
        return []
    names = origin_names(origins)
    image = aliased(Image)
    arrivals = select(Arrival.id).join(image, image.id == Arrival.image_id).correlate_except(Arrival, image)
    return [
        arrivals.where(
            image.study_id == study_id, image.conflict.is_(None), Arrival.origin.in_(names)
        ).exists()
    ]


def origin_names(origins: Collection[str]) -> list[str]:
    """Return the names that arrivals may have for some origins, each an AE title or an account."""
    return [*origins, *(f"account {name.casefold()}" for name in origins)]


def received_on(first: date, last: date) -> ColumnElement[bool]:
    """Select the studies that arrived from the first to the last day, in local time."""
    return (Study.received_at >= _midnight(first)) & (Study.received_at < _midnight(last + timedelta(days=1)))


def _midnight(day: date) -> datetime:
    """Return the start of a local day in UTC, as the ledger keeps times."""
    return datetime.combine(day, datetime.min.time()).astimezone(UTC).replace(tzinfo=None)
