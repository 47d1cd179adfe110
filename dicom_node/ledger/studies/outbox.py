"""This module follows each result to a destination: the last check, the answer, and the commitment."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import bindparam, select, update
from sqlalchemy.orm import Session, joinedload

from dicom_node.ledger.studies import deliveries, dispatch, origins
from dicom_node.ledger.studies.deliveries import OPEN
from dicom_node.ledger.studies.lifecycle import STATES
from dicom_node.ledger.tables import Delivery, Report, Result, State, Study, StudyIdentity, now
from dicom_node.settings.peers import Destination

MAX_REFUSALS = 5
MAX_POSTPONEMENTS = 180
"""The pauses between so many tries add up to about a day."""
LONGEST_PAUSE = timedelta(minutes=10)
COMMITMENT_WAIT = timedelta(seconds=60)
BATCH = 100

_IS_DUE = (
    Delivery.destination == bindparam("destination"),
    Delivery.state == bindparam("state"),
    Delivery.due_at <= bindparam("now"),
    select(Result.id)
    .join(Report)
    .join(Study)
    .where(Result.id == Delivery.result_id, Study.reconciled)
    .exists(),
)
_ANY_DUE = select(Delivery.id).where(*_IS_DUE).limit(1)
_DUE = (
    select(Delivery)
    .where(*_IS_DUE)
    .order_by(Delivery.due_at, Delivery.id)
    .limit(BATCH)
    .options(joinedload(Delivery.result).joinedload(Result.report).joinedload(Report.study))
)
_FINDINGS_MAY_LEAVE = (
    Study.state.in_([state for state, rules in STATES.items() if rules.results_may_leave])
    & Study.hold.is_(None)
    & Report.retraction_id.is_(None)
    & (StudyIdentity.status == "current")
)
_MAY_LEAVE = (
    select(Result.id)
    .join(Report)
    .join(Study)
    .join(StudyIdentity, StudyIdentity.id == Report.identity_id)
    .where(Result.id == Delivery.result_id, Study.reconciled)
    .where(Result.retraction_id.is_not(None) | _FINDINGS_MAY_LEAVE)
    .exists()
)
_RELEASE = (
    update(Delivery)
    .where(
        Delivery.result_id == bindparam("result"),
        Delivery.destination == bindparam("title"),
        Delivery.state == "pending",
        _MAY_LEAVE,
    )
    .values(sent=True)
)


class Refusal(NamedTuple):
    """A refusal is a destination's answer that it has not taken, or does not keep, a result."""

    reason: str
    final: bool = False
    """Trying again cannot help."""
    transient: bool = False
    """The fault is the destination's own, and is likely to pass."""


class StorageWarning(NamedTuple):
    """A storage warning comes with a result that needs no further sending, and is kept in the audit log."""

    reason: str


Answer = Refusal | StorageWarning | None
"""An answer is None if the destination has stored a result, and has nothing to add."""


def any_due(session: Session, destination: Destination) -> bool:
    """Tell whether a result is due to be sent to the destination, or to be committed by it."""
    asked = {"destination": destination.ae_title, "now": now()}
    return any(session.connection().scalar(_ANY_DUE, asked | {"state": state}) for state in OPEN)


def due(
    session: Session, destination: Destination, state: str = "pending", except_studies: Collection[int] = ()
) -> list[Delivery]:
    """List a batch of the destination's deliveries that are due and in this state, oldest first."""
    query = _DUE
    if destination.hl7:
        report = joinedload(Delivery.result).joinedload(Result.report)
        query = query.options(
            report.selectinload(Report.results), report.joinedload(Report.study).selectinload(Study.reports)
        )
    if except_studies:
        excepted = select(Result.id).join(Report).where(Report.study_id.in_(except_studies))
        query = query.where(Delivery.result_id.not_in(excepted))
    return list(session.scalars(query, {"destination": destination.ae_title, "state": state, "now": now()}))


def enclosure(destination: Destination, result: Result) -> Result | None:
    """Return the PDF that goes to an HL7 destination in one message with this SR, if any does."""
    if not destination.hl7 or "PDF" not in destination.results or result.is_notice:
        return None
    return next((each for each in result.report.results if each.kind == "PDF" and not each.is_notice), None)


def pause(postponements: int) -> timedelta:
    """Return the wait after so many passing faults: soon about a tenth of the time that they have lasted."""
    steps = min(postponements, MAX_POSTPONEMENTS)
    return min(timedelta(seconds=min(2 ** (steps - 1), 10 * 1.1**steps)), LONGEST_PAUSE)


