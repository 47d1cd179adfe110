"""Withdraws results from the destinations that have them, and starts over after a patient correction."""

import hashlib
from collections.abc import Sequence
from typing import cast

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.imaging.headers import Header
from dicom_node.imaging.image_file import open_image
from dicom_node.ledger import audit
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import findings, outbox, reports
from dicom_node.ledger.tables import Conclusion, Delivery, Image, Job, Report, Result, State, Study
from dicom_node.results.assessment import StudyAssessment
from dicom_node.results.filing import Filing
from dicom_node.results.sr import rejection
from dicom_node.results.writer import write_results
from models.card import PipelineName
from models.findings import Summary

MAX_REASON = 500
WITHDRAWN = "its results were withdrawn"


def retract(
    session: Session, spool: Spool, study: Study, reason: str, actor: str, superseded: bool = False
) -> int:
    """Withdraw every report, or those that the newest has `superseded`. Returns how many that were."""
    reason = " ".join(reason.split()).rstrip(".")
    if not 0 < len(reason) <= MAX_REASON:
        raise UserError(f"Give a reason of up to {MAX_REASON} characters. It goes to the PACS.")
    wrong = [each for each in (study.reports[:-1] if superseded else study.reports) if not each.retracted]
    if not wrong:
        raise UserError(f"Study {study.id} has no {'superseded ' * superseded}report left to withdraw.")
    results = [result for report in wrong for result in report.results if result.kind != "rejection"]
    holders = _stop_deliveries(session, results)
    notice = _notice(session, spool, study, reason, results, study.reports[-1].version + (not superseded))
    title = rejection.SUPERSEDED if superseded else rejection.WRONG
    files = [rejection.rejection_note(Filing(notice), title, reason, reports.cited(results))]
    for report in wrong:
        report.retracted = reason
    if not superseded:
        files += write_results(notice)
        study.reports.append(
            Report(version=notice.version, input_sha256="", summary=notice.statement, retracted=reason)
        )
        study.route, study.route_reason = "hold", WITHDRAWN
        session.execute(delete(Job).where(Job.study_id == study.id))
        findings.forget(session, study)
    notes = reports.store(spool, study.id, notice.version, files)
    study.reports[-1].results += notes
    # Each destination's courier drops the kind of note that is not for it.
    session.add_all(Delivery(result=note, destination=holder) for holder in holders for note in notes)
    audit.record(
        session,
        "report.retracted",
        study.study_uid,
        actor,
        versions=[report.version for report in wrong],
        output_sha256={note.sop_instance_uid: note.sha256 for note in notes},
    )
    if not superseded or study.state in (State.DELIVERED, State.INCOMPLETE):
        session.flush()
        outbox.update_state(session, study)
    return len(wrong)


def adopt_correction(session: Session, spool: Spool, study: Study, actor: str) -> None:
    """Let the last image in conflict name the patient, and the last of each SOP Instance UID count."""
    if not all(report.retracted for report in study.reports):
        raise UserError(f"Study {study.id} has results from before. Withdraw them with `scopenode retract`.")
    images = session.scalars(select(Image).filter_by(study_id=study.id).order_by(Image.id.desc())).all()
    headers = {}
    for image in images:
        if not image.purged:
            with open_image(spool.root / image.path) as file:
                headers[image] = Header.of(file.header, image.pixel_sha256)
    if not (last := next((headers[image] for image in headers if image.conflict), None)):
        raise UserError(f"No corrected image of study {study.id} has arrived. Send it from the PACS first.")
    kept: set[str] = set()
    for image in images:
        header = headers.get(image)
        if (
            not header
            or header.conflict(last.patient_id, last.patient_name, set())
            or image.sop_instance_uid in kept
        ):
            image.conflict = "it was corrected"
        else:
            image.conflict = None
            kept.add(image.sop_instance_uid)
    study.patient_id, study.patient_name = last.patient_id, last.patient_name
    study.accession_number = last.accession_number
    audit.record(session, "study.corrected", study.study_uid, actor, images=len(kept))


def _stop_deliveries(session: Session, results: Sequence[Result]) -> list[str]:
    """Returns the destinations that may have any of them. One that is owed may be on its way."""
    deliveries = session.scalars(
        select(Delivery).where(Delivery.result_id.in_([each.id for each in results]))
    ).all()
    for delivery in deliveries:
        if delivery.state in outbox.OPEN:
            delivery.state, delivery.reason = "refused", "it was withdrawn"
    return sorted({delivery.destination for delivery in deliveries})


def _notice(
    session: Session, spool: Spool, study: Study, reason: str, results: Sequence[Result], version: int
) -> StudyAssessment:
    """An assessment of nothing, filed under the patient of the report that it withdraws."""
    statement = f"WITHDRAWN: {reason}. Do not use any earlier AI result of this study."
    named = " ".join([reason, *(result.sop_instance_uid for result in results)])
    conclusion = session.get(Conclusion, study.id)
    return StudyAssessment(
        cast(PipelineName, conclusion.pipeline if conclusion else study.route),
        None,
        [],
        Summary(statement, []),
        hashlib.sha256(named.encode()).hexdigest(),
        version,
        reports.predecessors(study),
        withdraws=spool.root / next(each.path for each in reversed(results) if each.kind == "SR"),
    )
