"""Gives each result its UIDs and its source's patient and study, so that the PACS files it there."""

import hashlib
import re
import uuid
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydicom import uid

from dicom_node import __version__
from dicom_node.imaging.headers import MANUFACTURER
from dicom_node.results import character_sets, patient_study
from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.codes import RESEARCH_USE
from dicom_node.results.encoding import dicom_file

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
    first_version: int
    content_sha256: str | None


def derived_uid(*parts: object) -> str:
    return f"2.25.{uuid.uuid5(NAMESPACE, repr(parts)).int}"


class Filing:
    """The attributes that all results of one report share."""

    def __init__(self, study: StudyAssessment) -> None:
        self.study = study
        self.patient_study = study.patient_study or patient_study.read(study.stills[0].path)
        attributes = patient_study.as_keywords(self.patient_study)
        # The statement of a withdrawal holds a typed reason, in any script.
        attributes, self.statement = character_sets.fit(attributes, study.statement)
        self.shared = attributes | {
            "Manufacturer": MANUFACTURER,
            "ManufacturerModelName": study.model[0],
            "SoftwareVersions": __version__,
            "DeviceSerialNumber": study.bundle.checksum[:16] if study.bundle else "0",
        }
        now = datetime.now().astimezone()
        for event in "InstanceCreation", "Series", "Content":
            self.shared |= {f"{event}Date": f"{now:%Y%m%d}", f"{event}Time": f"{now:%H%M%S}"}

    def uid(self, *role: object, content_sha256: str | None = None) -> str:
        """Derive a UID from the input, so that a PACS keeps one copy of a result that is sent twice.

        With `content_sha256`, the UID stays the same in later versions, for as long as that content does.
        """
        source = content_sha256 or self.study.input_sha256
        return derived_uid(source, self._version(content_sha256), self.study.validated, __version__, *role)

    def content_sha256(self, *parts: object) -> str:
        """Hash all that a single result says, given what is particular to it."""
        study = self.study
        shared = self.patient_study, study.bundle and study.bundle.checksum, study.validated, __version__
        return hashlib.sha256(repr((shared, parts)).encode()).hexdigest()

    def file(
        self,
        kind: Kind,
        series: str,
        still: Still | None,
        content_sha256: str | None = None,
        **attributes: Any,
    ) -> ResultFile:
        """Encode one result. `still` is the first that it shows, unless it is about the whole study."""
        modality, sop_class, syntax = FORMATS[kind]
        name = f"{kind.lower()}-image-{still.position}" if still else kind.lower()
        # OHIF lists a report's series in the order of their UIDs.
        series_uid = f"{self.uid('series', content_sha256=content_sha256)}.{attributes['SeriesNumber']}"
        instance_uid = self.uid("instance", name, content_sha256=content_sha256)
        version = self._version(content_sha256)
        filed = {
            "Modality": modality,
            "SOPClassUID": sop_class,
            "SOPInstanceUID": instance_uid,
            "InstanceNumber": 1,
            "SeriesInstanceUID": series_uid,
            "SeriesDescription": f"AI {series} v{version}{self._use}",
        }
        content = dicom_file(self.shared | filed | attributes, syntax)
        return ResultFile(kind, name, series_uid, sop_class, instance_uid, content, version, content_sha256)

    def _version(self, content_sha256: str | None) -> int:
        return self.study.first_versions.get(content_sha256 or "", self.study.version)

    @property
    def _use(self) -> str:
        if self.study.is_withdrawal:
            return " (WITHDRAWAL)"
        return "" if self.study.validated else f" ({RESEARCH_USE})"


def version_in(series_description: str) -> int | None:
    """Read the version from the description of one of ScopeNode's series."""
    found = re.fullmatch(r"AI .+ v(\d{1,9})( \(.+\))?", series_description)
    return int(found[1]) if found else None
