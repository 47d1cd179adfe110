"""This module says what may be shown of each image while its study is still being made.

A worker stores an image's outcome as it arrives, but the study-level step may overrule that. Whatever
it is known to overrule is withheld here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.imaging.indication import other_colitis, unlearnt
from dicom_node.ledger.registry import bundles
from dicom_node.ledger.studies import findings, orders, sign_offs
from dicom_node.ledger.studies.rooms import ReceivedImage
from dicom_node.ledger.tables import Conclusion, Image, Report, ReportedFrame, State, Study
from dicom_node.results.assessment import FRAMES
from models.findings import NO_MODEL, Finding, NotAssessed, Outcome, declined
from models.plugins import SPECS

OPEN_STATES = State.RECEIVING, State.ANALYSING

Frames = dict[int, Outcome]
"""An image's outcomes are listed by frame number."""


@dataclass(frozen=True)
class ShownFrame:
    """A shown frame is a still, or the most affected frame of a clip, with what may be said of it."""

    image_id: int
    frame: int = 1
    outcome: Outcome | None = None
    """It is None while the image waits for a worker."""
    is_reported: bool = False
    is_validated: bool = False


def shown_frames(session: Session, study: Study, images: Sequence[ReceivedImage]) -> list[ShownFrame]:
    """Return a frame for each image, with the report's outcome or else with the provisional one."""
    if reason := _reason_for_no_findings(session, study):
        return [ShownFrame(each.image.id, outcome=NotAssessed(reason=reason)) for each in images]
    report = report_of(session, study)
    reported = _reported_outcomes(session, study) if report else {}
    bundle = bundles.active(session, study.route)
    shown = []
    outcomes = []
    for image in (each.image for each in images):
        is_reported = image.id in reported
        frames = reported.get(image.id) or _stored_outcomes(image, bundle.checksum if bundle else None)
        is_validated = bool(report and report.validated if is_reported else bundle and bundle.validation)
        shown.append(ShownFrame(image.id, is_reported=is_reported, is_validated=is_validated))
        outcomes.append(frames)
    if study.state in OPEN_STATES:
        spec = SPECS[study.route]
        disease = _other_colitis(session, study, images) if spec.reads_indication else None
        stored = [outcome for frames in outcomes for outcome in frames.values()]
        revised = iter(declined(stored, unlearnt(disease)) if disease else spec.provisional(stored))
        outcomes = [{frame: next(revised) for frame in frames} for frames in outcomes]
    return [_with_most_affected(each, frames) for each, frames in zip(shown, outcomes, strict=True)]


def report_of(session: Session, study: Study) -> Report | None:
    """Return the study's report, if it stands and was written for its present patient and pipeline."""
    report = study.current_report
    conclusion = session.get(Conclusion, study.id)
    if not report or report.kind != "findings" or study.hold or study.state in (State.HELD, State.FAILED):
        return None
    is_own = conclusion and conclusion.pipeline == study.route and report.identity is study.identity
    return report if is_own else None


def _reason_for_no_findings(session: Session, study: Study) -> str | None:
    if study.state == State.FAILED:
        return "the analysis failed"
    if study.state == State.HELD:
        return f"the study is held ({study.reason})"
    sign_off = sign_offs.in_force(session, study)
    if sign_off and sign_off.decision != "accepted":
        return f"a clinician has {sign_off.decision} the model's result. Read the signed report"
    if study.hold or not (study.state in OPEN_STATES or report_of(session, study)):
        return "the study has no current report"
    return None


def _reported_outcomes(session: Session, study: Study) -> dict[int, Frames]:
    by_image: dict[int, Frames] = {}
    for row in session.scalars(select(ReportedFrame).filter_by(study_id=study.id).order_by("position")):
        by_image.setdefault(row.image_id, {})[row.frame] = findings.OUTCOME.validate_json(row.outcome)
    return by_image


def _stored_outcomes(image: Image, active_checksum: str | None) -> Frames:
    """Return what the active bundle found. Only a positive finding keeps its outline."""
    if not image.assessment or image.bundle_checksum not in (active_checksum, NO_MODEL):
        return {}
    frames: Frames = {}
    for assessed in FRAMES.validate_json(image.assessment):
        outcome = assessed.outcome
        if isinstance(outcome, Finding):
            outcome = outcome.with_changes(region=outcome.region if outcome.positive else None)
        frames[assessed.frame] = outcome
    return frames


def _other_colitis(session: Session, study: Study, images: Sequence[ReceivedImage]) -> str | None:
    stated = next(filter(None, (each.capture.other_colitis for each in images)), None)
    return stated or other_colitis([], orders.indication_of(session, study))


def _with_most_affected(shown: ShownFrame, frames: Frames) -> ShownFrame:
    severities = {frame: each.severity for frame, each in frames.items() if isinstance(each, Finding)}
    frame = max(severities, key=severities.__getitem__, default=min(frames, default=1))
    return replace(shown, frame=frame, outcome=frames.get(frame))
