"""The ledger keeps what a study's newest report says of each frame, so that the console can show it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import PurePath
from typing import NamedTuple, cast

from pydantic import BaseModel, TypeAdapter
from sqlalchemy import delete, insert, select, update
from sqlalchemy.orm import Session

from dicom_node.ledger.studies.consensus import Consensus, consensus_of
from dicom_node.ledger.tables import Conclusion, Image, ReportedFrame, Review, Study
from models.findings import BY_REVIEW, Finding, Inflammation, Measure, Outcome, Stain
from models.plugins import SPECS
from models.spec import PipelineSpec
lazy from dicom_node.imaging.headers import number, texts, written_date
lazy from dicom_node.results.assessment import Still, StudyAssessment

OUTCOME: TypeAdapter[Outcome] = TypeAdapter(Outcome)
NOT_ASSESSED_PRIORITY = 0.25
"""An image that the model declined comes after the close calls, and before those that it is sure of."""


class ReportDetails(BaseModel):
    """These are the things that a report says beside its summary."""

    model: str
    examined: date | None = None
    measurements: dict[Measure, float] = {}
    details: list[str] = []
    not_assessed: dict[str, str] = {}
    limits: list[str] = []


class StoredReportDetails(ReportDetails):
    """The ledger also keeps the model's grades, to be signed and to be compared with a later study's."""

    inflammation: Inflammation | None = None


class ListedFrame(NamedTuple):
    """A listed frame is one picture of a study, with what the newest report says of it."""

    position: int
    image: Image
    frame: int
    outcome: Outcome | None
    """It is None until a report covers the frame."""
    seconds: float | None = None
    """A clip's frame lies this far into the clip."""

    @property
    def finding(self) -> Finding | None:
        return self.outcome if isinstance(self.outcome, Finding) else None


def record(session: Session, study: Study, assessment: StudyAssessment) -> None:
    """Store a report's findings. Call it in the transaction that records the report."""
    images = session.execute(select(Image.id, Image.path).filter_by(study_id=study.id, conflict=None))
    image_ids = {PurePath(path).name: image_id for image_id, path in images}
    earlier = session.get(Conclusion, study.id)
    if earlier and earlier.pipeline != assessment.pipeline:  # Reviews were compared with another model.
        session.execute(update(Review).filter_by(study_id=study.id).values(agrees=None, model_answer=None))
    reviewed = labels(session, study)
    spec = SPECS[assessment.pipeline]
    session.execute(delete(ReportedFrame).where(ReportedFrame.study_id == study.id))
    rows = []
    for still in assessment.stills:
        image_id = image_ids[still.path.name]
        review = reviewed.get((image_id, still.frame))
        rows.append(
            {
                "study_id": study.id,
                "position": still.position,
                "image_id": image_id,
                "frame": still.frame,
                "pipeline": assessment.pipeline,
                "doubt": review_priority(spec, still.outcome, review) if still.decoded else None,
                "outcome": still.outcome.with_changes(notes={}).model_dump_json(),
                "seconds": _seconds_into_clip(still),
            }
        )
    session.connection().execute(insert(ReportedFrame), rows)
    summary = assessment.summary
    examined = written_date(assessment.stills[0].header, "StudyDate")
    particulars = StoredReportDetails(
        inflammation=summary.inflammation,
        model=" ".join(assessment.model),
        examined=examined,
        measurements=summary.measurements,
        details=summary.details,
        not_assessed=summary.not_assessed,
        limits=list(assessment.limits),
    )
    conclusion = session.merge(
        Conclusion(
            study_id=study.id,
            device=study.device,
            pipeline=assessment.pipeline,
            month=(examined or study.received_at).isoformat()[:7],
            images=len(assessment.stills),
            not_assessed=len(assessment.stills) - len(assessment.findings),
            particulars=particulars.model_dump_json(),
        )
    )
    count_agreement(conclusion, reviewed)


def count_agreement(conclusion: Conclusion, reviewed: Mapping[tuple[int, int], Consensus]) -> None:
    """Count the frames on which the model and the reviewers both gave an answer, and the same one."""
    comparisons = [each.agrees for each in reviewed.values() if each.agrees is not None]
    conclusion.compared = len(comparisons)
    conclusion.agreed = sum(comparisons)


