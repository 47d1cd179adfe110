"""This module holds the table of a study's states, and the one function that moves a study between them."""

import logging
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import DateTime, bindparam, case, delete, insert, select, update
from sqlalchemy.orm import Session

from dicom_node.imaging.identity import Conflict
from dicom_node.ledger import audit, node_status
from dicom_node.ledger.studies import deliveries
from dicom_node.ledger.tables import Hold, Image, Job, State, Study, now
from dicom_node.settings import Settings
from models.plugins import PIPELINES

ANY_STATE = frozenset(State)


@dataclass(frozen=True)
class Rules:
    """These rules hold for every study in one state."""

    entered_from: frozenset[State]
    results_may_leave: bool
    """If they may not, what is still owed is cancelled. Notices of a retraction leave in every state."""
    needs_worker: bool = False
    needs_person: bool = False
    expires: Literal["purge_after_days", "expire_after_days", "at once"] | None = None
    """This setting says when its files are deleted. It is None while the node still has work to do."""
    audited_as: str | None = None

    def days_to_expiry(self, settings: Settings) -> float | None:
        if self.expires is None:
            return None
        return 0 if self.expires == "at once" else getattr(settings, self.expires)


def _from(*states: State) -> frozenset[State]:
    return frozenset(states)


STATES = {
    State.RECEIVING: Rules(ANY_STATE, results_may_leave=True, needs_worker=True),
    State.ANALYSING: Rules(
        _from(State.RECEIVING), results_may_leave=True, needs_worker=True, audited_as="study.closed"
    ),
    State.REPORTED: Rules(
        _from(State.ANALYSING, State.DELIVERING, State.DELIVERED, State.INCOMPLETE, State.KEPT),
        results_may_leave=True,
    ),
    State.DELIVERING: Rules(ANY_STATE, results_may_leave=True),
    State.DELIVERED: Rules(
        _from(State.DELIVERING),
        results_may_leave=True,
        expires="purge_after_days",
        audited_as="study.delivered",
    ),
    State.INCOMPLETE: Rules(
        _from(State.DELIVERING),
        results_may_leave=True,
        needs_person=True,
        expires="expire_after_days",
        audited_as="study.incomplete",
    ),
    State.KEPT: Rules(
        _from(State.DELIVERING), results_may_leave=False, expires="expire_after_days", audited_as="study.kept"
    ),
    State.RETRACTED: Rules(
        _from(State.DELIVERING),
        results_may_leave=False,
        expires="purge_after_days",
        audited_as="study.retracted",
    ),
    State.HELD: Rules(
        ANY_STATE,
        results_may_leave=False,
        needs_person=True,
        expires="expire_after_days",
        audited_as="study.held",
    ),
    State.FAILED: Rules(
        _from(State.RECEIVING, State.ANALYSING),
        results_may_leave=True,
        needs_person=True,
        expires="expire_after_days",
        audited_as="study.failed",
    ),
    State.EXPIRED: Rules(
        _from(State.INCOMPLETE, State.KEPT, State.HELD, State.FAILED),
        results_may_leave=False,
        expires="at once",
        audited_as="study.expired",
    ),
    State.DISCARDED: Rules(
        ANY_STATE, results_may_leave=False, expires="at once", audited_as="study.discarded"
    ),
}
NEED_A_PERSON = {state for state, rules in STATES.items() if rules.needs_person}
IN_PROGRESS = {state for state, rules in STATES.items() if rules.expires is None}
REPORT_IS_COMPLETE = STATES[State.REPORTED].entered_from - {State.ANALYSING}
"""In these states the newest report answers all that has arrived, and has been dispatched."""

HOLDS = {
    Hold.CONFLICT: "its patient was in doubt. Check it in the PACS",
    Hold.RETRACTED: "its results were withdrawn",
    Hold.NEWER_IN_PACS: "the PACS has results that the restored backup lacks. Read them there",
    Hold.CHANGED_IN_PACS: "since the backup, the PACS may have changed it or its results. Check it there",
}

ROUTED_BY_PERSON = "by an administrator"
MERGE_ANNOUNCED = "the hospital has merged its patient, and the PACS has not confirmed the new Patient ID"
CHANGE_ANNOUNCED = "the hospital has changed two of name, birth date and sex, so it may be another patient's"

_SINCE = bindparam("since", type_=DateTime)
_IS_WAITING = Job.lease.is_(None) & (Job.due_at > _SINCE)
_KEEP_JOB = (
    update(Job)
    .where(Job.study_id == bindparam("study"))
    .values(bulk=bindparam("in_bulk"), due_at=case((_IS_WAITING, _SINCE), else_=Job.due_at))
)
_ADD_JOB = insert(Job)

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # A command prints what it has done, and needs no log.


