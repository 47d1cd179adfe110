"""Moves studies between states, up to the point where a worker takes over."""

import logging

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.tables import Job, State, Study, now
from models.card import PIPELINES

log = logging.getLogger(__name__)


def set_route(session: Session, study: Study, verdict: str, reason: str, actor: str = "node") -> None:
    study.route, study.route_reason = verdict, reason
    session.execute(delete(Job).where(Job.study_id == study.id))  # Also ends a worker's lease.
    if verdict in PIPELINES:
        audit.record(session, "study.routed", study.study_uid, actor, pipeline=verdict, reason=reason)
        log.info("Study %d goes to the %s pipeline (%s)", study.id, verdict, reason)
    else:
        study.enter(State.HELD, reason)
        audit.record(session, "study.held", study.study_uid, actor, reason=reason)
        log.warning("Study %d is held: %s. Release it with `scopenode route`.", study.id, reason)


def reopen(session: Session, study: Study) -> None:
    study.enter(State.RECEIVING)
    _need_worker(session, study)


def close(session: Session, study: Study) -> None:
    study.enter(State.ANALYSING)
    audit.record(session, "study.closed", study.study_uid)
    _need_worker(session, study)


def quiet(session: Session) -> list[Study]:
    """Open studies whose quiet period has passed."""
    due = select(Study).where(Study.state == State.RECEIVING, Study.closes_at <= now())
    return list(session.scalars(due.limit(100)))


def _need_worker(session: Session, study: Study) -> None:
    # A worker that holds the job looks for new work before it lets go.
    if session.get(Job, study.id) is None:
        session.add(Job(study_id=study.id, pipeline=study.route))
