"""A clinician signs one version of a report. A worker then writes the signed version from what was shown."""

import hashlib
from collections.abc import Sequence
from datetime import UTC
from typing import get_args

from pydantic import BaseModel
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.imaging.indication import other_colitis
from dicom_node.ledger import audit
from dicom_node.ledger.studies import clinical, findings, lifecycle, orders
from dicom_node.ledger.studies.findings import ListedFrame
from dicom_node.ledger.tables import Account, Conclusion, Image, Report, SignOff, State, Study, now
from dicom_node.results.assessment import FRAMES, FrameAssessment
from dicom_node.results.verification import Decision, Drawing, Verification
from models.findings import BY_REVIEW, Finding, Summary
from models.plugins import SPECS
from models.report_form import Entries, FormError

SIGNABLE_STATES = lifecycle.REPORT_IS_COMPLETE - {State.REPORTED}
WAITS_FOR_SIGNATURE = (
    Study.state.in_(SIGNABLE_STATES)
    & ~Study.purged
    & ~Study.bulk
    & select(Report.id)
    .where(Report.study_id == Study.id, Report.version == Study.last_version, Report.kind == "findings")
    .where(Report.sign_off_id.is_(None), Report.retraction_id.is_(None))
    .exists()
)
"""This condition selects the queue. Studies that were pulled in bulk can be signed, but do not wait."""


class StaleReportError(UserError):
    """The report is no longer the one that the clinician was looking at."""


class ShownReport(BaseModel):
    """A shown report holds the model's answer as a clinician saw it, whichever bundle is active later."""

    statement: str
    particulars: findings.StoredReportDetails
    validated: bool
    frames: dict[str, list[FrameAssessment]]
    """Each image's frames stand under the image's checksum."""

    @property
    def summary(self) -> Summary:
        """Return the model's summary, without the outcomes of the frames."""
        said = self.particulars
        return Summary(
            self.statement, [], said.measurements, said.details, said.not_assessed, said.inflammation
        )


class Acceptance(BaseModel):
    """An acceptance counts the decisions on one bundle's reports, for one device and month."""

    bundle_checksum: str | None
    device: str
    month: str
    accepted: int
    amended: int
    rejected: int


def obstacle(session: Session, study: Study) -> str | None:
    """Say why a study's report cannot be signed now, if anything stands in the way."""
    report = study.current_report
    if not report or report.kind != "findings" or not session.get(Conclusion, study.id):
        return "it has no current report"
    if reason := lifecycle.obstacle(session, study):
        return reason
    if study.state in (State.RECEIVING, State.ANALYSING, State.REPORTED):
        return "a new version of its report is being written"
    if study.state not in SIGNABLE_STATES:
        return f"it is {study.state}"
    if not findings.covers_all_images(session, study):
        return "its report does not cover all its images. Retry the study"
    return None


def sign(
    session: Session,
    study: Study,
    account: Account,
    version: int,
    rejects: bool,
    entries: Entries,
    comment: str,
    drawings: Sequence[Drawing],
) -> Decision:
    """Sign the given version of a study's report, and have the signed version written."""
    if reason := obstacle(session, study):
        raise StaleReportError(f"Study {study.id} cannot be signed: {reason}.")
    report = study.reports[-1]
    if report.version != version:
        raise StaleReportError(
            f"You were looking at version {version}, but the report is now at version {report.version}. "
            "Read that one, and sign again."
        )
    listed = findings.frames(session, study)
    shown = shown_report(session, study, listed)
    form = SPECS[study.route].report_form
    complete = form.checked(entries)
    drawings = [each for each in drawings if each.outline is not None or each.sites is not None]
    if drawings:
        _check_drawings(study, listed, drawings)
    if rejects and not (comment or complete):
        raise FormError("To reject the model's result, enter your own finding, or say why in the comment.")
    is_changed = form.amends(complete, shown.summary)
    decision: Decision = "rejected" if rejects else "amended" if is_changed or drawings else "accepted"
    verification = Verification(
        decision=decision,
        name=account.full_name or account.name,
        signed_at=now().replace(tzinfo=UTC),
        shown_version=version,
        entries=dict(complete),
        comment=comment,
        drawings=drawings,
    ).model_dump_json()
    session.add(
        SignOff(
            study_id=study.id,
            inputs_sha256=_inputs_sha256(session, study),
            decision=decision,
            bundle_checksum=report.bundle_checksum,
            verification=verification,
            shown=shown.model_dump_json(),
        )
    )
    # The identity's salt keeps the comment from being guessed once the patient is erased.
    verification_sha256 = hashlib.sha256(f"{study.identity.salt} {verification}".encode()).hexdigest()
    audit.record(
        session,
        "report.signed",
        study.study_uid,
        account.actor,
        version=version,
        decision=decision,
        verification_sha256=verification_sha256,
    )
    lifecycle.reopen(session, study, account.actor)
    return decision


