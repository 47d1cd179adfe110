"""Moves studies between states, up to the point where a worker takes over."""

import logging
from datetime import datetime, timedelta

from sqlalchemy import DateTime, bindparam, case, delete, insert, select, update
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.tables import Image, Job, State, Study, now
from models.card import PIPELINES

SETTLED = (State.DELIVERED, State.RETRACTED)
"""The node owes nothing more for such a study."""

_NOW = bindparam("now", type_=DateTime)
_QUIET = select(Study).where(Study.state == State.RECEIVING, Study.closes_at <= _NOW).limit(100)
_SINCE = bindparam("since", type_=DateTime)
_RESTING = Job.lease.is_(None) & (Job.due_at > _SINCE)
_KEEP_JOB = (
    update(Job)
    .where(Job.study_id == bindparam("study"))
    .values(bulk=bindparam("in_bulk"), due_at=case((_RESTING, _SINCE), else_=Job.due_at))
)
_ADD_JOB = insert(Job)

log = logging.getLogger(__name__)


def set_route(session: Session, study: Study, verdict: str, reason: str, actor: str = "node") -> None:
    study.route, study.route_reason = verdict, reason
    session.execute(delete(Job).where(Job.study_id == study.id))  # Also ends a worker's lease.
    if verdict in PIPELINES:
        audit.record(session, "study.routed", study.study_uid, actor, pipeline=verdict, reason=reason)
        log.info("Study %d goes to the %s pipeline (%s)", study.id, verdict, reason)
    else:
        hold(session, study, reason, actor)


def hold(session: Session, study: Study, reason: str, actor: str = "node") -> None:
    study.enter(State.HELD, reason)
    audit.record(session, "study.held", study.study_uid, actor, reason=reason)
    log.warning("Study %d is held: %s. Release it with `scopenode route`.", study.id, reason)


def reopen(session: Session, study: Study) -> bool:
    """Returns whether it could be: a new report needs a pipeline, and every image."""
    if study.state != State.RECEIVING and (study.route not in PIPELINES or is_purged(session, study)):
        return False
    study.enter(State.RECEIVING)
    need_worker(session, study.id, study.route, study.bulk)
    return True


def is_purged(session: Session, study: Study) -> bool:
    missing = select(Image.id).filter_by(study_id=study.id, purged=True, conflict=None)
    return session.scalar(missing.limit(1)) is not None


def close(session: Session, study: Study, quiet_period: float = 0) -> None:
    """It queues as of its last image, and so ahead of the studies that came during its quiet period."""
    study.enter(State.ANALYSING)
    audit.record(session, "study.closed", study.study_uid)
    need_worker(session, study.id, study.route, study.bulk, study.closes_at - timedelta(seconds=quiet_period))


def quiet(session: Session) -> list[Study]:
    """Open studies whose quiet period has passed."""
    return list(session.scalars(_QUIET, {"now": now()}))


def need_worker(
    session: Session, study_id: int, pipeline: str, bulk: bool, since: datetime | None = None
) -> None:
    """A worker that holds the study's job looks for new work before it lets go."""
    connection, since = session.connection(), since or now()
    if not connection.execute(_KEEP_JOB, {"study": study_id, "in_bulk": bulk, "since": since}).rowcount:
        connection.execute(
            _ADD_JOB, {"study_id": study_id, "pipeline": pipeline, "bulk": bulk, "due_at": since}
        )
