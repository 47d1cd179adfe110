"""This module takes a study from its files to its assessment, for the workers and `analyze` alike."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pydicom import Dataset

from dicom_node.clinical import records
from dicom_node.imaging.codestreams.jpeg import HardwareDecoder
from dicom_node.imaging.comparison import thumbnail
from dicom_node.imaging.frames import open_frames, read_header
from dicom_node.imaging.headers import caption, captured_at, number, text
from dicom_node.imaging.image_file import open_image
from dicom_node.imaging.indication import other_colitis, unlearnt
from dicom_node.imaging.samples import DecodeError
from dicom_node.imaging.sampling import sample
from dicom_node.results import patient_study
from dicom_node.results.assessment import FrameAssessment, Still, StudyAssessment
from dicom_node.settings.laboratory import Laboratory
from models.card import Bundle, BundleError
from models.findings import (
    BY_REVIEW,
    NO_MODEL,
    NOTHING_ASSESSED,
    WORKING_SIZE,
    Clinical,
    NotAssessed,
    Outcome,
    Picture,
    Pixels,
    Stain,
    Summary,
    declined,
)
from models.plugins import SPECS, PipelineName
lazy from models.batching import prefetch
lazy from models.model import Model, load_model
lazy from models.nvjpeg import hardware_decoder
lazy from models.runtime import Runtime

BATCH_SIZE = 64
"""So many images are assessed between two writes to the ledger."""
PICTURES_KEPT = 64
"""So many decoded pictures are kept for the overlays, which then need not decode them again."""
PICTURES_SHOWN = 6

ReviewedStains = Mapping[tuple[str, int], Stain]
"""The key is an image's checksum and a frame number."""


class AssessedImage(NamedTuple):
    """An assessed image is a file with the outcome of each frame that was analysed."""

    path: Path
    sha256: str
    frames: list[FrameAssessment]


