"""This module deletes the files of studies whose time has run out, and those that a crash left behind."""

import time
from datetime import timedelta

from sqlalchemy import Select, delete, select, union
from sqlalchemy.orm import Session

from dicom_node.ledger import audit, node_status
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import deliveries, findings, lifecycle, orders
from dicom_node.ledger.studies.lifecycle import STATES
from dicom_node.ledger.tables import (
    Delivery,
    Heartbeat,
    Image,
    Report,
    Result,
    State,
    Study,
    TrainingPull,
    now,
)
from dicom_node.periodic import report_progress
from dicom_node.settings import Settings

DAY_SECONDS = 86_400
ABANDONED_SECONDS = 600
"""A marked file is abandoned after this time, which is twice as long as a sender may stay silent."""
BATCH = 20
MAX_ORPHANS_AT_ONCE = 500


def purge(ledger: Ledger, spool: Spool, settings: Settings) -> None:
    """Delete the files of each study that has been in its state for as long as that allows."""
    spool.check_available()
    for state, rules in STATES.items():
        days = rules.days_to_expiry(settings)
        while days is not None:
            with ledger.read() as session:
                if not session.scalar(_overdue(session, state, days).limit(1)):
                    break
            with ledger.write() as session:
                for study in session.scalars(_overdue(session, state, days).limit(BATCH)).all():
                    _expire(session, spool, study)
            report_progress()


def expire_orders(ledger: Ledger, settings: Settings) -> None:
    """Forget old orders. They last a day at least, since their images come after them."""
    with ledger.write() as session:
        orders.expire(session, max(settings.expire_after_days, 1) * DAY_SECONDS)


def days_left(session: Session, settings: Settings, study: Study) -> float | None:
    """Return the days until a study's files are deleted, or None if no such day is in sight."""
    days = STATES[study.state].days_to_expiry(settings)
    if days is None or study.purged or study.for_training:
        return None
    return max(days - (node_status.running_seconds(session) - study.state_since) / DAY_SECONDS, 0)


def delete_files(session: Session, spool: Spool, study: Study, actor: str = "node") -> None:
    """Delete a study's images and results, but for notices of a retraction that are still on their way."""
    images = session.scalars(select(Image).filter_by(study_id=study.id, purged=False)).all()
    results = [result for report in study.reports for result in report.results if not result.purged]
    open_notices = deliveries.listed(session, deliveries.of_notices(study), deliveries.IS_OPEN)
    underway = {each.result for each in open_notices}
    gone: list[Image | Result] = [*images, *(result for result in results if result not in underway)]
    for each in gone:
        each.purged = True
        spool.discard_on_commit(session, each.path)
    deliveries.cancel(session, deliveries.of_notices(study), ~deliveries.IS_OPEN)
    findings.forget(session, study)
    study.purged = not underway
    audit.record(
        session, "study.purged", study.study_uid, actor, images=len(images), results=len(gone) - len(images)
    )


class OrphanCleaner:
    """This task removes marked files that the ledger does not name, and that nobody still writes.

    It also removes heartbeats and training pulls that are more than a day old.
    """

    def __init__(self, ledger: Ledger, spool: Spool, min_age: float = ABANDONED_SECONDS) -> None:
        self.ledger = ledger
        self.spool = spool
        self.min_age = min_age
        self.first_seen: dict[tuple[str, int], float] = {}
        """The key is a path and a size. The files' own times would make a jump of the clock look like age."""

    def __call__(self) -> None:
        self.spool.check_available()
        moment = time.monotonic()
        self.first_seen = {file: self.first_seen.get(file, moment) for file in self.spool.marked().items()}
        paths = [path for (path, _), since in self.first_seen.items() if moment - since >= self.min_age]
        paths = paths[:MAX_ORPHANS_AT_ONCE]
        with self.ledger.write() as session:
            session.execute(delete(Heartbeat).where(Heartbeat.seen_at < now() - timedelta(days=1)))
            long_ago = node_status.running_seconds(session) - DAY_SECONDS
            session.execute(delete(TrainingPull).where(TrainingPull.started < long_ago))
            named = named_among(session, paths)
            for path in paths:
                if path in named:
                    self.spool.unmark(path)
                else:
                    self.spool.discard(path)


def named_among(session: Session, paths: list[str]) -> set[str]:
    """Return those of the paths that the ledger needs."""
    images = select(Image.path).where(Image.path.in_(paths), ~Image.purged)
    results = select(Result.path).where(Result.path.in_(paths), ~Result.purged)
    return set(session.scalars(union(images, results))) if paths else set()


def _overdue(session: Session, state: State, days: float) -> Select[Study]:
    """Select the studies whose time in a state has run out.

    A study is spared while a destination has yet to hear of a retraction.
    """
    since = node_status.running_seconds(session) - days * DAY_SECONDS
    notices = select(Delivery.id).join(Result).join(Report)
    underway = notices.where(
        Report.study_id == Study.id, Result.retraction_id.is_not(None), deliveries.IS_OPEN
    )
    candidates = select(Study).filter_by(state=state, purged=False, for_training=False)
    return candidates.where(Study.state_since <= since, ~underway.exists())


def _expire(session: Session, spool: Spool, study: Study) -> None:
    if study.state in STATES[State.EXPIRED].entered_from:
        lifecycle.enter(session, study, State.EXPIRED, f"it was {study.state}: {study.reason}")
    delete_files(session, spool, study)
