"""What a person can do to a study, from the command line or the console."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger import audit
from dicom_node.ledger.studies import lifecycle
from dicom_node.ledger.tables import Delivery, Image, State, Study


def route(session: Session, study: Study, pipeline: str, actor: str, without_conflicts: bool = False) -> None:
    if study.state not in (State.HELD, State.RETRACTED):
        raise UserError(f"Study {study.id} is {study.state}. Only a held or retracted study can be routed.")
    conflicts = session.scalars(select(Image.conflict).where(Image.study_id == study.id)).all()
    if all(conflicts):
        raise UserError(f"Every image of study {study.id} is in conflict. Send it again with new UIDs.")
    if any(conflicts) and not without_conflicts:
        raise UserError(
            f"In study {study.id}, {next(filter(None, conflicts))}. Check it in the PACS. "
            "If what arrived first is right, add --without-conflicts; if what came last, --corrected."
        )
    _need_images(session, study)
    lifecycle.set_route(session, study, pipeline, "by an administrator", actor)
    lifecycle.reopen(session, study)


def retry(session: Session, study: Study, actor: str) -> None:
    if not lifecycle.reopen(session, study):
        if study.state not in (State.INCOMPLETE, State.KEPT):
            _need_images(session, study)
            raise UserError(
                f"Study {study.id} is held: {study.route_reason}. Release it with `scopenode route`."
            )
        study.enter(State.REPORTED)  # Only the delivery can be tried again.
    audit.record(session, "study.retried", study.study_uid, actor)


def resend(session: Session, study: Study, actor: str) -> None:
    """Send the newest report again, also where it has arrived. Its UIDs stay the same."""
    if study.state not in (State.DELIVERING, State.DELIVERED, State.INCOMPLETE, State.KEPT):
        raise UserError(f"Study {study.id} is {study.state}, and has no current report to send.")
    if any(result.purged for result in study.reports[-1].results):
        raise UserError(f"The results of study {study.id} were purged, so they cannot be sent again.")
    results = [result.id for result in study.reports[-1].results if not result.is_notice]
    session.execute(delete(Delivery).where(Delivery.result_id.in_(results)))
    audit.record(session, "study.resent", study.study_uid, actor)
    study.enter(State.REPORTED)


def _need_images(session: Session, study: Study) -> None:
    if lifecycle.is_purged(session, study):
        raise UserError(f"The images of study {study.id} were purged. Send the study again, or pull it.")
