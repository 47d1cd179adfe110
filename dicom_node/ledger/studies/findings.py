"""What a study's newest report says, frame by frame, in a form that the console can show and sort."""

from collections.abc import Sequence
from datetime import date
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple, cast

from pydantic import BaseModel, TypeAdapter
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from dicom_node.ledger.tables import Conclusion, Image, ReportedFrame, Review, Study
from models.findings import SALINE_OR_ACETIC, Finding, Measure, Outcome, Stain

if TYPE_CHECKING:
    from dicom_node.results.assessment import StudyAssessment

OUTCOME: TypeAdapter[Outcome] = TypeAdapter(Outcome)


class Particulars(BaseModel):
    """What a report says beside its summary."""

    model: str
    examined: date | None = None
    measurements: dict[Measure, float] = {}
    details: list[str] = []
    not_assessed: dict[str, str] = {}
    limits: list[str] = []


class ListedFrame(NamedTuple):
    position: int
    image: Image
    frame: int
    outcome: Outcome | None
    """None until a report covers it."""

    @property
    def finding(self) -> Finding | None:
        return self.outcome if isinstance(self.outcome, Finding) else None


def record(session: Session, study: Study, assessment: "StudyAssessment") -> None:
    """Call it in the transaction that records the report."""
    from dicom_node.imaging.headers import written_date  # Imports pydicom, which most commands do without.

    image_ids = {PurePath(image.path).name: image.id for image in _images(session, study)}
    reviewed = labels(session, study)
    session.execute(delete(ReportedFrame).where(ReportedFrame.study_id == study.id))
    for still in assessment.stills:
        image_id = image_ids[still.path.name]
        review = reviewed.get((image_id, still.frame))
        session.add(
            ReportedFrame(
                study_id=study.id,
                position=still.position,
                image_id=image_id,
                frame=still.frame,
                pipeline=assessment.pipeline,
                doubt=doubt(still.outcome) if still.decoded and not (review and review.is_verdict) else None,
                outcome=still.outcome.with_changes(notes={}).model_dump_json(),
            )
        )
    summary, examined = assessment.summary, written_date(assessment.stills[0].header, "StudyDate")
    particulars = Particulars(
        model=" ".join(assessment.model),
        examined=examined,
        measurements=summary.measurements,
        details=summary.details,
        not_assessed=summary.not_assessed,
        limits=list(assessment.limits),
    )
    session.merge(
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


def forget(session: Session, study: Study) -> None:
    """For a study whose images are purged or whose reports are withdrawn. Its tallies stay."""
    session.execute(delete(ReportedFrame).where(ReportedFrame.study_id == study.id))


def doubt(outcome: Outcome) -> float:
    """An image that the model declined comes after the close calls, and before those that it is sure of."""
    if not isinstance(outcome, Finding):
        return 0.25
    if "uc_probability" in outcome.measurements:
        closeness = 1 - abs(2 * outcome.value - 1)
        return (closeness + (outcome.positive is None)) / 2
    return {SALINE_OR_ACETIC: 1.0, "acetic": 0.5}.get(outcome.traits.get("stain", ""), 0.3)


def frames(session: Session, study: Study) -> list[ListedFrame]:
    """In capture order. Images that no report covers follow, in the order of their arrival."""
    images = {image.id: image for image in _images(session, study)}
    reported = select(ReportedFrame).where(ReportedFrame.study_id == study.id).order_by("position")
    listed = [
        ListedFrame(row.position, images[row.image_id], row.frame, OUTCOME.validate_json(row.outcome))
        for row in session.scalars(reported)
        if row.image_id in images  # It may have turned out to be another patient's.
    ]
    for image_id in sorted(images.keys() - {each.image.id for each in listed}):
        listed.append(ListedFrame(len(listed) + 1, images[image_id], 1, None))
    return listed


def _images(session: Session, study: Study) -> Sequence[Image]:
    return session.scalars(select(Image).where(Image.study_id == study.id, Image.conflict.is_(None))).all()


def reviewed_stains(session: Session, study: Study) -> dict[tuple[str, int], Stain]:
    """Return the stains that reviewers gave, by the image's checksum and the frame number."""
    reviews = select(Image.sha256, Review.frame, Review.stain).join(Image, Image.id == Review.image_id)
    rows = session.execute(reviews.where(Review.study_id == study.id, Review.stain.is_not(None)))
    return {(sha256, frame): cast(Stain, stain) for sha256, frame, stain in rows}


def labels(session: Session, study: Study) -> dict[tuple[int, int], Review]:
    """By `Image.id` and frame number."""
    reviews = session.query(Review).where(Review.study_id == study.id)
    return {(review.image_id, review.frame): review for review in reviews}
