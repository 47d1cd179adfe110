"""A study's assessment holds all that is known of it when its results are written."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, TypeAdapter
from pydicom import Dataset

from dicom_node.clinical.alerts import alerts
from dicom_node.imaging.headers import frame_count, number, text
from dicom_node.results.terms import NOT_CERTIFIED, NOT_VALIDATED, NOT_VERIFIED, RESEARCH_USE
from dicom_node.results.verification import Verification
from models.card import Bundle
from models.findings import Clinical, Finding, NotAssessed, Outcome, Pixels, Summary, counted
from models.plugins import SPECS, PipelineName
from models.report_form import ReportForm


class FrameAssessment(BaseModel):
    """A frame assessment is the outcome for one frame, as the ledger keeps it."""

    frame: int = 1
    decoded: bool
    outcome: Outcome
    thumbnail: str | None = None
    """A first frame has this, by which its image is recognised if it comes again after the purge."""
    crashed: bool = False
    """The image was given up, since it kept crashing the worker."""


FRAMES = TypeAdapter(list[FrameAssessment])
"""This converts an image's frames, or those sampled from a clip, to and from the ledger's JSON."""


@dataclass(frozen=True)
class Still:
    """A still is one frame of a source image, with its outcome."""

    position: int
    """The position is in the study's capture order, from 1."""
    path: Path
    header: Dataset
    frame: int
    decoded: bool
    outcome: Outcome
    pixels: Pixels | None = None
    """These are kept from the analysis if possible, which spares the overlay a second decoding."""

    @property
    def finding(self) -> Finding | None:
        return self.outcome if isinstance(self.outcome, Finding) else None

    @property
    def frame_reference(self) -> int | None:
        """Return the frame number to cite. DICOM forbids one in a reference to a single-frame image."""
        return self.frame if frame_count(self.header) > 1 else None

    @property
    def name(self) -> str:
        """Return words by which a reader finds the still in a viewer."""
        places = {
            "series": number(self.header, "SeriesNumber"),
            "instance": number(self.header, "InstanceNumber"),
            "frame": self.frame_reference,
        }
        place = ", ".join(f"{name} {value}" for name, value in places.items() if value)
        return f"Image {self.position} ({place})" if place else f"Image {self.position}"


