"""This module leases studies to workers. Whatever a worker writes is checked against its lease first."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import bindparam, select, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import lifecycle
from dicom_node.ledger.tables import Job, State, Study, now

LEASE = timedelta(seconds=10)
MAX_ATTEMPTS = 5
OUTAGE_PAUSE = timedelta(seconds=2)
LONGEST_PAUSE = timedelta(seconds=2**MAX_ATTEMPTS)

_DUE = (
    select(Job.study_id, Job.due_at)
    .where(Job.pipeline == bindparam("pipeline"), Job.due_at <= bindparam("now"))
    .order_by(Job.bulk, Job.due_at)
    .limit(bindparam("limit"))
)


class LeaseLostError(Exception):
    """Another worker has the study now, or it was held or routed anew."""


@dataclass(frozen=True)
class Lease:
    """A lease gives one worker a study for a time."""

    ledger: Ledger
    study_id: int
    token: str

    @contextmanager
    def write(self) -> Iterator[tuple[Session, Job, Study]]:
        """Open a writing transaction and renew the lease, or raise an error if the lease is lost."""
        with self.ledger.write() as session:
            job = session.get(Job, self.study_id)
            if job is None or job.lease != self.token:
                raise LeaseLostError
            job.due_at = now() + LEASE
            yield session, job, session.get_one(Study, self.study_id)

    @contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Renew the lease from a thread, so that it can be short and a dead worker is soon replaced."""
        done = threading.Event()

        def renew() -> None:
            while not done.wait(LEASE.total_seconds() / 5):
                with suppress(LeaseLostError, SQLAlchemyError), self.write():
                    pass

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def fail(self, reason: str) -> None:
        """Give the study up for now. After too many failures in a row, its state becomes failed."""
        with self.write() as (session, job, study):
            job.lease = None
            job.due_at = now() + timedelta(seconds=2 ** (job.attempts - 1))
            _record_failure(session, job, study, reason)

    def postpone(self, reason: str) -> bool:
        """Wait out a failure that is not the study's, and tell whether the reason is a new one."""
        with self.write() as (session, job, study):
            put_back(job, until=now() + OUTAGE_PAUSE)
            if is_new := study.reason != reason:
                study.reason = reason
                audit.record(session, "analysis.postponed", study.study_uid, reason=reason)
        return is_new


def due(session: Session, pipeline: str, limit: int) -> list[tuple[int, datetime]]:
    """List the studies that wait for a worker: live ones first, then those that have waited longest."""
    waiting = session.execute(_DUE, {"pipeline": pipeline, "now": now(), "limit": limit})
    return [(study_id, due_at) for study_id, due_at in waiting]


def next_due(session: Session, pipeline: str) -> Job | None:
    waiting = due(session, pipeline, limit=1)
    return session.get(Job, waiting[0][0]) if waiting else None


def live_work_waits(session: Session, pipeline: str) -> bool:
    job = next_due(session, pipeline)
    return job is not None and not job.bulk


def is_retry(job: Job) -> bool:
    """Tell whether a job that is due has failed before, or was left by a worker that stopped."""
    return job.has_failed or job.lease is not None


def put_back(job: Job, until: datetime | None = None) -> None:
    """Give up the lease of an unfinished job, without counting that as a failure."""
    job.lease = None
    job.due_at = until or now() - LEASE
    job.attempts = 0


def end_leases(session: Session) -> None:
    """Free the studies of the only worker there is, once it is known to have died."""
    session.execute(update(Job).where(Job.lease.is_not(None)).values(due_at=now() - LEASE))


def shorten_impossible_waits(session: Session) -> None:
    """Bring forward each job that is due too late to be right, as after the clock was put back."""
    still_open = select(Study.id).where(Study.id == Job.study_id, Study.closes_at >= Job.due_at).exists()
    distant = Job.due_at > now() + LONGEST_PAUSE
    session.execute(update(Job).where(distant, ~still_open).values(due_at=now() + LEASE))


def claim(ledger: Ledger, pipeline: str, may_retry: bool = True) -> Lease | None:
    """Lease the next study that is due, if there is one and the caller may take it.

    Attempts are counted here, since a worker that is killed reports nothing.
    """
    with ledger.write() as session:
        while (job := next_due(session, pipeline)) and (may_retry or not is_retry(job)):
            study = session.get_one(Study, job.study_id)
            if job.lease:
                _record_failure(session, job, study, "the worker stopped")
            if job.attempts < MAX_ATTEMPTS:
                job.lease = uuid.uuid4().hex
                job.due_at = now() + LEASE
                job.attempts += 1
                return Lease(ledger, study.id, job.lease)
            reason = (
                f"{MAX_ATTEMPTS} attempts failed, the last because {study.reason or 'the worker stopped'}"
            )
            lifecycle.enter(session, study, State.FAILED, reason)
    return None


def _record_failure(session: Session, job: Job, study: Study, reason: str) -> None:
    job.has_failed = True
    study.reason = reason
    audit.record(session, "analysis.failed", study.study_uid, attempt=job.attempts, reason=reason)