class Analyst:
    """An analyst holds one pipeline's model. Without a usable one, it reports every image as not assessed."""

    def __init__(
        self,
        pipeline: PipelineName,
        bundle_folder: Path,
        video_sample_rate: float = 1,
        runtime: Runtime | None = None,
    ) -> None:
        self.runtime = runtime or Runtime.create()
        self.hardware_decoder: HardwareDecoder | None = hardware_decoder(self.runtime)
        self.precision = self.runtime.precision_name
        self.pipeline = pipeline
        self.video_sample_rate = video_sample_rate
        self.bundle: Bundle | None = None
        self.model: Model | None = None
        self.fault: str | None = None
        self._recent = deque[tuple[tuple[Path, int], Pixels]](maxlen=PICTURES_KEPT)
        try:
            bundle = Bundle.open(bundle_folder, pipeline)
            self.model = load_model(bundle, self.runtime)
            self.bundle = bundle
        except BundleError as error:
            self.fault = str(error)

    @property
    def checksum(self) -> str:
        return self.bundle.checksum if self.bundle else NO_MODEL

    def assess(
        self, paths: Sequence[Path], progress: Callable[[], None] = lambda: None
    ) -> list[list[FrameAssessment]]:
        """Assess the sampled frames of each file.

        The next are decoded while the model works, and few are held at once.
        """
        size = self.model.working_size if self.model else WORKING_SIZE
        places: list[tuple[int, int, bool]] = []
        thumbnails: dict[int, str | None] = {}

        def start_decoding(path: Path) -> Iterator[tuple[int, Picture | NotAssessed]]:
            """Start on a file by decoding its first frame, which is all that a still has."""
            frames = pictures(path, size, self.video_sample_rate, self.hardware_decoder)
            return chain([next(frames)], frames)

        def start(path: Path) -> Future[Iterator[tuple[int, Picture | NotAssessed]]]:
            return self.runtime.decoder_pool.submit(start_decoding, path)

        def decoded() -> Iterator[Picture | NotAssessed]:
            for index, frames in enumerate(prefetch(start, paths, self.runtime.decoders)):
                for frame, picture in frames:
                    progress()
                    if index not in thumbnails:
                        thumbnails[index] = (
                            thumbnail(picture.pixels) if isinstance(picture, Picture) else None
                        )
                    places.append((index, frame, isinstance(picture, Picture)))
                    if (
                        isinstance(picture, Picture) and size == WORKING_SIZE
                    ):  # Overlays decode at this size too.
                        self._recent.append(((paths[index], frame), picture.pixels))
                    yield picture

        outcomes = self._outcomes(decoded())
        assessed: list[list[FrameAssessment]] = [[] for _ in paths]
        for (index, frame, was_decoded), outcome in zip(places, outcomes, strict=True):
            assessed[index].append(
                FrameAssessment(
                    frame=frame, decoded=was_decoded, outcome=outcome, thumbnail=thumbnails.pop(index, None)
                )
            )
        return assessed

    def _outcomes(self, frames: Iterator[Picture | NotAssessed]) -> list[Outcome]:
        if self.model:
            return self.model.assess(frames)
        return [NotAssessed(reason=NO_MODEL) if isinstance(each, Picture) else each for each in frames]

    def conclude(
        self,
        images: Sequence[AssessedImage],
        exported: Clinical,
        filed_under: bytes | None = None,
        reviewed: ReviewedStains | None = None,
        progress: Callable[[], None] = lambda: None,
        laboratory: Laboratory = records.DEFAULTS,
        ordered_indication: str = "",
    ) -> StudyAssessment:
        """Answer for a study. A laboratory's `exported` values override those in the headers.

        `filed_under` holds the encoded patient and study attributes, where the first image's do not count.
        """
        stills = in_capture_order(images)
        patient = patient_study.as_dataset(filed_under) if filed_under else None
        stated = records.read_headers((still.header for still in stills), patient, laboratory)
        known = records.combined(stated.record.inputs, exported)
        checksums = {image.path: image.sha256 for image in images}
        places = enumerate((checksums[still.path], still.frame) for still in stills)
        stains = {index: reviewed[place] for index, place in places if reviewed and place in reviewed}
        headers = [still.header for still in stills]
        spec = SPECS[self.pipeline]
        other_disease = other_colitis(headers, ordered_indication) if spec.reads_indication else None
        summary = self._summarise(stills, known, stains, other_disease, progress)
        if stated.not_understood and spec.takes_clinical_data:
            note = f"Not understood in the images' headers, and not used: {'; '.join(stated.not_understood)}."
            summary = summary.with_changes(details=[*summary.details, note])
        stills = [
            replace(still, outcome=outcome) for still, outcome in zip(stills, summary.outcomes, strict=True)
        ]
        inputs = [
            self.pipeline,
            self.checksum,
            known.model_dump_json(),
            *([other_disease] if other_disease else []),
            *sorted(f"{image.sha256} {[each.frame for each in image.frames]}" for image in images),
            *sorted(f"{image.sha256} crashed" for image in images if image.frames[0].crashed),
            *(
                f"{index} {outcome.traits['stain']}"
                for index, outcome in enumerate(summary.outcomes)
                if outcome.traits.get("stain_basis") == BY_REVIEW
            ),
        ]
        input_sha256 = hashlib.sha256(" ".join(inputs).encode()).hexdigest()
        return self._with_pixels(
            StudyAssessment(
                self.pipeline, self.bundle, stills, summary, input_sha256, known, patient_study=filed_under
            )
        )

    def _with_pixels(self, study: StudyAssessment) -> StudyAssessment:
        """Give the stills that overlays are sure to show their pixels, if those are still at hand."""
        kept = dict(self._recent.copy())  # Another study may be adding to it.
        shown = {still.position for still, _ in study.most_affected[:PICTURES_SHOWN]}
        stills = [
            replace(still, pixels=kept.get((still.path, still.frame))) if still.position in shown else still
            for still in study.stills
        ]
        return replace(study, stills=stills)

    def _summarise(
        self,
        stills: Sequence[Still],
        clinical: Clinical,
        stains: Mapping[int, Stain],
        other_disease: str | None,
        progress: Callable[[], None],
    ) -> Summary:
        outcomes = [still.outcome for still in stills]
        if not (model := self.model):
            return Summary(NOTHING_ASSESSED, outcomes)
        if other_disease:
            reason = unlearnt(other_disease)
            return Summary(
                f"Not assessed: {reason}. This does not exclude disease.", declined(outcomes, reason)
            )

        def picture_at(index: int) -> Picture | NotAssessed:
            progress()
            still = stills[index]
            if isinstance(still.outcome, NotAssessed) and not still.decoded:
                return still.outcome
            with open_frames(still.path) as frames:
                return _picture(frames.header, frames.decode(still.frame, model.working_size))

        return model.summarise(model.reconsider(outcomes, picture_at, stains), clinical)


def pictures(
    path: Path, shorter_side: int, per_second: float, hardware_decoder: HardwareDecoder | None = None
) -> Iterator[tuple[int, Picture | NotAssessed]]:
    """Yield the frames of a file that are to be analysed, with their numbers."""
    with open_frames(path, hardware_decoder) as frames:
        for frame, pixels in sample(frames, shorter_side, per_second):
            if isinstance(pixels, DecodeError):
                yield frame, NotAssessed(reason=str(pixels))
            else:
                yield frame, _picture(frames.header, pixels)


def _picture(header: Dataset, pixels: Pixels) -> Picture:
    return Picture(pixels, caption(header), text(header, "SyntheticData") == "YES")


def in_capture_order(images: Sequence[AssessedImage]) -> list[Still]:
    """Sort frames by acquisition time where every image has one, then by series and instance number."""
    headers = list(map(_header, images))
    timed = all(map(captured_at, headers))

    def order(pair: tuple[AssessedImage, Dataset]) -> tuple[str, int, int, str]:
        header = pair[1]
        numbers = number(header, "SeriesNumber"), number(header, "InstanceNumber")
        return captured_at(header) if timed else "", *numbers, text(header, "SOPInstanceUID")

    stills: list[Still] = []
    for image, header in sorted(zip(images, headers, strict=True), key=order):
        for assessed in image.frames:
            stills.append(
                Still(len(stills) + 1, image.path, header, assessed.frame, assessed.decoded, assessed.outcome)
            )
    return stills


def _header(image: AssessedImage) -> Dataset:
    """Read a header, and keep away from the pixels of an image that crashes their decoder."""
    if not image.frames[0].crashed:
        return read_header(image.path)
    with open_image(image.path) as file:
        return file.header