class TransitionError(Exception):
    """The code asked for a transition that the table does not have."""


def enter(
    session: Session,
    study: Study,
    state: State,
    reason: str | None = None,
    actor: str = "node",
    **detail: Any,
) -> None:
    """Move a study to a state, and apply that state's rules. `reason` must not name a patient."""
    rules = STATES[state]
    if study.state not in rules.entered_from:
        raise TransitionError(f"{study.state} -> {state}")
    has_changed = study.state != state
    study.state = state
    study.reason = reason
    study.state_since = node_status.running_seconds(session)
    if has_changed and not rules.needs_worker:
        end_job(session, study)
    if not rules.results_may_leave:
        deliveries.cancel(session, deliveries.of_findings(study))
    if rules.audited_as:
        audited = {"reason": reason} if reason else {}
        audit.record(session, rules.audited_as, study.study_uid, actor, **audited, **detail)
    if rules.expires:
        level = logging.WARNING if rules.needs_person else logging.INFO
        log.log(level, "Study %d is %s%s", study.id, state, f": {reason}" if reason else "")


def reopen(session: Session, study: Study, actor: str = "node") -> bool:
    """Have a study analysed, or hold it if it cannot be, and tell whether it will be."""
    if reason := obstacle(session, study):
        if (study.state, study.reason) != (State.HELD, reason):
            enter(session, study, State.HELD, reason, actor)
        return False
    enter(session, study, State.RECEIVING)
    need_worker(session, study.id, study.route, study.bulk)
    return True


def hold(session: Session, study: Study, why: Hold, actor: str = "node") -> None:
    """Stop a study and its results until a person routes it."""
    study.hold = why
    reopen(session, study, actor)


def obstacle(session: Session, study: Study) -> str | None:
    """Say why a study cannot get a new report, if anything stands in the way."""
    if conflicts := open_conflicts(session, study):
        return ", and ".join(conflict.sentence for conflict in conflicts)
    if study.hold:
        return HOLDS[study.hold]
    if study.announced:
        return MERGE_ANNOUNCED if is_merge_announced(study) else CHANGE_ANNOUNCED
    if study.route not in PIPELINES:
        return study.route_reason
    return missing_images(session, study)


def is_merge_announced(study: Study) -> bool:
    """Tell whether the hospital has announced another Patient ID or issuer for a study."""
    announced = study.announced
    return bool(announced and announced.values.conflict_with(study.identity.values) == Conflict.PATIENT)


def has_ended(study: Study) -> bool:
    """Tell whether only its images or a person can bring a study back, so that other news leaves it alone."""
    return study.purged or study.state in (State.EXPIRED, State.DISCARDED) or study.hold == Hold.RETRACTED


def open_conflicts(session: Session, study: Study) -> list[Conflict]:
    """List the kinds of conflict that no person has settled."""
    kinds = select(Image.conflict).filter_by(study_id=study.id, left_out=False).distinct()
    return sorted(filter(None, session.scalars(kinds)))


def missing_images(session: Session, study: Study) -> str | None:
    """Say why some of the images that a report needs are not in the spool, if any is not."""
    needed = select(Image.purged, Image.damaged).filter_by(study_id=study.id, conflict=None)
    files = session.execute(needed.distinct()).all()
    if any(purged for purged, _ in files):
        return "its earlier images were purged. Send the whole study again"
    if any(damaged for _, damaged in files):
        return "an image in the spool is damaged or missing. Send the study again"
    return None


def keep_files(session: Session, study: Study) -> None:
    """Note that a study has a new file in the spool, from when on its time to expire runs anew."""
    study.purged = False
    study.state_since = node_status.running_seconds(session)


def need_worker(
    session: Session, study_id: int, pipeline: str, bulk: bool, since: datetime | None = None
) -> None:
    """Queue a job. A worker that already holds the study's job looks for new work before it lets go."""
    connection = session.connection()
    since = since or now()
    if not connection.execute(_KEEP_JOB, {"study": study_id, "in_bulk": bulk, "since": since}).rowcount:
        connection.execute(
            _ADD_JOB, {"study_id": study_id, "pipeline": pipeline, "bulk": bulk, "due_at": since}
        )


def end_job(session: Session, study: Study) -> None:
    """Remove a study's job, which also ends a worker's lease."""
    session.execute(delete(Job).where(Job.study_id == study.id))


def set_route(session: Session, study: Study, target: str, reason: str, actor: str = "node") -> None:
    """Give a study a route, and end the job that it had under its former one."""
    study.route = target
    study.route_reason = reason
    end_job(session, study)
    if target in PIPELINES:
        audit.record(session, "study.routed", study.study_uid, actor, pipeline=target, reason=reason)
        log.info("Study %d goes to the %s pipeline (%s)", study.id, target, reason)
