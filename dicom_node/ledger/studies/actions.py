"""This module does what a person asks of a study, from the command line or the console.

Each action returns a sentence for that person.
"""

from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.imaging.identity import Conflict
from dicom_node.ledger import audit
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import deliveries, identity, lifecycle, reconciliation, retention
from dicom_node.ledger.studies.refusals import RefusedActionError
from dicom_node.ledger.tables import Delivery, Hold, Image, Report, State, Study, now

Keep = Literal["first", "corrected"]
"""This choice says which images count where they contradict each other."""


def route(session: Session, study: Study, pipeline: str, actor: str, keep: Keep | None = None) -> str:
    """Release a held or retracted study to a pipeline."""
    if study.state != State.HELD and study.hold != Hold.RETRACTED:
        raise UserError(f"Study {study.id} is {study.state}. Only a held or retracted study can be routed.")
    if reconciliation.may_be_outdated(session, study):
        raise UserError(
            f"Study {study.id} may have been corrected in the PACS since the backup. "
            "Send it again or pull it, and then route it; or discard it, if its results there stand."
        )
    conflicts = lifecycle.open_conflicts(session, study)
    if keep == "corrected" and study.announced and not conflicts:
        if not lifecycle.is_merge_announced(study):
            identity.check_retracted(study)
        identity.adopt_announced(session, study, actor)
    elif keep == "corrected":
        identity.adopt_last(session, study, actor)
    elif study.announced and not keep:
        raise RefusedActionError(
            f"The hospital has changed the patient of study {study.id}. Check which one the PACS has for it.",
            "If it has the patient as before, add --without-conflicts; if the changed one, --corrected.",
        )
    elif conflicts == [Conflict.MOVED] and not keep:
        raise RefusedActionError(
            f"In study {study.id}, {Conflict.MOVED.sentence}. Check it in the PACS. If they are not this "
            "patient's, retract its results. To report on the images that are left, keep the first ones.",
            "For that, add --without-conflicts.",
        )
    elif conflicts and not keep:
        raise RefusedActionError(
            f"In study {study.id}, {conflicts[0].sentence}. Check it in the PACS, and say which images "
            "are right.",
            "If what arrived first is right, add --without-conflicts; if what came last, --corrected.",
        )
    else:
        identity.leave_conflicts_out(session, study)
    identity.drop_announced(study)
    study.hold = None
    lifecycle.set_route(session, study, pipeline, lifecycle.ROUTED_BY_PERSON, actor)
    _analyse_again(session, study, actor)
    return f"Study {study.id} goes to the {pipeline} pipeline."


def retry(session: Session, study: Study, actor: str) -> str:
    """Analyse a study again if that can be done, and in any case send what is still undelivered."""
    if study.state in (State.INCOMPLETE, State.KEPT) and lifecycle.obstacle(session, study):
        lifecycle.enter(session, study, State.REPORTED)
    else:
        _analyse_again(session, study, actor)
    audit.record(session, "study.retried", study.study_uid, actor)
    return f"Study {study.id} will be tried again."


def resend(session: Session, study: Study, actor: str) -> str:
    """Send the newest report again, also where it has arrived. Its UIDs stay the same."""
    report = study.current_report
    if not report or study.state not in lifecycle.REPORT_IS_COMPLETE:
        raise UserError(f"Study {study.id} is {study.state}, and has no current report to send.")
    if any(result.purged for result in report.results if not result.is_notice):
        raise UserError(f"The results of study {study.id} were purged, so they cannot be sent again.")
    current = deliveries.of_findings(study) & deliveries.of_study(study, Report.id == report.id)
    deliveries.start_again(session, current, Delivery.state != "cancelled")
    audit.record(session, "study.resent", study.study_uid, actor)
    lifecycle.enter(session, study, State.REPORTED)
    return f"The report of study {study.id} will be sent again."


def discard(session: Session, study: Study, spool: Spool, actor: str) -> str:
    """Stop all work on a study, and delete its files. What a destination has of it stays there."""
    if study.state == State.DISCARDED:
        return f"Study {study.id} was discarded already."
    study.for_training = False
    lifecycle.enter(session, study, State.DISCARDED, actor=actor)
    retention.delete_files(session, spool, study, actor)
    return f"Study {study.id} is discarded."


def _analyse_again(session: Session, study: Study, actor: str) -> None:
    for image in session.scalars(select(Image).filter_by(study_id=study.id, conflict=None)):
        if image.purged:
            raise UserError(f"The images of study {study.id} were purged. Send the study again, or pull it.")
        image.damaged = False  # The worker looks again: the file may have been put back.
        if image.attempts:
            image.attempts = 0
            image.bundle_checksum = None
    if reason := lifecycle.obstacle(session, study):
        raise RefusedActionError(
            f"Study {study.id} is {study.state}: {reason}. Route it to release it.", "Run `scopenode route`."
        )
    if study.state != State.RECEIVING:
        study.closes_at = min(study.closes_at, now())
    lifecycle.reopen(session, study, actor)
