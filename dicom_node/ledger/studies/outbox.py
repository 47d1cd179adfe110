"""Which results each destination is still owed."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import bindparam, delete, select, update
from sqlalchemy.orm import Session, joinedload

from dicom_node.ledger import audit
from dicom_node.ledger.tables import Delivery, Report, Result, State, Study, now
from dicom_node.settings.peers import Destination

MAX_REFUSALS = 5
COMMITMENT_WAIT = timedelta(seconds=60)
OPEN = ("pending", "stored")
BATCH = 100

_REPORTED = select(Study).where(Study.state == State.REPORTED).limit(BATCH)
_ANY_DUE = (
    select(Delivery.id)
    .where(
        Delivery.destination == bindparam("destination"),
        Delivery.state.in_(OPEN),
        Delivery.due_at <= bindparam("now"),
    )
    .limit(1)
)
_DUE = (
    select(Delivery)
    .filter_by(destination=bindparam("destination"), state=bindparam("state"))
    .where(Delivery.due_at <= bindparam("now"))
    .order_by(Delivery.due_at, Delivery.id)
    .limit(BATCH)
    .options(joinedload(Delivery.result).joinedload(Result.report).joinedload(Report.study))
)

log = logging.getLogger(__name__)


class Refusal(NamedTuple):
    reason: str
    final: bool = False
    """Trying again cannot help."""


def is_for(destination: Destination, result: Result) -> bool:
    """Asked again just before sending, since the settings may have changed."""
    report = result.report
    if result.kind == "rejection":
        return destination.iocm
    if report.is_withdrawal:
        return not destination.iocm and (result.kind == "SR" or result.kind in destination.results)
    return result.kind in destination.results and (report.validated or destination.allow_research)


def reported(session: Session) -> list[Study]:
    return list(session.scalars(_REPORTED))


def dispatch(session: Session, study: Study, destinations: Sequence[Destination]) -> None:
    """Owe the study's newest report to each destination that may have it and has not had it."""
    results = [result for result in study.reports[-1].results if not result.is_notice]
    # A notice goes only where the withdrawn results went, so its deliveries are kept and tried again.
    notices = Delivery.result_id.in_([result.id for result in study.reports[-1].results if result.is_notice])
    session.execute(
        update(Delivery).where(notices, Delivery.state == "refused").values(state="pending", attempts=0)
    )
    listed = Delivery.result_id.in_([result.id for result in results])
    session.execute(delete(Delivery).where(listed, Delivery.state != "delivered"))
    delivered = set(session.execute(select(Delivery.result_id, Delivery.destination).where(listed)))
    for destination in destinations:
        if wanted := [result for result in results if is_for(destination, result) and not result.purged]:
            owed = [result.id for result in wanted if (result.id, destination.ae_title) not in delivered]
            session.add_all(Delivery(result_id=each, destination=destination.ae_title) for each in owed)
            _record(session, "delivery.queued", study, destination, results=len(owed))
        elif (
            results
            and destination.results
            and not destination.allow_research
            and not study.reports[-1].validated
        ):
            _record(
                session,
                "delivery.withheld",
                study,
                destination,
                reason="it has not opted in to research results",
            )
    update_state(session, study)


def redirect_orphans(session: Session, destinations: Sequence[Destination]) -> None:
    """Dispatch anew the studies that wait for an AE title which is no longer a destination."""
    titles = [destination.ae_title for destination in destinations]
    waiting = select(Report.study_id).join(Result).join(Delivery).where(Delivery.state.in_(OPEN))
    orphaned = Study.id.in_(waiting.where(Delivery.destination.not_in(titles)))
    delivering = update(Study).where(Study.state == State.DELIVERING, Study.route != "hold", orphaned)
    session.execute(delivering.values(state=State.REPORTED, reason=None))


def any_due(session: Session, destination: Destination) -> bool:
    return bool(session.connection().scalar(_ANY_DUE, {"destination": destination.ae_title, "now": now()}))


def due(session: Session, destination: Destination, state: str = "pending") -> list[Delivery]:
    return list(session.scalars(_DUE, {"destination": destination.ae_title, "state": state, "now": now()}))


def settle(session: Session, destination: Destination, answers: Mapping[int, Refusal | None]) -> None:
    """Record the destination's answers to results that were sent, by their ids."""
    deliveries = _of(session, destination, answers)
    for delivery in deliveries:
        result, refusal = delivery.result, answers[delivery.result_id]
        if refusal:
            _refuse(session, delivery, destination, refusal)
            continue
        # A PACS does not keep a rejection note, nor what that rejects.
        unconfirmed = destination.commitment and result.kind != "rejection" and delivery.state == "pending"
        delivery.state, delivery.reason = "stored" if unconfirmed else "delivered", None
        _record(
            session,
            "delivery.stored",
            result.report.study,
            destination,
            **_named(result),
            sha256=result.sha256,
        )
    _update_states(session, deliveries)


