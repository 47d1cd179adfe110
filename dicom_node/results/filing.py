"""Gives each result its UIDs and its source's patient and study, so that the PACS files it there."""

import uuid
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydicom import uid

from dicom_node import __version__
from dicom_node.imaging.headers import MANUFACTURER
from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.codes import RESEARCH_USE
from dicom_node.results.encoding import dicom_file
from dicom_node.results.patient_study import identity

NAMESPACE = uuid.UUID("6f1d3c0e-5b7a-4c57-9d0b-2a8e4f61c9b3")

Kind = Literal["SR", "SEG", "overlay", "rejection"]
FORMATS: dict[Kind, tuple[str, uid.UID, uid.UID]] = {
    "SR": ("SR", uid.ComprehensiveSRStorage, uid.ExplicitVRLittleEndian),
    "SEG": ("SEG", uid.SegmentationStorage, uid.RLELossless),
    "overlay": ("OT", uid.SecondaryCaptureImageStorage, uid.JPEGBaseline8Bit),
    "rejection": ("KO", uid.KeyObjectSelectionDocumentStorage, uid.ExplicitVRLittleEndian),
}
"""Modality, SOP class and transfer syntax."""


@dataclass(frozen=True)
class ResultFile:
    kind: Kind
    name: str
    series_uid: str
    sop_class_uid: str
    sop_instance_uid: str
    content: bytes


def derived_uid(*parts: object) -> str:
    return f"2.25.{uuid.uuid5(NAMESPACE, repr(parts)).int}"


class Filing:
    def __init__(self, study: StudyAssessment) -> None:
        self.study = study
        now = datetime.now().astimezone()
        self.shared = identity(study.withdraws or study.stills[0].path) | {
            "Manufacturer": MANUFACTURER,
            "ManufacturerModelName": study.model[0],
            "SoftwareVersions": __version__,
            "DeviceSerialNumber": study.bundle.checksum[:16] if study.bundle else "0",
        }
        for event in "InstanceCreation", "Series", "Content":
            self.shared |= {f"{event}Date": f"{now:%Y%m%d}", f"{event}Time": f"{now:%H%M%S}"}

    def uid(self, *role: object) -> str:
        """The same input gives the same UIDs, so a PACS keeps one copy of a result that is sent twice."""
        study = self.study
        return derived_uid(study.input_sha256, study.version, study.validated, __version__, *role)

    def file(self, kind: Kind, series: str, still: Still | None, **attributes: Any) -> ResultFile:
        """`still` is the first that the result shows, unless it is about the whole study."""
        modality, sop_class, syntax = FORMATS[kind]
        name = f"{kind.lower()}-image-{still.position}" if still else kind.lower()
        # OHIF lists a report's series in the order of their UIDs.
        series_uid, instance_uid = (
            f"{self.uid('series')}.{attributes['SeriesNumber']}",
            self.uid("instance", name),
        )
        use = (
            " (WITHDRAWAL)" if self.study.withdraws else "" if self.study.validated else f" ({RESEARCH_USE})"
        )
        filed = {
            "Modality": modality,
            "SOPClassUID": sop_class,
            "SOPInstanceUID": instance_uid,
            "InstanceNumber": 1,
            "SeriesInstanceUID": series_uid,
            "SeriesDescription": f"AI {series} v{self.study.version}{use}",
        }
        content = dicom_file(self.shared | filed | attributes, syntax)
        return ResultFile(kind, name, series_uid, sop_class, instance_uid, content)
