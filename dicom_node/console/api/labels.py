"""The API takes and shows the labels that the installed pipelines' specs ask for."""

from datetime import datetime
from typing import Any, Literal

from pydantic import ConfigDict, Field, create_model

from dicom_node.console.api import Answer, Body, Time
from dicom_node.ledger.review.reviews import UNCLEAR
from dicom_node.ledger.studies.consensus import Consensus, completing_labels
from models.plugins import SPECS
from models.spec import Labels, LabelValue, PipelineSpec


def _label_fields() -> dict[str, Any]:
    """Describe each label to pydantic. Whether it suits a study's own pipeline is checked on entry."""
    choices: dict[str, list[LabelValue]] = {}
    for spec in SPECS.values():
        for name, question in spec.questions.items():
            choices.setdefault(name, []).extend(choice.value for choice in question.choices)
    fields: dict[str, Any] = {}
    for name, values in choices.items():
        is_yes_or_no = all(isinstance(value, bool) for value in values)
        kind: Any = bool if is_yes_or_no else Literal[tuple(values)]
        fields[name] = (kind | None, None)
    return fields


LABEL_FIELDS = _label_fields()
GivenLabels = create_model(
    "Labels",
    __base__=Body,
    __doc__="A label that is left out stays as it is; null removes it.",
    unclear=(bool, Field(False, examples=[True])),
    **LABEL_FIELDS,
)


class ReviewRow(Answer):
    """A review has each label under the name that its pipeline gives it, or null."""

    model_config = ConfigDict(extra="allow")

    unclear: bool
    summary: list[str]
    """These are the labels in words."""
    caption: str
    """The caption says the same in fewer words, for a thumbnail."""
    reviewer: str
    reviewed_at: Time


def agreed_row(spec: PipelineSpec, consensus: Consensus) -> ReviewRow:
    """Return the labels that nobody disputes, under the name of the latest reviewer."""
    latest = consensus.reviews[-1]
    return _row(spec, consensus.labels, consensus.unclear, latest.reviewer, latest.reviewed_at)


def reviewers_rows(spec: PipelineSpec, consensus: Consensus) -> list[ReviewRow]:
    """Return the labels of each reviewer who has given any."""
    rows = [
        _row(spec, each.labels, each.unclear, each.reviewer, each.reviewed_at) for each in consensus.reviews
    ]
    return [row for row in rows if row.summary]


def in_words(spec: PipelineSpec, labels: Labels) -> dict[str, str]:
    """Return the words for each label, in the order of the pipeline's questions."""
    return {
        name: choice.summary or choice.text
        for name, question in spec.questions.items()
        for choice in question.choices
        if labels.get(name) == choice.value
    }


def caption(spec: PipelineSpec, labels: Labels) -> str:
    """Return the words for the most specific answer among some labels, such as a grade."""
    answers = [words for name, words in in_words(spec, labels).items() if name in completing_labels(spec)]
    return answers[-1] if answers else ""


def _row(spec: PipelineSpec, labels: Labels, unclear: bool, reviewer: str, at: datetime) -> ReviewRow:
    words = in_words(spec, labels)
    summary = list(words.values())
    others = [words[name] for name in words if name not in completing_labels(spec)]
    return ReviewRow(
        unclear=unclear,
        summary=[*summary, UNCLEAR] if unclear else summary,
        caption=" · ".join(filter(None, [UNCLEAR if unclear else caption(spec, labels), *others])),
        reviewer=reviewer,
        reviewed_at=at,
        **(dict.fromkeys(LABEL_FIELDS) | {name: labels[name] for name in words}),
    )
