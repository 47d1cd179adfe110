"""This module closes a study once no image has come for a while."""

from datetime import datetime, timedelta

from sqlalchemy import DateTime, bindparam, func, select
from sqlalchemy.orm import Session

from dicom_node.ledger.studies import lifecycle
from dicom_node.ledger.tables import Report, State, Study, now

LONGEST_WAIT_SECONDS = 15 * 60
BATCH = 100

UNRETRACTED_REPORTS = (
    select(func.count()).where(Report.study_id == Study.id, Report.retraction_id.is_(None)).scalar_subquery()
)
_QUIET = (
    select(Study)
    .where(Study.state == State.RECEIVING, Study.closes_at <= bindparam("now", type_=DateTime))
    .limit(BATCH)
)


def closing_time(quiet_period: float, reports: int) -> datetime:
    """Return when a study closes if no more comes. The wait doubles with each report that it already has."""
    seconds = min(quiet_period * 2 ** min(reports, 32), max(quiet_period, LONGEST_WAIT_SECONDS))
    return now() + timedelta(seconds=seconds)


def restart(study: Study, quiet_period: float) -> None:
    """Start the study's quiet period again from now."""
    study.closes_at = closing_time(quiet_period, sum(not report.retraction_id for report in study.reports))


def quiet_studies(session: Session) -> list[Study]:
    """List open studies whose quiet period has passed."""
    return list(session.scalars(_QUIET, {"now": now()}))


def close(session: Session, study: Study, quiet_period: float = 0) -> None:
    """Queue a study as of its last image, and so ahead of those that came during its quiet period."""
    lifecycle.enter(session, study, State.ANALYSING)
    last_image = study.closes_at - timedelta(seconds=quiet_period)
    lifecycle.need_worker(session, study.id, study.route, study.bulk, last_image)


def shorten_impossible_waits(session: Session, quiet_period: float) -> None:
    """Bring forward each closing time that is too far away to be right, as after the clock was put back."""
    distant = select(Study, UNRETRACTED_REPORTS).where(
        Study.state == State.RECEIVING, Study.closes_at > closing_time(quiet_period, 0)
    )
    for study, reports in session.execute(distant).all():
        study.closes_at = min(study.closes_at, closing_time(quiet_period, reports))
