"""This module works out which labels of a frame its reviewers agree on.

A label that one reviewer contradicts is disputed. It then changes no report, trains no model and counts in
no figure, until the reviewers agree. "Cannot tell" contradicts nobody.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dicom_node.ledger.tables import Review
from models.spec import LabelValue, PipelineSpec


@dataclass(frozen=True)
class Consensus:
    """A consensus holds the reviews of one frame, and sorts their labels into agreed and disputed ones."""

    reviews: Sequence[Review]
    """The newest review comes last."""
    labels: dict[str, LabelValue]
    """No reviewer contradicts these labels."""
    disputed: list[str]
    unclear: bool
    """A reviewer could not tell, and no other gave an answer."""
    agrees: bool | None
    """The agreed answer is the model's too. It is None unless both exist."""


def consensus_of(spec: PipelineSpec, reviews: Sequence[Review]) -> Consensus:
    """Combine a frame's reviews. Labels from the time when the study had another pipeline are ignored."""
    answers = {
        name: {review.labels[name] for review in reviews if name in review.labels} for name in spec.questions
    }
    given = [name for name in answers if answers[name]]
    # A grade means nothing while it is disputed whether there is any disease.
    dependent = completing_labels(spec) if len(answers[spec.main_label]) > 1 else []
    disputed = [name for name in given if len(answers[name]) > 1 or name in dependent]
    labels = {name: answers[name].pop() for name in given if name not in disputed}
    comparisons = [review.agrees for review in reviews if review.agrees is not None]
    return Consensus(
        reviews=reviews,
        labels=labels,
        disputed=disputed,
        unclear=spec.main_label not in given and any(review.unclear for review in reviews),
        agrees=comparisons[0] if comparisons and spec.main_label in labels else None,
    )


def completing_labels(spec: PipelineSpec) -> list[str]:
    """List the labels that answer the pipeline's question, as opposed to those such as a location."""
    return [name for name, question in spec.questions.items() if question.completes_review]
