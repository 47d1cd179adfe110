"""These calls offer images for review, and take the labels."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import Field
from sqlalchemy import select, tuple_

from dicom_node.console.api import Answer, Body, Done, Etag, Id
from dicom_node.console.api.labels import GivenLabels
from dicom_node.console.api.studies import FrameRow, find, frame_row
from dicom_node.console.auth.access import Reviewer
from dicom_node.ledger.review import reviews
from dicom_node.ledger.studies import findings
from dicom_node.ledger.studies.findings import OUTCOME, ListedFrame
from dicom_node.ledger.tables import Image, ReportedFrame, Study
from models.plugins import PIPELINES, PipelineName

router = APIRouter(tags=["Review"])


class Offer(Answer):
    study_id: int
    frame: FrameRow


class FrameReference(Body):
    image_id: int
    frame: int = 1


class ReviewRequest(Body):
    frames: list[FrameReference] = Field(min_length=1, max_length=10_000)
    labels: GivenLabels


class TrainingMark(Body):
    for_training: bool


@router.get("/review")
def list_images_to_review(
    visitor: Reviewer,
    pipeline: PipelineName = PIPELINES[0],
    skip: Annotated[int, Query(ge=0, le=100_000)] = 0,
    limit: Annotated[int, Query(ge=1, le=200)] = 24,
) -> list[Offer]:
    """List the images without an answer, the most uncertain first, but none that a colleague has open."""
    reserved = visitor.request.app.state.reservations.of_others(visitor.actor)
    waiting = (
        select(ReportedFrame, Image, Study.study_uid)
        .join(Image, Image.id == ReportedFrame.image_id)
        .join(Study, Study.id == ReportedFrame.study_id)
        .where(ReportedFrame.pipeline == pipeline, ReportedFrame.doubt.is_not(None))
        .where(tuple_(ReportedFrame.study_id, ReportedFrame.position).not_in(reserved), *visitor.limit())
        .order_by(ReportedFrame.doubt.desc())
    )
    with visitor.ledger.read() as session:
        found = session.execute(waiting.offset(skip).limit(limit)).all()
        offers = [
            Offer(
                study_id=row.study_id,
                frame=frame_row(
                    ListedFrame(
                        row.position, image, row.frame, OUTCOME.validate_json(row.outcome), row.seconds
                    ),
                    None,
                    pipeline,
                ),
            )
            for row, image, _ in found
        ]
    visitor.saw("study.listed", [uid for _, _, uid in found])
    return offers


@router.post("/studies/{study_id}/reviews")
def label_images(study_id: Id, review_request: ReviewRequest, visitor: Reviewer) -> list[FrameRow]:
    """Give some of a study's frames the same labels, as your own. A corrected stain gives a new report."""
    places = {(place.image_id, place.frame) for place in review_request.frames}
    labels = review_request.model_dump(exclude_unset=True)["labels"]
    with visitor.ledger.write() as session:
        study = find(session, visitor, study_id)
        frames = [each for each in findings.frames(session, study) if (each.image.id, each.frame) in places]
        if len(frames) < len(places):
            raise HTTPException(404, f"Study {study_id} has no such image or frame.")
        reviews.enter(session, study, frames, labels, visitor.actor)
        reviewed = findings.labels(session, study)
        return [frame_row(each, reviewed[each.image.id, each.frame], study.route) for each in frames]


@router.post("/studies/{study_id}/training")
def keep_for_training(study_id: Id, mark: TrainingMark, visitor: Reviewer, etag: Etag = None) -> Done:
    """Set whether a study is kept for training, and so does not expire. A review sets it too."""
    with visitor.ledger.write() as session:
        reviews.keep_for_training(
            session, find(session, visitor, study_id, etag), mark.for_training, visitor.actor
        )
    return Done(message=f"Study {study_id} is {'' if mark.for_training else 'no longer '}kept for training.")
