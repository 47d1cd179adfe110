"""This module queues studies for a candidate bundle. Nothing here reaches a report or the outbox."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session

from dicom_node.ledger.registry import bundles
from dicom_node.ledger.tables import Image, InstalledBundle, Report, ShadowRun, now
from models.findings import NO_MODEL
from models.plugins import PipelineName

LEASE = timedelta(minutes=5)


def follow_report(session: Session, pipeline: PipelineName, study_id: int, reported_by: str) -> None:
    """Queue a study that was just reported for the pipeline's candidate, if it has one."""
    if reported_by != NO_MODEL and (candidate := bundles.in_shadow(session, pipeline)):
        _queue(session, candidate, [study_id], reported_by)


def catch_up(session: Session, candidate: InstalledBundle, limit: int) -> int:
    """Queue the active bundle's latest studies whose images the node still has, and return how many."""
    if not (active := bundles.active(session, candidate.pipeline)):
        return 0
    own_images = Image.study_id == Report.study_id, Image.conflict.is_(None)
    outdated = Image.purged | Image.bundle_checksum.is_distinct_from(active.checksum)
    same_run = ShadowRun.study_id == Report.study_id, ShadowRun.checksum == candidate.checksum
    reported = select(Report.study_id).where(
        Report.bundle_checksum == active.checksum,
        ~exists().where(*own_images, outdated),
        ~exists().where(*same_run, ShadowRun.against == active.checksum, ShadowRun.fault.is_(None)),
    )
    studies = session.scalars(reported.distinct().order_by(Report.study_id.desc()).limit(limit)).all()
    _queue(session, candidate, studies, active.checksum)
    return len(studies)


def due(session: Session, pipeline: PipelineName, limit: int) -> list[tuple[int, datetime]]:
    """List the study and the due time of each shadow run that waits for a worker, oldest first."""
    waiting = (
        select(ShadowRun.study_id, ShadowRun.due_at)
        .join(InstalledBundle)
        .where(InstalledBundle.pipeline == pipeline, InstalledBundle.shadow, ShadowRun.due_at <= now())
    )
    rows = session.execute(waiting.order_by(ShadowRun.due_at).limit(limit))
    return [(study_id, due_at) for study_id, due_at in rows if due_at]


def shorten_impossible_waits(session: Session) -> None:
    """Bring forward each run that is due too late to be right, as after the clock was put back."""
    session.execute(update(ShadowRun).where(ShadowRun.due_at > now() + LEASE).values(due_at=now()))


def _queue(session: Session, candidate: InstalledBundle, studies: Iterable[int], against: str) -> None:
    for study_id in studies:
        session.execute(delete(ShadowRun).filter_by(checksum=candidate.checksum, study_id=study_id))
        session.add(ShadowRun(checksum=candidate.checksum, study_id=study_id, against=against, due_at=now()))
