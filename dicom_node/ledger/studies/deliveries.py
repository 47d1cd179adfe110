"""The selections and changes of the outbox's rows that several parts of a study's life share."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session

from dicom_node.ledger.tables import Delivery, Report, Result, Study, now

OPEN = ("pending", "stored")
"""The node is still working on a delivery in these states."""
UNFINISHED = (*OPEN, "refused", "suspended")

Which = ColumnElement[bool]
IS_OPEN: Which = Delivery.state.in_(OPEN)


def of_study(study: Study, *conditions: ColumnElement[bool]) -> Which:
    """Select a study's deliveries, by any conditions on their results and reports."""
    return Delivery.result_id.in_(
        select(Result.id).join(Report).where(Report.study_id == study.id, *conditions)
    )


def of_findings(study: Study) -> Which:
    return of_study(study, Result.retraction_id.is_(None))


def of_notices(study: Study) -> Which:
    return of_study(study, Result.retraction_id.is_not(None))


def listed(session: Session, *which: Which) -> Sequence[Delivery]:
    return session.scalars(select(Delivery).where(*which).order_by(Delivery.id)).all()


def any_exists(session: Session, *which: Which) -> bool:
    return session.scalar(select(Delivery.id).where(*which).limit(1)) is not None


def cancel(session: Session, *which: Which) -> None:
    """Stop deliveries. One that may have arrived keeps its row, so that a retraction reaches that PACS."""
    unfinished = *which, Delivery.state.in_(UNFINISHED)
    session.execute(delete(Delivery).where(*unfinished, ~Delivery.sent))
    session.execute(update(Delivery).where(*unfinished).values(state="cancelled", reason=None))


def start_again(session: Session, *which: Which) -> None:
    session.execute(
        update(Delivery).where(*which).values(state="pending", attempts=0, reason=None, due_at=now())
    )
