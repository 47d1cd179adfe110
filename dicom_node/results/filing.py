"""Gives each result its UIDs and its source's patient and study, so that the PACS files it there."""

import re
import uuid
from copy import deepcopy
from typing import Any

from pydicom import DataElement, Dataset
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement

from dicom_node import __version__
from dicom_node.imaging.header import MANUFACTURER, text, written_date
from dicom_node.results.assessment import StudyAssessment
from dicom_node.results.codes import RESEARCH_USE

NAMESPACE = uuid.UUID("6f1d3c0e-5b7a-4c57-9d0b-2a8e4f61c9b3")

REQUIRED_TEXT = ["PatientName", "PatientID", "AccessionNumber", "StudyID", "ReferringPhysicianName"]
OPTIONAL_TEXT = ["IssuerOfPatientID", "StudyDescription"]


def derived_uid(*parts: object) -> str:
    return f"2.25.{uuid.uuid5(NAMESPACE, repr(parts)).int}"


class Filing:
    def __init__(self, study: StudyAssessment) -> None:
        self.study = study
        self.identity = identity(study.stills[0].header)

    def uid(self, *role: object) -> str:
        """The same input gives the same UIDs, so a PACS keeps one copy of a result that is sent twice."""
        study = self.study
        return derived_uid(study.input_sha256, study.version, study.validated, __version__, *role)

    def arguments(self, series: str, series_number: int, instance_number: int = 1) -> dict[str, Any]:
        """What all of highdicom's constructors take."""
        use = "" if self.study.validated else f" ({RESEARCH_USE})"
        return {
            "series_instance_uid": self.uid("series", series),
            "series_number": series_number,
            "series_description": f"AI {series} v{self.study.version}{use}",
            "sop_instance_uid": self.uid("instance", series, instance_number),
            "instance_number": instance_number,
            "manufacturer": MANUFACTURER,
            "manufacturer_model_name": self.study.model[0],
            "software_versions": __version__,
            "device_serial_number": self.study.bundle.checksum[:16] if self.study.bundle else "0",
        }

    def file(self, result: Dataset) -> Dataset:
        result.update(deepcopy(self.identity))
        result.SeriesDate, result.SeriesTime = result.ContentDate, result.ContentTime
        return result


def identity(source: Dataset) -> Dataset:
    """Names and IDs byte for byte, since their character set may be wrong. The rest is repaired."""
    kept = Dataset()
    for keyword in REQUIRED_TEXT + OPTIONAL_TEXT:
        element = source.get_item(keyword)
        if element is not None and element.value:
            value = element.value.rstrip(b"\0 ") if isinstance(element, RawDataElement) else element.value
            kept.add(DataElement(keyword, dictionary_VR(keyword), value))
        elif keyword in REQUIRED_TEXT:
            setattr(kept, keyword, "")
    if text(source, "SpecificCharacterSet"):
        kept.SpecificCharacterSet = source.SpecificCharacterSet
    kept.StudyInstanceUID = text(source, "StudyInstanceUID")
    for keyword in "PatientBirthDate", "StudyDate":
        day = written_date(source, keyword)
        setattr(kept, keyword, day.isoformat().replace("-", "") if day else "")
    time = text(source, "StudyTime").replace(":", "")
    kept.StudyTime = time if re.fullmatch(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?", time) else ""
    sex = text(source, "PatientSex").upper()
    kept.PatientSex = sex[0] if sex in ("M", "F", "O", "MALE", "FEMALE", "OTHER") else ""
    return kept
