"""The API takes and shows the labels that the installed pipelines' specs ask for."""

from typing import Any, Literal

from pydantic import ConfigDict, create_model

from dicom_node.console.api import Answer, Body, Time
from dicom_node.ledger.review.reviews import UNCLEAR
from dicom_node.ledger.tables import Review
from models.plugins import SPECS
from models.spec import LabelValue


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
    unclear=(bool, False),
    **LABEL_FIELDS,
)


class ReviewRow(Answer):
    """A review has each label under its name, such as `uc`, `mayo`, `location` or `stain`, or null."""

    model_config = ConfigDict(extra="allow")

    unclear: bool
    summary: list[str]
    """These are the labels in words."""
    reviewer: str
    reviewed_at: Time


def review_row(review: Review, pipeline: str) -> ReviewRow:
    questions = SPECS[pipeline].questions if pipeline in SPECS else {}
    summary = [
        choice.summary or choice.text
        for name, question in questions.items()
        for choice in question.choices
        if review.labels.get(name) == choice.value
    ]
    return ReviewRow(
        unclear=review.unclear,
        summary=[*summary, UNCLEAR] if review.unclear else summary,
        reviewer=review.reviewer,
        reviewed_at=review.reviewed_at,
        **(dict.fromkeys(LABEL_FIELDS) | review.labels),
    )
