"""This module gives each result its UIDs and its source's patient and study, and encodes it.

highdicom builds each object for an anonymous patient, since it refuses or alters headers that devices
really write, and quotes names in its warnings. `ResultEncoder.file` then puts the real attributes in.
The receiver imports this module, which therefore does not import highdicom.
"""

import hashlib
import re
import uuid
from dataclasses import dataclass
from datetime import datetime
from io import BytesIO
from typing import Any, Literal, NamedTuple

from pydicom import Dataset, FileMetaDataset, dcmwrite, uid

from dicom_node import IMPLEMENTATION_UID, IMPLEMENTATION_VERSION, __version__
from dicom_node.imaging.headers import MANUFACTURER, dataset, text
from dicom_node.results import character_sets, patient_study
from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.prototypes import derived, merged, prototype
from dicom_node.results.terms import RESEARCH_USE

NAMESPACE = uuid.UUID("6f1d3c0e-5b7a-4c57-9d0b-2a8e4f61c9b3")

PLACEHOLDER_UID = "2.25.0"
PLACEHOLDERS: dict[str, Any] = {
    "series_instance_uid": PLACEHOLDER_UID,
    "series_number": 1,
    "sop_instance_uid": PLACEHOLDER_UID,
    "instance_number": 1,
    "manufacturer": MANUFACTURER,
}
"""Every constructor of highdicom demands these arguments. `ResultEncoder.file` sets the real values."""
ANONYMOUS_KEYWORDS = [
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
    "StudyID",
    "StudyDate",
    "StudyTime",
]

ResultKind = Literal["SR", "SEG", "overlay", "PDF", "rejection"]


class Format(NamedTuple):
    """A format says how one kind of result is stored and sent."""

    modality: str
    sop_class: uid.UID
    transfer_syntax: uid.UID


FORMATS: dict[ResultKind, Format] = {
    "SR": Format("SR", uid.ComprehensiveSRStorage, uid.ExplicitVRLittleEndian),
    "SEG": Format("SEG", uid.SegmentationStorage, uid.RLELossless),
    "overlay": Format("OT", uid.SecondaryCaptureImageStorage, uid.JPEGBaseline8Bit),
    "PDF": Format("DOC", uid.EncapsulatedPDFStorage, uid.ExplicitVRLittleEndian),
    "rejection": Format("KO", uid.KeyObjectSelectionDocumentStorage, uid.ExplicitVRLittleEndian),
}


@dataclass(frozen=True)
class ResultFile:
    """A result file is one encoded DICOM object, with what the ledger records of it."""

    kind: ResultKind
    name: str
    series_uid: str
    sop_class_uid: str
    sop_instance_uid: str
    content: bytes
    first_version: int
    """This version of the report was the first to have the result."""
    content_sha256: str | None
    """It is set for a result that later versions keep for as long as it says the same."""


def derived_uid(*parts: object) -> str:
    """Return a UID that is always the same for the same parts."""
    return f"2.25.{uuid.uuid5(NAMESPACE, repr(parts)).int}"


def anonymous_instance(study_uid: str, series_uid: str, sop_class_uid: str, sop_instance_uid: str) -> Dataset:
    """Return as much of an instance as highdicom needs to cite it or to derive a result from it."""
    return derived(
        _anonymous_patient(),
        StudyInstanceUID=study_uid,
        SeriesInstanceUID=series_uid,
        SOPClassUID=sop_class_uid,
        SOPInstanceUID=sop_instance_uid,
    )


@prototype
def _anonymous_patient() -> Dataset:
    return dataset(**dict.fromkeys(ANONYMOUS_KEYWORDS))


def reference(sop_class_uid: str, sop_instance_uid: str) -> Dataset:
    """Return the item by which a sequence cites an instance."""
    return derived(Dataset(), ReferencedSOPClassUID=sop_class_uid, ReferencedSOPInstanceUID=sop_instance_uid)


def instance_uids(instance: Dataset) -> tuple[str, str, str]:
    """Return the UIDs of an instance's series, of its SOP class and of itself."""
    return (
        text(instance, "SeriesInstanceUID"),
        text(instance, "SOPClassUID"),
        text(instance, "SOPInstanceUID"),
    )


def long_string(words: str) -> str:
    """Fit words from a bundle's card to the VR LO, which takes 64 characters and no backslash."""
    return " ".join(words.replace("\\", "/").split())[:64]


