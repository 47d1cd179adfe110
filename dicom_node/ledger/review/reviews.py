"""A review holds the labels that one person gives one image. They train and validate models.

Only a corrected stain changes a report, since it decides which network reads the image.
"""

from collections.abc import Sequence

from sqlalchemy import update
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger import audit
from dicom_node.ledger.studies import findings, lifecycle
from dicom_node.ledger.studies.consensus import Consensus, completing_labels, consensus_of
from dicom_node.ledger.studies.findings import ListedFrame
from dicom_node.ledger.tables import Conclusion, ReportedFrame, Review, Study, now
from models.plugins import SPECS
from models.spec import LabelError, Labels, PipelineSpec

UNCLEAR = "unclear"
"""Every pipeline has this label, by which a reviewer says that the image does not show the answer."""


def enter(
    session: Session, study: Study, frames: Sequence[ListedFrame], given: Labels, reviewer: str
) -> None:
    """Label some of a study's frames alike, and keep the study for training.

    A label that is left out stays as it is, and None removes one. Other reviewers' labels never change.
    """
    spec = _checked_spec(study, given)
    if any(frame.image.purged for frame in frames):
        raise UserError(f"The images of study {study.id} were purged. Send it again to review it.")
    given = spec.reconcile_labels({}, given)
    changes_answer = UNCLEAR in given or any(name in given for name in completing_labels(spec))
    is_stain_corrected = False
    reviewed = findings.labels(session, study)
    for frame in frames:
        place = frame.image.id, frame.frame
        earlier = reviewed[place].reviews if place in reviewed else []
        blank = Review(
            image_id=frame.image.id, frame=frame.frame, reviewer=reviewer, study_id=study.id, labels={}
        )
        review = next((each for each in earlier if each.reviewer == reviewer), blank)
        if changes_answer:
            review.unclear = bool(given.get(UNCLEAR))
        _apply(spec, review, given)
        review.reviewed_at = now()
        session.add(review)
        if changes_answer:
            _compare_with_model(spec, review, frame, earlier)
        reviewed[place] = consensus_of(spec, [*(each for each in earlier if each is not review), review])
        if changes_answer:
            _update_queue(session, spec, frame, reviewed[place])
            if frame.outcome:
                is_stain_corrected |= findings.corrects_stain(
                    reviewed[place].labels.get("stain"), frame.outcome
                )
    conclusion = session.get(Conclusion, study.id)
    if conclusion and conclusion.pipeline == study.route:
        findings.count_agreement(conclusion, reviewed)
    places = [[frame.image.sop_instance_uid, frame.frame] for frame in frames]
    audit.record(session, "review.entered", study.study_uid, reviewer, frames=places, **given)
    keep_for_training(session, study, True, reviewer)
    if is_stain_corrected and not lifecycle.obstacle(session, study):
        lifecycle.reopen(session, study, reviewer)


def keep_for_training(session: Session, study: Study, keep: bool, actor: str) -> None:
    """Set whether a study is kept for training, which stops it from expiring."""
    if study.for_training != keep:
        study.for_training = keep
        audit.record(session, "study.marked", study.study_uid, actor, for_training=keep)


def _checked_spec(study: Study, given: Labels) -> PipelineSpec:
    """Return the spec of the study's pipeline, if it has all the labels that were given."""
    if not (spec := SPECS.get(study.route)):
        raise UserError(f"Study {study.id} has no pipeline, so it takes no labels.")
    if foreign := given.keys() - spec.questions.keys() - {UNCLEAR}:
        raise UserError(f"Study {study.id} takes no label for {' or '.join(sorted(foreign))}.")
    for name, question in spec.questions.items():
        choices = [choice.value for choice in question.choices]
        if given.get(name) not in (None, *choices):
            raise LabelError(f"{name} must be one of: {', '.join(map(str, choices))}.")
    if given.get(UNCLEAR) and any(given.get(name) is not None for name in completing_labels(spec)):
        raise LabelError("An image that is unclear cannot also have an answer.")
    return spec


def _apply(spec: PipelineSpec, review: Review, given: Labels) -> None:
    labels = {**review.labels, **spec.reconcile_labels(review.labels, given)}
    removed = [UNCLEAR, *completing_labels(spec)] if review.unclear else [UNCLEAR]
    review.labels = {
        name: value for name, value in labels.items() if value is not None and name not in removed
    }


def _compare_with_model(
    spec: PipelineSpec, review: Review, frame: ListedFrame, earlier: Sequence[Review]
) -> None:
    """Note whether the reviewer agrees with the model. Nobody agrees with a model that gave no answer."""
    if frame.outcome and findings.follows_review(frame.outcome):
        # The report then repeats a reviewer, and not the model.
        noted = (each.model_answer for each in earlier if each.model_answer is not None)
        review.model_answer = next(noted, None)
    else:
        review.model_answer = spec.model_labels(frame.outcome).get(spec.main_label) if frame.outcome else None
    answer = review.labels.get(spec.main_label)
    review.agrees = None if None in (answer, review.model_answer) else answer == review.model_answer


def _update_queue(session: Session, spec: PipelineSpec, frame: ListedFrame, consensus: Consensus) -> None:
    priority = findings.review_priority(spec, frame.outcome, consensus) if frame.outcome else None
    reported = update(ReportedFrame).filter_by(image_id=frame.image.id, frame=frame.frame)
    session.execute(reported.values(doubt=priority))
