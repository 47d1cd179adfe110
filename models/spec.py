"""A pipeline's spec tells the node all that it must know to route, report, review and export its studies.

The receiver and the console read specs, so a spec's module must not import torch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from models.codes import Code
from models.errors import ScopeNodeError
from models.findings import Finding, Outcome
from models.report_form import ReportForm

LabelValue = bool | int | str
Labels = Mapping[str, LabelValue | None]
"""Labels are given by name. None means that there is no such label, or that it is to be removed."""


class LabelError(ScopeNodeError):
    """A reviewer's labels contradict each other, or are not among a pipeline's choices."""


class SegmentDescription(NamedTuple):
    """A segment description names and colours one kind of region, in a SEG and in overlays."""

    label: str
    category: Code
    type: Code
    colour: tuple[int, int, int]
    is_lesion: bool


class Choice(NamedTuple):
    """A choice is one value that a reviewer can give a label."""

    value: LabelValue
    text: str
    key: str
    """This key of the keyboard chooses it on the review page."""
    summary: str = ""
    """These words stand for the choice where the question is not shown. They default to `text`."""


class Question(NamedTuple):
    """A question asks a reviewer for one label of an image."""

    title: str
    choices: Sequence[Choice]
    completes_review: bool = True
    """If true, an answer takes the image out of the review queue."""


def as_given(stored: Labels, given: Labels) -> Labels:
    """Take a reviewer's labels as they are, for a pipeline whose labels do not depend on each other."""
    return given


@dataclass(frozen=True, kw_only=True)
class PipelineSpec:
    """A spec describes one pipeline. docs/plug-ins.md shows how to write one."""

    title: str
    """The title names the examination, such as "Colonoscopy"."""
    body_part: str
    """Results carry this as their Body Part Examined."""
    anatomy: Code
    routing_words: str
    """A study goes to the pipeline if this regular expression matches its body part or a description."""
    routing_codes: Sequence[str] = ()
    """A study also goes to the pipeline if it has one of these anatomy or procedure codes."""

    implementation: str
    """This names the subclass of `Model` as "module:class". Only workers import it."""
    reference_bundle: Path
    """The bundle in this folder serves until the site activates another."""
    training_package: str | None = None
    """This package has the modules `plan` and `generate`, and a folder `recipes`, for `scopenode train`."""
    takes_clinical_data: bool = False
    """If true, the pipeline's studies are matched with HPV, cytology and histology results."""
    reads_indication: bool = False
    """If true, a study whose indication names a colitis other than UC is not assessed."""
    provisional: Callable[[Sequence[Outcome]], list[Outcome]] = list
    """Given an unfinished study's outcomes in capture order, this returns what a room's screen may show."""

    measurements: Mapping[str, Code] = field(default_factory=dict)
    """Each name in a finding's `measurements` has its code here. Their values run from 0 to 1."""
    traits: Mapping[str, Code] = field(default_factory=dict)
    """Each name in a finding's `traits` has its code here."""
    segments: Mapping[str, SegmentDescription] = field(default_factory=dict)
    """Each kind of region is described here."""
    biopsy_sites: Mapping[str, Code] = field(default_factory=dict)
    """Each kind of biopsy site has its code here."""
    chart_title: str | None = None
    """With a title, the console charts each image's probability in capture order."""

    questions: Mapping[str, Question]
    """Reviewers answer these, by the label's name. The model is compared with them on the first."""
    model_labels: Callable[[Outcome], Labels]
    """This gives the labels that the model's answer amounts to, which a reviewer can confirm."""
    uncertainty: Callable[[Finding], float]
    """This gives a number from 0 to 1. The most uncertain images are reviewed first."""
    reconcile_labels: Callable[[Labels, Labels], Labels] = as_given
    """Given the stored and the new labels, this returns the new ones with all that they imply."""

    report_form: ReportForm = field(default_factory=ReportForm)
    """A clinician fills this in when signing. Without items, they decide and comment only."""

    @property
    def outlines_lesions(self) -> bool:
        return any(segment.is_lesion for segment in self.segments.values())

    @property
    def main_label(self) -> str:
        return next(iter(self.questions))
