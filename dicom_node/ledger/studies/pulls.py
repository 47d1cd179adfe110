"""This module tells intake which studies are being pulled for training, so their results are not sent."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from dicom_node.ledger import node_status
from dicom_node.ledger.studies import lifecycle, origins
from dicom_node.ledger.tables import AuditEvent, State, Study, TrainingPull, now


def begin(session: Session, study_uid: str, origin: str, for_training: bool) -> bool:
    """Note what a study is about to be pulled for, and tell whether an earlier pull has brought all of it."""
    session.execute(delete(TrainingPull).filter_by(study_uid=study_uid))
    if for_training:
        session.add(TrainingPull(study_uid=study_uid, started=node_status.running_seconds(session)))
    study = session.scalar(select(Study).filter_by(study_uid=study_uid))
    steps = select(AuditEvent.action).filter_by(study_uid=study_uid).order_by(AuditEvent.id.desc())
    last_step = session.scalar(steps.where(AuditEvent.action.in_(["study.pulled", "study.erased"])))
    if not study or study.hold or last_step != "study.pulled" or lifecycle.missing_images(session, study):
        return False
    # One that came only for training comes again, now to ask for its results.
    return for_training or origin in origins.of_study(session, study)


def finish(session: Session, study_uid: str, for_training: bool) -> Study | None:
    """Return the study that was pulled. It is whole, so it need not wait for more images."""
    if for_training:
        session.execute(delete(TrainingPull).filter_by(study_uid=study_uid))
    study = session.scalar(select(Study).filter_by(study_uid=study_uid))
    if study and study.bulk and study.state == State.RECEIVING:
        study.closes_at = now()
    return study
