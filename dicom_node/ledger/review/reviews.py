"""What clinicians say of single images. These labels train and validate models.

Only a corrected stain changes a report, since it decides which network reads the image.
"""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator
from sqlalchemy import update
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger import audit
from dicom_node.ledger.studies import findings, lifecycle
from dicom_node.ledger.studies.findings import ListedFrame, labels
from dicom_node.ledger.tables import Conclusion, ReportedFrame, Review, Study, now
from models.findings import BY_REVIEW, Finding, Location, Outcome, Stain

QUESTIONS = {"uc": {"uc", "mayo", "location", "unclear"}, "colposcopy": {"stain", "unclear"}}


class Labels(BaseModel):
    """A label that is left out stays as it is; null removes it."""

    model_config = ConfigDict(extra="forbid")

    uc: bool | None = None
    mayo: Literal[0, 1, 2, 3] | None = None
    location: Location | None = None
    stain: Stain | None = None
    unclear: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mayo is not None:
            if self.uc == (self.mayo == 0):
                raise ValueError("active UC means Mayo 1 or more")
            self.uc = self.mayo > 0
        if self.unclear and (self.uc is not None or self.stain):
            raise ValueError("an image that is unclear has no verdict")
        return self


def enter(
    session: Session, study: Study, frames: Sequence[ListedFrame], given: Labels, reviewer: str
) -> None:
    """Label some of a study's frames alike, and keep the study for training."""
    values = given.model_dump(exclude_unset=True)
    if foreign := values.keys() - QUESTIONS.get(study.route, set()):
        raise UserError(f"Study {study.id} takes no label for {' or '.join(sorted(foreign))}.")
    if any(each.image.purged for each in frames):
        raise UserError(f"The images of study {study.id} were purged. Send it again to review it.")
    current, judges = labels(session, study), bool(values.keys() & {"uc", "stain", "unclear"})
    for each in frames:
        place = each.image.id, each.frame
        review = current.setdefault(place, Review(image_id=place[0], frame=place[1], study_id=study.id))
        if judges and review.unclear != given.unclear:
            review.uc, review.stain, review.unclear = None, None, given.unclear
        for name, value in values.items():
            setattr(review, name, value)
        if review.mayo is not None and review.uc != (review.mayo > 0):
            review.mayo = None
        review.reviewer, review.reviewed_at = reviewer, now()
        session.add(review)
        if judges:
            if not _rests_on_review(each):  # Else the model's own answer is no longer at hand.
                review.agrees = _agrees(review, each.outcome)
            doubt = findings.doubt(each.outcome) if each.outcome and not review.is_verdict else None
            session.execute(
                update(ReportedFrame).filter_by(study_id=study.id, position=each.position).values(doubt=doubt)
            )
    if conclusion := session.get(Conclusion, study.id):
        compared = [review.agrees for review in current.values() if review.agrees is not None]
        conclusion.compared, conclusion.agreed = len(compared), sum(compared)
    places = [[each.image.sop_instance_uid, each.frame] for each in frames]
    audit.record(session, "review.entered", study.study_uid, reviewer, frames=places, **values)
    keep_for_training(session, study, True, reviewer)
    is_corrected = any(_corrects_stain(current[each.image.id, each.frame], each) for each in frames)
    if judges and is_corrected and not lifecycle.obstacle(session, study):
        lifecycle.reopen(session, study, reviewer)


def keep_for_training(session: Session, study: Study, keep: bool, actor: str) -> None:
    if study.for_training != keep:
        study.for_training = keep
        audit.record(session, "study.marked", study.study_uid, actor, for_training=keep)


def _rests_on_review(frame: ListedFrame) -> bool:
    return bool(frame.outcome and frame.outcome.traits.get("stain_basis") == BY_REVIEW)


def _corrects_stain(review: Review, frame: ListedFrame) -> bool:
    if not (frame.outcome and (review.stain or _rests_on_review(frame))):
        return False
    return review.stain != frame.outcome.traits.get("stain")


def _agrees(review: Review, outcome: Outcome | None) -> bool | None:
    if outcome and review.stain and "stain" in outcome.traits:
        return review.stain in outcome.traits["stain"].split(" or ")
    if not isinstance(outcome, Finding) or None in (review.uc, outcome.positive):
        return None
    return review.uc == outcome.positive
