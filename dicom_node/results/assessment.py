"""All that is known of a study when its results are written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, TypeAdapter
from pydicom import Dataset

from dicom_node.clinical.alerts import alerts
from dicom_node.imaging.headers import frame_count, number
from dicom_node.results.codes import DISCLAIMER, NOT_VALIDATED
from models.card import Bundle
from models.findings import Clinical, Finding, Outcome, Pixels, Summary
from models.plugins import SPECS, PipelineName


class FrameAssessment(BaseModel):
    frame: int = 1
    decoded: bool
    outcome: Outcome
    thumbnail: str | None = None
    """Of an image's first frame, by which the image is recognised if it comes again after the purge."""
    crashed: bool = False
    """The image was given up, since it kept crashing the worker."""


FRAMES = TypeAdapter(list[FrameAssessment])
"""An image's frames, or those sampled from a clip, to and from the JSON that the ledger keeps."""


@dataclass(frozen=True)
class Still:
    """One frame of a source image."""

    position: int
    """In the study's capture order, from 1."""
    path: Path
    header: Dataset
    frame: int
    decoded: bool
    outcome: Outcome
    pixels: Pixels | None = None
    """As the model saw it, if still at hand, which spares the overlay a second decoding."""

    @property
    def finding(self) -> Finding | None:
        return self.outcome if isinstance(self.outcome, Finding) else None

    @property
    def frame_reference(self) -> int | None:
        """DICOM forbids a frame number in a reference to a single-frame image."""
        return self.frame if frame_count(self.header) > 1 else None

    @property
    def name(self) -> str:
        """Tells a reader where to find it in a viewer."""
        places = {
            "series": number(self.header, "SeriesNumber"),
            "instance": number(self.header, "InstanceNumber"),
            "frame": self.frame_reference,
        }
        place = ", ".join(f"{name} {value}" for name, value in places.items() if value)
        return f"Image {self.position} ({place})" if place else f"Image {self.position}"


@dataclass(frozen=True)
class StudyAssessment:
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
    """The encoded attributes under which the results are filed. By default, those of the first still."""
    first_versions: Mapping[str, int] = field(default_factory=dict)
    """The version that first had each SEG of the last report, by the SEG's `content_sha256`."""
    is_withdrawal: bool = False
    """It has no stills, and only says that the earlier reports no longer hold."""

    @property
    def model(self) -> tuple[str, str]:
        """Name and version."""
        return (self.bundle.card.name, self.bundle.card.version) if self.bundle else ("no model", "none")

    @property
    def findings(self) -> list[tuple[Still, Finding]]:
        return [(still, still.finding) for still in self.stills if still.finding]

    @property
    def disclaimer(self) -> str:
        return DISCLAIMER if self.validated else f"{NOT_VALIDATED} {DISCLAIMER}"

    @property
    def limits(self) -> tuple[str, ...]:
        return self.bundle.card.limits if self.bundle else ()

    @property
    def alerts(self) -> list[str]:
        return alerts(self.clinical) if SPECS[self.pipeline].takes_clinical_data else []

    @property
    def statement(self) -> str:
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
