"""This module turns a study's assessment into encoded DICOM files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import highdicom as hd

from dicom_node.imaging.frames import read_header
from dicom_node.imaging.headers import number
from dicom_node.results import seg, terms
from dicom_node.results.assessment import FrameAssessment, StudyAssessment
from dicom_node.results.encoder import FORMATS, PLACEHOLDER_UID, PLACEHOLDERS, ResultEncoder, ResultFile
from dicom_node.results.overlay.captures import overlays
from dicom_node.results.pdf import encapsulated_pdf
from dicom_node.results.sr.report import structured_report
from models.findings import Finding, Region


def write_results(study: StudyAssessment) -> Iterator[ResultFile]:
    """Write a study's results one at a time, which bounds memory.

    The report comes last, so that a PACS which has it also has the rest.
    """
    encoder = ResultEncoder(study)
    yield from seg.segmentations(encoder)
    tiles = yield from overlays(encoder)
    yield encapsulated_pdf(encoder, tiles)
    yield structured_report(encoder)


def lesions(frames: Sequence[FrameAssessment]) -> list[Region]:
    """Return the regions that are sure to get a SEG. Mere evidence gets one only in the worst images."""
    outcomes = [frame.outcome for frame in frames]
    found = [outcome.region for outcome in outcomes if isinstance(outcome, Finding) and outcome.region]
    return [region for region in found if terms.SEGMENTS[region.kind].is_lesion]


def prepare_image(path: Path, frames: Sequence[FrameAssessment]) -> None:
    """Build and cache the part of a study's results that depends on one image alone: its lesions' masks."""
    header = read_header(path)
    for region in lesions(frames)[: seg.CACHED_MASKS]:
        seg.encoded_mask(region, number(header, "Rows"), number(header, "Columns"))


def load_standard() -> None:
    """Make highdicom load its tables of the standard, which delays the first object that it builds."""
    modality, sop_class, _ = FORMATS["SR"]
    hd.SOPClass(PLACEHOLDER_UID, sop_class_uid=sop_class, modality=modality, **PLACEHOLDERS)