def await_commitment(session: Session, destination: Destination, results: Iterable[int]) -> list[Result]:
    """Returns those to ask about. One that was asked about too often is given up."""
    deliveries = [each for each in _of(session, destination, results) if each.state == "stored"]
    for delivery in deliveries:
        if delivery.attempts >= MAX_REFUSALS:
            _refuse(session, delivery, destination, Refusal("it did not confirm that it keeps the result"))
        else:
            delivery.due_at = now() + COMMITMENT_WAIT * 2**delivery.attempts
            delivery.attempts += 1
    _update_states(session, deliveries)
    return [delivery.result for delivery in deliveries if delivery.state == "stored"]


def commit(session: Session, destination: Destination, answers: Mapping[str, Refusal | None]) -> None:
    """Record a storage commitment report, by SOP Instance UID. What is not kept is sent again."""
    results = session.scalars(select(Result.id).where(Result.sop_instance_uid.in_(answers)))
    deliveries = [each for each in _of(session, destination, results) if each.state == "stored"]
    for delivery in deliveries:
        result = delivery.result
        if refusal := answers[result.sop_instance_uid]:
            _refuse(session, delivery, destination, refusal)
        else:
            delivery.state, delivery.reason = "delivered", None
            _record(session, "delivery.committed", result.report.study, destination, **_named(result))
    _update_states(session, deliveries)


def drop(session: Session, destination: Destination, results: Iterable[int]) -> None:
    deliveries = _of(session, destination, results)
    for delivery in deliveries:
        session.delete(delivery)
    _update_states(session, deliveries)


def send_last(session: Session, destination: Destination, result: int) -> None:
    """So that a result on which the destination always breaks off does not block the others."""
    for delivery in _of(session, destination, [result]):
        delivery.due_at = now()


def postpone(session: Session, destination: Destination, reason: str) -> None:
    """Record that the destination is unavailable. A study hears of each cause once, not of each try."""
    untold = (Delivery.destination == destination.ae_title) & Delivery.state.in_(OPEN)
    untold &= Delivery.reason.is_distinct_from(reason)
    waiting = select(Report.study_id).join(Result).join(Delivery).where(untold)
    # A few at a time and the newest first, since intake waits meanwhile.
    told = set(session.scalars(waiting.order_by(Delivery.id.desc()).limit(BATCH)))
    for study in session.scalars(select(Study).where(Study.id.in_(told))):
        _record(session, "delivery.postponed", study, destination, reason=reason)
        if study.state == State.DELIVERING:
            study.reason = f"waiting for {destination}: {reason}"
    results = select(Result.id).join(Report).where(Report.study_id.in_(told))
    session.execute(update(Delivery).where(untold, Delivery.result_id.in_(results)).values(reason=reason))


def update_state(session: Session, study: Study) -> None:
    newest = study.reports[-1]
    results = select(Result.id).where(Result.report_id == newest.id)
    deliveries = session.scalars(select(Delivery).where(Delivery.result_id.in_(results))).all()
    faults = {
        f"{each.result.kind} for {each.destination}: {each.reason}" for each in deliveries if each.reason
    }
    reason = "; ".join(sorted(faults)) or None
    if any(delivery.state in OPEN for delivery in deliveries):
        study.enter(State.DELIVERING, reason)
        return
    if reason:
        study.enter(State.INCOMPLETE, reason)
    elif newest.is_withdrawal:
        study.enter(State.RETRACTED, newest.retracted)
    elif deliveries:
        study.enter(State.DELIVERED)
    else:
        study.enter(
            State.KEPT,
            "no destination " + ("takes it" if newest.validated else "has opted in to research results"),
        )
    if deliveries and not reason:
        study.delivered_at = now()
    audit.record(session, f"study.{study.state}", study.study_uid, version=newest.version)
    said = study.reason and study.state != State.RETRACTED  # A person's words may name a patient.
    log.info("Study %d is %s%s", study.id, study.state, f": {study.reason}" if said else "")


def _refuse(session: Session, delivery: Delivery, destination: Destination, refusal: Refusal) -> None:
    result = delivery.result
    _record(
        session, "delivery.refused", result.report.study, destination, **_named(result), reason=refusal.reason
    )
    delivery.attempts += 1
    delivery.reason, delivery.due_at = refusal.reason, now() + timedelta(seconds=2 ** (delivery.attempts - 1))
    given_up = refusal.final or delivery.attempts >= MAX_REFUSALS or delivery.state == "refused"
    delivery.state = "refused" if given_up else "pending"


def _of(session: Session, destination: Destination, results: Iterable[int]) -> Sequence[Delivery]:
    """Some may be gone, if their study was dispatched anew meanwhile."""
    owed = (
        select(Delivery)
        .filter_by(destination=destination.ae_title)
        .where(Delivery.result_id.in_(list(results)))
    )
    return session.scalars(owed.order_by(Delivery.id)).all()


def _update_states(session: Session, deliveries: Sequence[Delivery]) -> None:
    for study in dict.fromkeys(delivery.result.report.study for delivery in deliveries):
        if study.state == State.DELIVERING:
            update_state(session, study)


def _named(result: Result) -> dict[str, str]:
    return {"kind": result.kind, "sop_instance_uid": result.sop_instance_uid}


def _record(session: Session, action: str, study: Study, peer: Destination, **detail: object) -> None:
    audit.record(session, action, study.study_uid, "node", destination=str(peer), **detail)
