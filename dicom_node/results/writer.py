"""Turns a study's assessment into encoded DICOM files."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from typing import Literal, Self

from pydicom import Dataset, dcmwrite

from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.filing import Filing
from dicom_node.results.overlay import overlays
from dicom_node.results.report import structured_report
from dicom_node.results.segmentation import segmentation

Kind = Literal["SR", "SEG", "overlay"]


@dataclass(frozen=True)
class ResultFile:
    kind: Kind
    name: str
    series_uid: str
    sop_class_uid: str
    sop_instance_uid: str
    content: bytes

    @classmethod
    def encode(cls, kind: Kind, result: Dataset, still: Still | None = None) -> Self:
        content = BytesIO()
        dcmwrite(content, result, enforce_file_format=True)
        name = f"{kind.lower()}-image-{still.position}" if still else kind.lower()
        return cls(
            kind,
            name,
            result.SeriesInstanceUID,
            result.SOPClassUID,
            result.SOPInstanceUID,
            content.getvalue(),
        )


def write_results(study: StudyAssessment) -> Iterator[ResultFile]:
    """One at a time, to bound memory. The report comes last: once a PACS has it, it has the rest."""
    filing = Filing(study)
    for still, finding in study.findings:
        if finding.region:
            yield ResultFile.encode("SEG", segmentation(filing, still, finding.region), still)
    for shown, overlay in overlays(filing):
        yield ResultFile.encode("overlay", overlay, shown)
    yield ResultFile.encode("SR", structured_report(filing))