def unwanted(
    session: Session, destination: Destination, destinations: Sequence[Destination], result_ids: Sequence[int]
) -> list[int]:
    """List the results that the destination must not get after all, as settings or the study changed."""
    results = session.scalars(select(Result).where(Result.id.in_(result_ids))).all()
    wrong = []
    for study in dict.fromkeys(result.report.study for result in results):
        own = [result for result in results if result.report.study is study]
        is_recipient = destination.ae_title in origins.recipients(session, study, destinations)
        needs_notice = any(result.is_notice for result in own) and _has_withdrawn(session, destination, study)
        for result in own:
            is_meant_for_it = needs_notice if result.is_notice else is_recipient
            if not (is_meant_for_it and dispatch.takes(destination, result)):
                wrong.append(result.id)
    return wrong


def release(session: Session, destination: Destination, result_id: int) -> bool:
    """Tell whether a result may leave now, by its study's state and its patient.

    One that may is noted as sent, and one that may not is cancelled.
    """
    if session.connection().execute(_RELEASE, {"result": result_id, "title": destination.ae_title}).rowcount:
        return True
    drop(session, destination, [result_id])
    return False


def note_not_taken(session: Session, destination: Destination, result_id: int) -> None:
    """Undo `release` for a result that the destination has turned down, and never had before."""
    for delivery in _of(session, destination, [result_id]):
        delivery.sent = False
        if delivery.state == "cancelled":
            session.delete(delivery)


def settle(session: Session, destination: Destination, answers: Mapping[int, Answer]) -> None:
    """Record the destination's answers to results that were sent, by their IDs."""
    answered = _of(session, destination, answers)
    for delivery in answered:
        answer = answers[delivery.result_id]
        if isinstance(answer, Refusal):
            _refuse(session, delivery, destination, answer)
            continue
        result = delivery.result
        # A PACS does not keep a rejection note, nor what that rejects.
        if not destination.commitment or result.kind == "rejection":
            delivery.state = "delivered"
        elif delivery.state == "pending":
            delivery.state = "stored"
        delivery.confirmed = True
        delivery.postponements = 0
        delivery.reason = None
        warning = {"warning": answer.reason} if answer else {}
        _record(session, "delivery.stored", delivery, destination, sha256=result.sha256, **warning)
    _update_states(session, answered)


def await_commitment(session: Session, destination: Destination, results: Iterable[int]) -> list[Result]:
    """Return the results for which to request storage commitment. One asked about too often is given up."""
    stored = [each for each in _of(session, destination, results) if each.state == "stored"]
    for delivery in stored:
        if delivery.attempts >= MAX_REFUSALS:
            reason = delivery.reason or "it did not confirm that it keeps the result"
            _refuse(session, delivery, destination, Refusal(reason))
        else:
            delivery.due_at = now() + COMMITMENT_WAIT * 2**delivery.attempts
            delivery.attempts += 1
            delivery.reason = None
    _update_states(session, stored)
    return [delivery.result for delivery in stored if delivery.state == "stored"]


def note_refused_request(
    session: Session, destination: Destination, results: Iterable[int], reason: str
) -> None:
    """Record why a destination has turned down a request for commitment, which is repeated when due."""
    stored = [each for each in _of(session, destination, results) if each.state == "stored"]
    for delivery in stored:
        delivery.reason = reason
        _record(session, "delivery.refused", delivery, destination, reason=reason)
    _update_states(session, stored)


def commit(session: Session, destination: Destination, answers: Mapping[str, Refusal | None]) -> None:
    """Record a storage commitment report, by SOP Instance UID. What is not kept is sent again.

    A report also counts once the node has given up waiting for it.
    """
    results = session.scalars(select(Result.id).where(Result.sop_instance_uid.in_(answers)))
    awaited = [
        each
        for each in _of(session, destination, results)
        if each.state == "stored" or (each.state == "refused" and each.sent)
    ]
    for delivery in awaited:
        refusal = answers[delivery.result.sop_instance_uid]
        delivery.confirmed = refusal is None
        if refusal:
            delivery.reason = refusal.reason
            _refuse(session, delivery, destination, refusal)
        else:
            delivery.state = "delivered"
            delivery.reason = None
            _record(session, "delivery.committed", delivery, destination)
    _update_states(session, awaited)


def drop(session: Session, destination: Destination, results: Iterable[int]) -> None:
    """Cancel deliveries that must not be made."""
    dropped = _of(session, destination, results)
    studies = dict.fromkeys(delivery.result.report.study for delivery in dropped)
    deliveries.cancel(session, Delivery.id.in_([delivery.id for delivery in dropped]))
    for study in studies:
        dispatch.update_state(session, study)


