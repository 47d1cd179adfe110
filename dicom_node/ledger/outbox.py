"""Which results each destination is still owed."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import ColumnElement, Select, delete, select, update
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.tables import Delivery, Report, Result, State, Study, now
from dicom_node.settings import Destination

MAX_REFUSALS = 5

log = logging.getLogger(__name__)


class Refusal(NamedTuple):
    reason: str
    final: bool = False
    """Trying again cannot help."""


def reported(session: Session) -> list[Study]:
    return list(session.scalars(select(Study).where(Study.state == State.REPORTED).limit(100)))


def dispatch(session: Session, study: Study, destinations: Sequence[Destination]) -> None:
    """Owe the study's newest report to each destination that may have it and has not had it."""
    results = [result.id for result in study.reports[-1].results]
    session.execute(delete(Delivery).where(Delivery.result_id.in_(results), Delivery.state != "delivered"))
    delivered = {(each.result_id, each.destination) for each in _deliveries(session, study)}
    for destination in destinations:
        if not destination.allow_research:
            reason = "it has not opted in to research results"
            audit.record(
                session, "delivery.withheld", study.study_uid, destination=str(destination), reason=reason
            )
            continue
        owed = [result for result in results if (result, destination.ae_title) not in delivered]
        session.add_all(Delivery(result_id=result, destination=destination.ae_title) for result in owed)
        audit.record(
            session, "delivery.queued", study.study_uid, destination=str(destination), results=len(owed)
        )
    _update_state(session, study)


def redirect_orphans(session: Session, destinations: Sequence[Destination]) -> None:
    """Dispatch anew the studies that wait for an AE title which is no longer opted in."""
    titles = [destination.ae_title for destination in destinations if destination.allow_research]
    orphaned = _waiting_studies().where(Delivery.destination.not_in(titles))
    delivering = update(Study).where(Study.state == State.DELIVERING, Study.id.in_(orphaned))
    session.execute(delivering.values(state=State.REPORTED, reason=None))


def due(session: Session, destination: Destination) -> list[Delivery]:
    waiting = select(Delivery).where(
        Delivery.destination == destination.ae_title, Delivery.state == "pending", Delivery.due_at <= now()
    )
    return list(session.scalars(waiting.order_by(Delivery.due_at, Delivery.id).limit(100)))


def settle(session: Session, result_id: int, destination: Destination, refusal: Refusal | None) -> None:
    """Record the destination's answer to one result."""
    delivery = session.scalar(select(Delivery).where(_is(result_id, destination)))
    if delivery is None:  # The study was dispatched anew meanwhile.
        return
    result = delivery.result
    study = result.report.study
    delivery.attempts += 1
    detail = {
        "destination": str(destination),
        "kind": result.kind,
        "sop_instance_uid": result.sop_instance_uid,
    }
    if refusal is None:
        delivery.state, delivery.reason = "delivered", None
        audit.record(session, "delivery.stored", study.study_uid, **detail, sha256=result.sha256)
    else:
        delivery.reason = refusal.reason
        delivery.due_at = now() + timedelta(seconds=2 ** (delivery.attempts - 1))
        if refusal.final or delivery.attempts >= MAX_REFUSALS:
            delivery.state = "refused"
        audit.record(session, "delivery.refused", study.study_uid, **detail, reason=refusal.reason)
    if study.state == State.DELIVERING:
        _update_state(session, study)


def send_last(session: Session, result_id: int, destination: Destination) -> None:
    """So that a result on which the destination always breaks off does not block the others."""
    session.execute(update(Delivery).where(_is(result_id, destination)).values(due_at=now()))


def postpone(session: Session, destination: Destination, reason: str) -> None:
    """Record that the destination is unavailable. A study hears of each cause once, not of each try."""
    untold = (
        (Delivery.destination == destination.ae_title)
        & (Delivery.state == "pending")
        & Delivery.reason.is_distinct_from(reason)
    )
    for study in session.scalars(select(Study).where(Study.id.in_(_waiting_studies().where(untold)))):
        audit.record(
            session, "delivery.postponed", study.study_uid, destination=str(destination), reason=reason
        )
        if study.state == State.DELIVERING:
            study.reason = f"waiting for {destination}: {reason}"
    session.execute(update(Delivery).where(untold).values(reason=reason))


def _is(result_id: int, destination: Destination) -> ColumnElement[bool]:
    return (Delivery.result_id == result_id) & (Delivery.destination == destination.ae_title)


def _waiting_studies() -> Select[int]:
    return select(Report.study_id).join(Result).join(Delivery).where(Delivery.state == "pending")


def _deliveries(session: Session, study: Study) -> Sequence[Delivery]:
    newest = select(Result.id).where(Result.report_id == study.reports[-1].id)
    return session.scalars(select(Delivery).where(Delivery.result_id.in_(newest))).all()


def _update_state(session: Session, study: Study) -> None:
    deliveries = _deliveries(session, study)
    faults = {
        f"{each.result.kind} for {each.destination}: {each.reason}" for each in deliveries if each.reason
    }
    reason = "; ".join(sorted(faults)) or None
    if any(delivery.state == "pending" for delivery in deliveries):
        study.enter(State.DELIVERING, reason)
        return
    if not deliveries:
        study.enter(State.KEPT, "no destination has opted in to research results")
    else:
        study.enter(State.INCOMPLETE if reason else State.DELIVERED, reason)
    audit.record(session, f"study.{study.state}", study.study_uid, version=study.reports[-1].version)
    log.info("Study %d is %s%s", study.id, study.state, f": {study.reason}" if study.reason else "")