class ResultEncoder:
    """A result encoder puts all results of one report under the same patient, study, equipment and time."""

    def __init__(self, study: StudyAssessment) -> None:
        self.study = study
        self.patient_study = study.patient_study or patient_study.read(study.stills[0].path)
        self._attributes = patient_study.as_keywords(self.patient_study)
        self.study_uid: str = self._attributes["StudyInstanceUID"]
        self._equipment_and_time = dataset(
            ManufacturerModelName=long_string(study.model[0]),
            SoftwareVersions=__version__,
            DeviceSerialNumber=study.bundle.checksum[:16] if study.bundle else "0",
        )
        # One offset applies to all of an object's times, the study's included.
        offset = self._attributes.get("TimezoneOffsetFromUTC")
        now = datetime.now().astimezone(datetime.strptime(offset, "%z").tzinfo if offset else None)
        self.written_at = now
        self._equipment_and_time.TimezoneOffsetFromUTC = f"{now:%z}"
        for event in "InstanceCreation", "Series", "Content":
            setattr(self._equipment_and_time, f"{event}Date", f"{now:%Y%m%d}")
            setattr(self._equipment_and_time, f"{event}Time", f"{now:%H%M%S}")

    def evidence(self, instance: Dataset) -> Dataset:
        """Return an instance of this study in the form that highdicom can cite."""
        return anonymous_instance(self.study_uid, *instance_uids(instance))

    def uid(self, *role: object, content_sha256: str | None = None) -> str:
        """Derive a UID from the input, so that a PACS keeps one copy of a result that is sent twice.

        With `content_sha256`, the UID stays the same in later versions, for as long as that content does.
        """
        source = content_sha256 or self.study.input_sha256
        return derived_uid(source, self._version(content_sha256), self.study.validated, __version__, *role)

    def content_sha256(self, *parts: object) -> str:
        """Hash all that a single result says, given the parts that are particular to it."""
        study = self.study
        shared = self.patient_study, study.bundle and study.bundle.checksum, study.validated, __version__
        return hashlib.sha256(repr((shared, parts)).encode()).hexdigest()

    def file(
        self,
        kind: ResultKind,
        result: Dataset,
        title: str,
        series_number: int,
        instance_number: int = 1,
        still: Still | None = None,
        content_sha256: str | None = None,
    ) -> ResultFile:
        """Encode a result under the real patient and study, and leave `result` as it is.

        `title` goes into the Series Description. `still` is the first that the result shows, unless the
        result is about the whole study.
        """
        _, sop_class, transfer_syntax = FORMATS[kind]
        name = f"{kind.lower()}-image-{still.position}" if still else kind.lower()
        # OHIF lists a report's series in the order of their UIDs.
        series_uid = f"{self.uid('series', content_sha256=content_sha256)}.{series_number}"
        instance_uid = self.uid("instance", name, content_sha256=content_sha256)
        version = self._version(content_sha256)
        identifiers = dataset(
            SOPInstanceUID=instance_uid,
            InstanceNumber=instance_number,
            SeriesInstanceUID=series_uid,
            SeriesNumber=series_number,
            SeriesDescription=f"AI {title} v{version}{self._caveat}",
        )
        filed = merged(result, self._equipment_and_time, identifiers)
        # highdicom lists itself there, with a time of its own. For a prototype, that would be out of date.
        filed.pop("ContributingEquipmentSequence", None)
        filed, attributes = character_sets.reconcile(filed, self._attributes)
        content = _encode(merged(filed, patient_study.verbatim(attributes)), transfer_syntax)
        return ResultFile(kind, name, series_uid, sop_class, instance_uid, content, version, content_sha256)

    def _version(self, content_sha256: str | None) -> int:
        return self.study.first_versions.get(content_sha256 or "", self.study.version)

    @property
    def _caveat(self) -> str:
        if self.study.is_withdrawal:
            return " (WITHDRAWAL)"
        return "" if self.study.validated else f" ({RESEARCH_USE})"


def _encode(result: Dataset, transfer_syntax: uid.UID) -> bytes:
    result.file_meta = FileMetaDataset()
    result.file_meta.TransferSyntaxUID = transfer_syntax
    result.file_meta.ImplementationClassUID = uid.UID(IMPLEMENTATION_UID)
    result.file_meta.ImplementationVersionName = IMPLEMENTATION_VERSION
    content = BytesIO()
    dcmwrite(content, result, enforce_file_format=True)
    return content.getvalue()


def version_in(series_description: str) -> int | None:
    """Read the version from the description of one of ScopeNode's series."""
    found = re.fullmatch(r"AI .+ v(\d{1,9})( \(.+\))?", series_description)
    return int(found[1]) if found else None
