"""Turns a study's assessment into encoded DICOM files."""

from collections.abc import Iterator

from dicom_node.results.assessment import StudyAssessment
from dicom_node.results.filing import Filing, ResultFile
from dicom_node.results.overlay.captures import overlays
from dicom_node.results.seg import segmentations
from dicom_node.results.sr.report import structured_report


def write_results(study: StudyAssessment) -> Iterator[ResultFile]:
    """One at a time, to bound memory. The report comes last: once a PACS has it, it has the rest."""
    filing = Filing(study)
    yield from segmentations(filing)
    yield from overlays(filing)
    yield structured_report(filing)
