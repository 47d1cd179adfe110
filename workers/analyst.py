"""From a study's files to its assessment: the one path that tasks and `analyze` share."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydicom import Dataset, dcmread

from dicom_node.imaging import clinical
from dicom_node.imaging.frames import DecodeError, decode
from dicom_node.imaging.header import caption, captured_at, frame_count, number, text
from dicom_node.results.assessment import FrameAssessment, Still, StudyAssessment
from models.card import Bundle, BundleError, PipelineName
from models.findings import (
    NO_MODEL,
    NOTHING_ASSESSED,
    WORKING_SIZE,
    Clinical,
    NotAssessed,
    Outcome,
    Picture,
    Summary,
)

if TYPE_CHECKING:
    from models.pipeline import Pipeline

BATCH_SIZE = 8


class AssessedImage(NamedTuple):
    path: Path
    sha256: str
    frames: list[FrameAssessment]


class Analyst:
    """Holds one pipeline's model. Without a usable one, it reports every image as not assessed."""

    def __init__(self, pipeline: PipelineName, bundle_folder: Path) -> None:
        from models.pipeline import load  # Imports torch, which takes seconds.

        self.pipeline = pipeline
        self.bundle: Bundle | None = None
        self.model: Pipeline | None = None
        self.fault: str | None = None
        try:
            bundle = Bundle.open(bundle_folder, pipeline)
            self.bundle, self.model = bundle, load(bundle)
        except BundleError as error:
            self.fault = error.message

    @property
    def checksum(self) -> str:
        return self.bundle.checksum if self.bundle else NO_MODEL

    def assess(self, paths: Sequence[Path]) -> list[list[FrameAssessment]]:
        """Every frame of each file, in batches that span files, with one batch in memory at a time."""
        assessed: list[list[FrameAssessment]] = [[] for _ in paths]
        size = self.model.working_size if self.model else WORKING_SIZE
        frames = (
            (index, frame) for index, path in enumerate(paths) for frame in pictures(dcmread(path), size)
        )
        while batch := list(islice(frames, BATCH_SIZE)):
            outcomes = iter(self._outcomes([frame for _, frame in batch if isinstance(frame, Picture)]))
            for index, frame in batch:
                outcome = next(outcomes) if isinstance(frame, Picture) else frame
                assessed[index].append(FrameAssessment(decoded=isinstance(frame, Picture), outcome=outcome))
        return assessed

    def _outcomes(self, batch: list[Picture]) -> Sequence[Outcome]:
        return self.model.assess(batch) if self.model else [NotAssessed(reason=NO_MODEL)] * len(batch)

    def conclude(self, images: Sequence[AssessedImage], exported: Clinical) -> StudyAssessment:
        """`exported` values, from a laboratory, override those in the headers."""
        stills = in_capture_order(images)
        outcomes = [still.outcome for still in stills]
        known = clinical.combined(clinical.from_headers(still.header for still in stills), exported)
        summary = self.model.summarise(outcomes, known) if self.model else Summary(NOTHING_ASSESSED, outcomes)
        stills = [
            replace(still, outcome=outcome) for still, outcome in zip(stills, summary.outcomes, strict=True)
        ]
        inputs = [
            self.pipeline,
            self.checksum,
            known.model_dump_json(),
            *sorted(image.sha256 for image in images),
        ]
        input_sha256 = hashlib.sha256(" ".join(inputs).encode()).hexdigest()
        return StudyAssessment(self.pipeline, self.bundle, stills, summary, input_sha256)


def pictures(dataset: Dataset, shorter_side: int = WORKING_SIZE) -> Iterator[Picture | NotAssessed]:
    generated = text(dataset, "SyntheticData") == "YES"
    for frame in range(1, frame_count(dataset) + 1):
        try:
            yield Picture(decode(dataset, frame, shorter_side), caption(dataset), generated)
        except DecodeError as error:
            yield NotAssessed(reason=str(error))


def in_capture_order(images: Sequence[AssessedImage]) -> list[Still]:
    """By acquisition time where every image has one, then by series and instance number."""
    headers = [dcmread(image.path, stop_before_pixels=True) for image in images]
    timed = all(map(captured_at, headers))

    def order(pair: tuple[AssessedImage, Dataset]) -> tuple[str, int, int, str]:
        header = pair[1]
        numbers = number(header, "SeriesNumber"), number(header, "InstanceNumber")
        return captured_at(header) if timed else "", *numbers, text(header, "SOPInstanceUID")

    stills: list[Still] = []
    for image, header in sorted(zip(images, headers, strict=True), key=order):
        for frame, assessed in enumerate(image.frames, 1):
            stills.append(
                Still(len(stills) + 1, image.path, header, frame, assessed.decoded, assessed.outcome)
            )
    return stills
