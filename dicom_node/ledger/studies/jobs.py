"""Leases studies to workers. Whatever a worker writes is checked against its lease first."""

import logging
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import bindparam, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import Job, State, Study, now

LEASE = timedelta(seconds=10)
MAX_ATTEMPTS = 5

_DUE = (
    select(Job.study_id, Job.due_at)
    .where(Job.pipeline == bindparam("pipeline"), Job.due_at <= bindparam("now"))
    .order_by(Job.bulk, Job.due_at)
    .limit(bindparam("limit"))
)

log = logging.getLogger(__name__)


class LeaseLostError(Exception):
    """Another worker has the study now, or it was held or routed anew."""


@dataclass(frozen=True)
class Lease:
    ledger: Ledger
    study_id: int
    token: str

    @contextmanager
    def write(self) -> Iterator[tuple[Session, Job, Study]]:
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
                with suppress(LeaseLostError, DBAPIError), self.write():
                    pass

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def fail(self, reason: str) -> None:
        with self.write() as (session, job, study):
            job.lease, job.due_at = None, now() + timedelta(seconds=2 ** (job.attempts - 1))
            study.reason = reason
            audit.record(session, "analysis.failed", study.study_uid, attempt=job.attempts, reason=reason)


def due(session: Session, pipeline: str, limit: int) -> list[tuple[int, datetime]]:
    """Live studies first, then those that have waited longest."""
    waiting = session.execute(_DUE, {"pipeline": pipeline, "now": now(), "limit": limit})
    return [(study_id, due_at) for study_id, due_at in waiting]


def live_work_waits(session: Session, pipeline: str) -> bool:
    return any(not session.get_one(Job, study_id).bulk for study_id, _ in due(session, pipeline, limit=1))


def put_back(job: Job, until: datetime | None = None) -> None:
    """Let go of a study before it is done, as no fault of the study."""
    job.lease, job.due_at, job.attempts = None, until or now() - LEASE, 0


def end_leases(session: Session) -> None:
    """Where the only worker is known to have died, its studies need not wait."""
    session.execute(update(Job).where(Job.lease.is_not(None)).values(due_at=now() - LEASE))


def claim(ledger: Ledger, pipeline: str) -> Lease | None:
    """Lease the next study. Attempts count here, as a killed worker reports nothing."""
    with ledger.write() as session:
        while waiting := due(session, pipeline, limit=1):
            job, study = session.get_one(Job, waiting[0][0]), session.get_one(Study, waiting[0][0])
            if job.lease:
                study.reason = "the worker stopped"
                audit.record(
                    session, "analysis.failed", study.study_uid, attempt=job.attempts, reason=study.reason
                )
            if job.attempts < MAX_ATTEMPTS:
                job.lease, job.due_at, job.attempts = uuid.uuid4().hex, now() + LEASE, job.attempts + 1
                return Lease(ledger, study.id, job.lease)
            study.enter(State.FAILED, f"{MAX_ATTEMPTS} attempts failed, the last because {study.reason}")
            session.delete(job)
            audit.record(session, "study.failed", study.study_uid, reason=study.reason)
            log.error("Study %d is set aside: %s. Release it with `scopenode retry`.", study.id, study.reason)
    return None
