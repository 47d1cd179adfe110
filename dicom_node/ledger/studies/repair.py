"""This module deals with files of the spool that turn out to be missing or altered."""

import logging
from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import deliveries, lifecycle
from dicom_node.ledger.tables import Delivery, Image, Result, Study
lazy from dicom_node.ledger.studies import retraction

log = logging.getLogger(__name__)


def note_damaged_images(session: Session, study: Study, paths: Collection[str]) -> None:
    """Hold a study until these images are sent again, unless that has happened meanwhile."""
    images = session.scalars(select(Image).filter_by(study_id=study.id).where(Image.path.in_(paths))).all()
    for image in images:
        image.damaged = True
        audit.record(session, "image.damaged", study.study_uid, sop_instance_uid=image.sop_instance_uid)
    if images:
        lifecycle.reopen(session, study)


def rebuild_result(session: Session, spool: Spool, result_id: int, path: str, owed_id: int) -> None:
    """Have a lost result written again. The rest of its report waits, since the SR must arrive last.

    `owed_id` is the result that was about to leave: this one, or the SR whose message encloses it.
    """
    result = session.get(Result, result_id)
    is_owed = deliveries.any_exists(session, Delivery.result_id == owed_id, deliveries.IS_OPEN)
    if result is None or result.path != path or not is_owed:  # It was replaced or deleted on purpose.
        return
    study = result.report.study
    result.damaged = True
    audit.record(
        session, "result.damaged", study.study_uid, kind=result.kind, sop_instance_uid=result.sop_instance_uid
    )
    log.warning("A result of study %d is damaged or missing in the spool, and is written again.", study.id)
    if result.is_notice:
        retraction.replace_notice(session, spool, result)
    else:
        deliveries.cancel(session, deliveries.of_findings(study))
        lifecycle.reopen(session, study)