def send_last(session: Session, destination: Destination, result: int) -> None:
    """Move a result to the end of the queue, so that one on which a PACS breaks off blocks no other."""
    for delivery in _of(session, destination, [result]):
        delivery.due_at = now()


def note_no_answer(session: Session, destination: Destination, result: int, reason: str) -> None:
    """Put off a result on which the destination stalled or broke off. It is never given up for that."""
    unanswered = [each for each in _of(session, destination, [result]) if each.state == "pending"]
    for delivery in unanswered:
        if delivery.reason != reason:
            _record(session, "delivery.postponed", delivery, destination, reason=reason)
        _put_off(delivery, reason)
    _update_states(session, unanswered)


def postpone(session: Session, destination: Destination, reason: str) -> None:
    """Record that the destination is unavailable: for each study once for each cause, not for each try."""
    unrecorded = (Delivery.destination == destination.ae_title) & Delivery.state.in_(OPEN)
    unrecorded &= Delivery.reason.is_distinct_from(reason)
    waiting = select(Report.study_id).join(Result).join(Delivery).where(unrecorded)
    # Only a batch is recorded, the newest first, since intake waits meanwhile.
    study_ids = set(session.scalars(waiting.order_by(Delivery.id.desc()).limit(BATCH)))
    for study in session.scalars(select(Study).where(Study.id.in_(study_ids))):
        dispatch.record(session, "delivery.postponed", study, destination, reason=reason)
        if study.state == State.DELIVERING and study.reconciled:
            study.reason = f"waiting for {destination}: {reason}"
    results = select(Result.id).join(Report).where(Report.study_id.in_(study_ids))
    session.execute(update(Delivery).where(unrecorded, Delivery.result_id.in_(results)).values(reason=reason))


def shorten_impossible_waits(session: Session, destination: Destination) -> None:
    """Bring forward each delivery that is due too late to be right, as after the clock was put back."""
    longest = {"pending": timedelta(seconds=2**MAX_REFUSALS), "stored": COMMITMENT_WAIT * 2**MAX_REFUSALS}
    for state, wait in longest.items():
        distant = update(Delivery).filter_by(destination=destination.ae_title, state=state)
        is_not_put_off = (Delivery.postponements == 0) | (Delivery.due_at > now() + LONGEST_PAUSE)
        session.execute(distant.where(Delivery.due_at > now() + wait, is_not_put_off).values(due_at=now()))


def _has_withdrawn(session: Session, destination: Destination, study: Study) -> bool:
    """Tell whether the destination may have a result of the study that has been withdrawn."""
    withdrawn = deliveries.of_study(study, Result.retraction_id.is_(None), Report.retraction_id.is_not(None))
    return deliveries.any_exists(
        session, withdrawn, Delivery.destination == destination.ae_title, Delivery.sent.is_(True)
    )


def _refuse(session: Session, delivery: Delivery, destination: Destination, refusal: Refusal) -> None:
    """Record a refusal, and either schedule the next attempt or give the delivery up."""
    if not (refusal.transient and refusal.reason == delivery.reason):
        _record(session, "delivery.refused", delivery, destination, reason=refusal.reason)
    if delivery.state not in OPEN:  # It was cancelled while on its way, or was given up before.
        return
    if refusal.transient:
        _put_off(delivery, refusal.reason)
        delivery.state = "refused" if delivery.postponements >= MAX_POSTPONEMENTS else "pending"
        return
    delivery.attempts += 1
    delivery.reason = refusal.reason
    delivery.due_at = now() + timedelta(seconds=2 ** (delivery.attempts - 1))
    delivery.state = "refused" if refusal.final or delivery.attempts >= MAX_REFUSALS else "pending"


def _put_off(delivery: Delivery, reason: str) -> None:
    delivery.postponements += 1
    delivery.reason = reason
    delivery.due_at = now() + pause(delivery.postponements)


def _of(session: Session, destination: Destination, results: Iterable[int]) -> Sequence[Delivery]:
    """Return the deliveries of some results. Any may be gone, if its study changed meanwhile."""
    return deliveries.listed(
        session, Delivery.destination == destination.ae_title, Delivery.result_id.in_(list(results))
    )


def _update_states(session: Session, changed: Sequence[Delivery]) -> None:
    for study in dict.fromkeys(delivery.result.report.study for delivery in changed):
        dispatch.update_state(session, study)


def _record(
    session: Session, action: str, delivery: Delivery, destination: Destination, **detail: object
) -> None:
    result = delivery.result
    named = {"kind": result.kind, "sop_instance_uid": result.sop_instance_uid}
    dispatch.record(session, action, result.report.study, destination, **named, **detail)