@dataclass(frozen=True)
class StudyAssessment:
    """A study assessment is the content of one version of a report."""

    pipeline: PipelineName
    bundle: Bundle | None
    stills: list[Still]
    summary: Summary
    input_sha256: str
    clinical: Clinical = field(default_factory=Clinical)
    version: int = 1
    predecessors: Sequence[Dataset] = ()
    validated: bool = False
    """The site has validated the bundle, which lifts "research use"."""
    patient_study: bytes | None = None
    """The results are filed under these encoded attributes or, by default, under the first still's."""
    first_versions: Mapping[str, int] = field(default_factory=dict)
    """Each SEG of the last report has here, under its `content_sha256`, the version that first had it."""
    is_withdrawal: bool = False
    """It has no stills, and only says that the earlier reports no longer hold."""
    verification: Verification | None = None
    """A clinician has signed it. The statement of `summary` is then the whole headline that they saw."""

    @property
    def model(self) -> tuple[str, str]:
        """Return the bundle's name and version."""
        return (self.bundle.card.name, self.bundle.card.version) if self.bundle else ("no model", "none")

    @property
    def findings(self) -> list[tuple[Still, Finding]]:
        return [(still, still.finding) for still in self.stills if still.finding]

    @cached_property
    def endorsed_findings(self) -> list[tuple[Still, Finding]]:
        """Return the findings to draw: the model's or, in a signed report, as the clinician left them."""
        if not self.verification:
            return self.findings
        pairs = ((still, self.verification.endorsed(still.position, still.outcome)) for still in self.stills)
        return [(still, finding) for still, finding in pairs if finding]

    @property
    def most_affected(self) -> list[tuple[Still, Finding]]:
        """Return the endorsed findings, with the most severe first."""
        return sorted(self.endorsed_findings, key=lambda pair: pair[1].severity, reverse=True)

    @property
    def form(self) -> ReportForm:
        return SPECS[self.pipeline].report_form

    @property
    def institution(self) -> str:
        return text(self.stills[0].header, "InstitutionName")[:200] if self.stills else ""

    @property
    def status(self) -> str:
        """Say in a line how far a reader may rely on the report."""
        if self.is_withdrawal:
            return "WITHDRAWN"
        if self.verification:
            signed = f"Verified on {self.verification.signed_at:%Y-%m-%d %H:%M} UTC."
            return signed if self.validated else f"{signed} The model's part is for {RESEARCH_USE}."
        return f"Preliminary. {NOT_VERIFIED}" + ("" if self.validated else f" For {RESEARCH_USE}.")

    @property
    def disclaimer(self) -> str:
        sentences = [NOT_CERTIFIED] if self.verification else [NOT_CERTIFIED, NOT_VERIFIED]
        return " ".join(sentences if self.validated else [NOT_VALIDATED, *sentences])

    @property
    def small_print(self) -> list[str]:
        """Return the paragraphs that end a page: the caveats, and the model's and the report's versions."""
        version = f"Report version {self.version}."
        if self.is_withdrawal:  # No model has a part in it.
            return [version]
        return [
            " ".join([self.disclaimer, *self.limits]),
            "Model: {}, version {}. {}".format(*self.model, version),
        ]

    @property
    def gaps(self) -> list[str]:
        """Return a sentence for each reason that left images or questions unassessed."""
        reasons = Counter(
            each.outcome.reason for each in self.stills if isinstance(each.outcome, NotAssessed)
        )
        sentences = [
            f"{counted(count, 'image')} not assessed: {why}." for why, count in reasons.most_common()
        ]
        questions = self.summary.not_assessed
        for reason in dict.fromkeys(questions.values()):
            unanswered = "; ".join(question for question in questions if questions[question] == reason)
            sentences.append(f"Not assessed ({reason}): {unanswered}.")
        return sentences

    @property
    def limits(self) -> tuple[str, ...]:
        return self.bundle.card.limits if self.bundle else ()

    @property
    def alerts(self) -> list[str]:
        return alerts(self.clinical) if SPECS[self.pipeline].takes_clinical_data else []

    @property
    def statement(self) -> str:
        """Return the report's headline."""
        if not (verification := self.verification):
            return self.model_statement
        is_accepted = verification.decision == "accepted"
        said_by_model = self.form.model_entries(self.summary) if is_accepted else {}
        sentences = [
            f"{title}: {value}."
            for name, (title, value) in self.form.in_words(verification.entries).items()
            if self.form.is_main(name) and name not in said_by_model
        ]
        if is_accepted:
            # The model's words lead only where they answer the form. Elsewhere the clinician's matter more.
            accepted = self.model_statement.removeprefix(" ".join(self.alerts)).strip()
            sentences = [accepted, *sentences] if said_by_model else [*sentences, f"Model: {accepted}"]
        if SPECS[self.pipeline].outlines_lesions and not is_accepted:
            sentences += self._marks()
        sentences.append(f"{verification.name} {verification.decision} the model's result.")
        return " ".join([*self.alerts, *sentences])

    def _marks(self) -> list[str]:
        """Say which images of a signed report have outlines and biopsy sites."""
        outlined = [str(still.position) for still, finding in self.endorsed_findings if finding.region]
        sites = [
            f"{len(finding.sites)} in image {still.position}"
            for still, finding in self.endorsed_findings
            if finding.sites
        ]
        return [
            *([f"Images with an outline: {', '.join(outlined)}."] if outlined else []),
            *([f"Biopsy sites: {', '.join(sites)}."] if sites else []),
        ]

    @property
    def model_title(self) -> str:
        """Return the heading of the model's part."""
        decision = self.verification and self.verification.decision
        return f"The model's result, which the clinician {decision}" if decision else "The model's result"

    @property
    def model_statement(self) -> str:
        """Return the model's headline, with the clinical alerts before it and its gaps after it."""
        if self.verification:
            return self.summary.statement
        sentences = [*self.alerts, self.summary.statement]
        left_out = sum(still.finding is None for still in self.stills)
        if 0 < left_out < len(self.stills):
            sentences.append(f"Not assessed: {left_out} of {len(self.stills)} images.")
        frames = sum({still.path: frame_count(still.header) for still in self.stills}.values())
        if frames > len(self.stills):
            sentences.append(f"Video was sampled: {frames - len(self.stills):,} frames were not examined.")
        if self.findings and self.bundle and not self.bundle.card.training_data.real_images:
            sentences.append("This model learnt from generated images, and answers only for those.")
        return " ".join(sentences)