def _seconds_into_clip(still: Still) -> float | None:
    """Return a frame's time by its clip's header (PS3.3 C.7.6.5), or None if that states none."""
    if not still.frame_reference:
        return None
    with suppress(ValueError):  # A malformed time is no time.
        if intervals := texts(still.header, "FrameTimeVector")[: still.frame]:
            milliseconds = sum(map(float, intervals))
        elif frame_time := texts(still.header, "FrameTime"):
            milliseconds = (still.frame - 1) * float(frame_time[0])
        elif rate := number(still.header, "CineRate"):
            milliseconds = (still.frame - 1) * 1000 / rate
        else:
            return None
        if 0 <= milliseconds < math.inf:
            return milliseconds / 1000
    return None


def forget(session: Session, study: Study) -> None:
    """Delete the findings of a study that is purged or withdrawn. Its counts by device stay."""
    session.execute(delete(ReportedFrame).where(ReportedFrame.study_id == study.id))


def review_priority(spec: PipelineSpec, outcome: Outcome, review: Consensus | None) -> float | None:
    """Return a frame's priority in the review queue, from 0 to 1, or None if it has been reviewed."""
    if review and (review.unclear or spec.main_label in [*review.labels, *review.disputed]):
        return None
    return spec.uncertainty(outcome) if isinstance(outcome, Finding) else NOT_ASSESSED_PRIORITY


def frames(session: Session, study: Study) -> list[ListedFrame]:
    """List a study's frames in capture order. Images that no report covers follow, as they arrived."""
    images = {image.id: image for image in _images(session, study)}
    reported = select(ReportedFrame).where(ReportedFrame.study_id == study.id).order_by("position")
    listed = [
        ListedFrame(
            row.position, images[row.image_id], row.frame, OUTCOME.validate_json(row.outcome), row.seconds
        )
        for row in session.scalars(reported)
        if row.image_id in images  # It may have turned out to be another patient's.
    ]
    for image_id in sorted(images.keys() - {each.image.id for each in listed}):
        listed.append(ListedFrame(len(listed) + 1, images[image_id], 1, None))
    return listed


def covers_all_images(session: Session, study: Study) -> bool:
    """Tell whether the newest report has a frame of each image that counts."""
    reported = select(ReportedFrame.image_id).filter_by(study_id=study.id)
    counted = select(Image.id).filter_by(study_id=study.id, conflict=None)
    return session.scalar(counted.where(Image.id.not_in(reported)).limit(1)) is None


def _images(session: Session, study: Study) -> Sequence[Image]:
    return session.scalars(select(Image).where(Image.study_id == study.id, Image.conflict.is_(None))).all()


def follows_review(outcome: Outcome) -> bool:
    """Tell whether a frame was assessed with a reviewer's stain, in place of the model's own."""
    return outcome.traits.get("stain_basis") == BY_REVIEW


def corrects_stain(reviewed_stain: object, outcome: Outcome) -> bool:
    """Tell whether the reviewers' stain, or its removal, contradicts the one that an outcome rests on."""
    return bool(reviewed_stain or follows_review(outcome)) and reviewed_stain != outcome.traits.get("stain")


def reviewed_stains(session: Session, study: Study) -> dict[tuple[str, int], Stain]:
    """Return the stains that reviewers agree on, by the image's checksum and the frame number."""
    return {
        (session.get_one(Image, image_id).sha256, frame): cast(Stain, consensus.labels["stain"])
        for (image_id, frame), consensus in labels(session, study).items()
        if "stain" in consensus.labels
    }


def labels(session: Session, study: Study) -> dict[tuple[int, int], Consensus]:
    """Return what reviewers say of the frames that count for a study, by `Image.id` and frame number."""
    if study.route not in SPECS:
        return {}
    reviews = select(Review).join(Image).where(Review.study_id == study.id, Image.conflict.is_(None))
    by_frame = defaultdict(list)
    for review in session.scalars(reviews.order_by(Review.reviewed_at)):
        by_frame[review.image_id, review.frame].append(review)
    return {place: consensus_of(SPECS[study.route], each) for place, each in by_frame.items()}