def in_force(session: Session, study: Study) -> SignOff | None:
    """Return the sign-off that the study's next report is to carry.

    It lapses for good once an image, the patient, the clinical data or a stain has changed.
    """
    newest = select(SignOff).filter_by(study_id=study.id).order_by(SignOff.id.desc()).limit(1)
    sign_off = session.scalar(newest)
    report = study.current_report
    if not sign_off or not report:
        return None
    is_next = report.version == verification_of(sign_off).shown_version
    if not (is_next or report.sign_off_id == sign_off.id):
        return None
    if sign_off.inputs_sha256 != _inputs_sha256(session, study) or _has_other_stains(
        session, study, sign_off
    ):
        return None
    return sign_off


def of_current_report(session: Session, study: Study) -> SignOff | None:
    """Return the sign-off that the study's current report carries."""
    report = study.current_report
    return session.get(SignOff, report.sign_off_id) if report and report.sign_off_id else None


def verification_of(sign_off: SignOff) -> Verification:
    return Verification.model_validate_json(sign_off.verification)


def shown_report(session: Session, study: Study, listed: Sequence[ListedFrame]) -> ShownReport:
    """Return the model's part of a study's current report, given the study's frames."""
    if sign_off := of_current_report(session, study):
        return ShownReport.model_validate_json(sign_off.shown)
    outcomes = {(each.image.id, each.frame): each.outcome for each in listed}
    frames = {}
    for image in {each.image for each in listed if each.outcome}:
        frames[image.sha256] = [
            assessed.model_copy(update={"outcome": outcomes[image.id, assessed.frame], "thumbnail": None})
            for assessed in FRAMES.validate_json(image.assessment or "[]")
            if (image.id, assessed.frame) in outcomes
        ]
    stored = session.get_one(Conclusion, study.id).particulars
    return ShownReport(
        statement=study.reports[-1].summary,
        particulars=findings.StoredReportDetails.model_validate_json(stored),
        validated=study.reports[-1].validated,
        frames=frames,
    )


def acceptance(session: Session, *conditions: ColumnElement[bool]) -> list[Acceptance]:
    """Count each study's latest decision, by bundle, device and month of the examination."""
    latest = select(func.max(SignOff.id)).group_by(SignOff.study_id)
    group = SignOff.bundle_checksum, Conclusion.device, Conclusion.month
    counts = [func.count().filter(SignOff.decision == each).label(each) for each in get_args(Decision)]
    rows = select(*group, *counts).join(Conclusion, Conclusion.study_id == SignOff.study_id)
    rows = rows.where(SignOff.id.in_(latest), *conditions)
    rows = rows.group_by(*group).order_by(Conclusion.month.desc(), *group[:2])
    return [Acceptance(**row) for row in session.execute(rows).mappings()]


def _check_drawings(study: Study, listed: Sequence[ListedFrame], drawings: Sequence[Drawing]) -> None:
    if not SPECS[study.route].outlines_lesions:
        raise FormError(f"The report of a {SPECS[study.route].title.lower()} takes no drawings.")
    positions = [drawing.position for drawing in drawings]
    if len(set(positions)) < len(positions):
        raise FormError("Give each image one drawing at most.")
    frames = {each.position: each for each in listed}
    for position in positions:
        if position not in frames:
            raise FormError(f"Study {study.id} has no image {position}.")
        frame = frames[position]
        assessed = FRAMES.validate_json(frame.image.assessment or "[]")
        is_decoded = any(each.decoded for each in assessed if each.frame == frame.frame)
        if not (is_decoded or isinstance(frame.outcome, Finding)):
            raise FormError(f"Image {position} cannot be decoded, so it takes no drawing.")


def _inputs_sha256(session: Session, study: Study) -> str:
    images = session.scalars(select(Image.sha256).filter_by(study_id=study.id, conflict=None))
    inputs = [study.route, study.identity.sha256, clinical.on_file(session, study).model_dump_json()]
    if study.route in SPECS and SPECS[study.route].reads_indication:
        # Of an order, only this can change what a report says.
        inputs.append(other_colitis([], orders.indication_of(session, study)) or "")
    return hashlib.sha256(" ".join([*inputs, *sorted(images)]).encode()).hexdigest()


def _has_other_stains(session: Session, study: Study, sign_off: SignOff) -> bool:
    """Tell whether a review has changed a stain that the signed report rests on."""
    reviewed = findings.reviewed_stains(session, study)
    if not reviewed and BY_REVIEW not in sign_off.shown:  # This spares parsing each frame under the lock.
        return False
    shown = ShownReport.model_validate_json(sign_off.shown)
    return any(
        findings.corrects_stain(reviewed.get((checksum, each.frame)), each.outcome)
        for checksum, frames in shown.frames.items()
        for each in frames
    )
