"""This module selects and changes the outbox's rows, for the several parts that work on them."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session

from dicom_node.ledger.tables import Delivery, Report, Result, Study, now

OPEN = ("pending", "stored")
"""The node is still working on a delivery in these states."""
UNFINISHED = (*OPEN, "refused", "suspended")

Condition = ColumnElement[bool]
IS_OPEN: Condition = Delivery.state.in_(OPEN)


def of_study(study: Study, *conditions: Condition) -> Condition:
    """Select a study's deliveries, by any conditions on their results and reports."""
    return Delivery.result_id.in_(
        select(Result.id).join(Report).where(Report.study_id == study.id, *conditions)
    )


def of_findings(study: Study) -> Condition:
    """Select the deliveries of a study's findings, as opposed to its notices of a retraction."""
    return of_study(study, Result.retraction_id.is_(None))


def of_notices(study: Study) -> Condition:
    """Select the deliveries of a study's notices of a retraction."""
    return of_study(study, Result.retraction_id.is_not(None))


def listed(session: Session, *conditions: Condition) -> Sequence[Delivery]:
    """Return the deliveries that meet the conditions, oldest first."""
    return session.scalars(select(Delivery).where(*conditions).order_by(Delivery.id)).all()


def any_exists(session: Session, *conditions: Condition) -> bool:
    return session.scalar(select(Delivery.id).where(*conditions).limit(1)) is not None


def cancel(session: Session, *conditions: Condition) -> None:
    """Stop deliveries. One that may have arrived keeps its row, so that a retraction reaches that PACS."""
    unfinished = *conditions, Delivery.state.in_(UNFINISHED)
    session.execute(delete(Delivery).where(*unfinished, ~Delivery.sent))
    session.execute(update(Delivery).where(*unfinished).values(state="cancelled", reason=None))


def start_again(session: Session, *conditions: Condition) -> None:
    """Make deliveries pending and due now, and forget their earlier attempts."""
    fresh = {"state": "pending", "attempts": 0, "postponements": 0, "reason": None, "due_at": now()}
    session.execute(update(Delivery).where(*conditions).values(fresh))
