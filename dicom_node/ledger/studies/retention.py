"""Removes what the PACS has had for long enough, and what a crash left in the spool."""

from datetime import timedelta

from sqlalchemy import delete, select, union
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import findings
from dicom_node.ledger.tables import Heartbeat, Image, Result, Study, now

UNCLAIMED_SECONDS = 3600
BATCH = 20


def purge(ledger: Ledger, spool: Spool, after_days: float) -> None:
    """Reports stay, since a retraction needs them. SEGs and overlays go with the images."""
    due = select(Study).where(Study.delivered_at <= now() - timedelta(days=after_days), ~Study.for_training)
    while True:
        with ledger.write() as session:
            purged = session.scalars(due.limit(BATCH)).all()
            paths = [path for study in purged for path in _forget(session, study)]
            for path in paths:  # So that a crash after the commit leaves no file unaccounted for.
                spool.mark(path)
        for path in paths:
            spool.discard(path)
        if len(purged) < BATCH:
            return


def tidy(ledger: Ledger, spool: Spool, seconds: float = UNCLAIMED_SECONDS) -> None:
    with ledger.write() as session:
        session.execute(delete(Heartbeat).where(Heartbeat.seen_at < now() - timedelta(days=1)))
    if paths := spool.unclaimed(seconds)[:500]:
        images = select(Image.path).where(Image.path.in_(paths), ~Image.purged)
        results = select(Result.path).where(Result.path.in_(paths), ~Result.purged)
        with ledger.read() as session:
            named = set(session.scalars(union(images, results)))
        for path in paths:
            (spool.entered if path in named else spool.discard)(path)


def _forget(session: Session, study: Study) -> list[str]:
    # An image in conflict was never reported on, so it stays.
    images = session.scalars(select(Image).filter_by(study_id=study.id, purged=False, conflict=None)).all()
    results = [result for report in study.reports for result in report.results]
    pictures = [result for result in results if result.kind in ("SEG", "overlay") and not result.purged]
    gone: list[Image | Result] = [*images, *pictures]
    for each in gone:
        each.purged = True
    findings.forget(session, study)
    study.delivered_at = None
    audit.record(session, "study.purged", study.study_uid, images=len(images), results=len(pictures))
    return [each.path for each in gone]
