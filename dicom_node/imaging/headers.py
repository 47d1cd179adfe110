"""This module reads attributes from an image's header, and tolerates malformed values."""

import re
from dataclasses import dataclass
from datetime import date
from functools import cache
from typing import Any, Self

from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.multival import ConstrainedList
from pydicom.tag import Tag

from dicom_node.imaging.identity import Identity

MANUFACTURER = "ScopeNode"
MAX_FRAMES = 1_000_000
MAX_UID_LENGTH = 128
"""The standard allows 64 characters, but devices write more, and a PACS files their studies all the same."""

IMAGE_CLASSES = {
    uid.VLEndoscopicImageStorage,
    uid.VLPhotographicImageStorage,
    uid.VideoEndoscopicImageStorage,
    uid.VideoPhotographicImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
}

DEVICE = ["Manufacturer", "ManufacturerModelName", "StationName"]
TEXT_VRS = {"CS", "DA", "DT", "IS", "LO", "PN", "SH", "TM", "UI"}
PLAIN_ASCII = re.compile(rb"[ -<>-\[\]-}]*\0?")
"""Bytes that match hold one value, and read the same in every character set."""
CAPTIONS = [
    "ImageComments",
    "AcquisitionContextSequence",
    "ContrastBolusAgentSequence",
    "ContrastBolusAgent",
    "SeriesDescription",
]


class HeaderError(ValueError):
    """The image cannot be filed. The message holds no patient data."""


@dataclass(frozen=True)
class Header:
    """A header holds the attributes by which the ledger files an image."""

    study_uid: str
    series_uid: str
    sop_class_uid: str
    sop_instance_uid: str
    identity: Identity
    device: str
    pixel_sha256: str

    @classmethod
    def of(cls, dataset: Dataset, pixel_sha256: str) -> Self:
        """Read them from a data set. A missing or malformed UID raises HeaderError."""
        return cls(
            study_uid=required_uid(dataset, "StudyInstanceUID"),
            series_uid=required_uid(dataset, "SeriesInstanceUID"),
            sop_class_uid=required_uid(dataset, "SOPClassUID"),
            sop_instance_uid=required_uid(dataset, "SOPInstanceUID"),
            identity=identity_of(dataset),
            device=device_of(dataset),
            pixel_sha256=pixel_sha256,
        )


def device_of(dataset: Dataset) -> str:
    """Return the manufacturer, model and station that an image states."""
    return " ".join(filter(None, (text(dataset, keyword) for keyword in DEVICE)))


def identity_of(dataset: Dataset) -> Identity:
    """Return the patient and the accession number that an image states."""
    qualifiers = items(dataset, "IssuerOfPatientIDQualifiersSequence")
    return Identity(
        patient_id=text(dataset, "PatientID"),
        issuer=text(dataset, "IssuerOfPatientID"),
        universal_issuer=text(qualifiers[0], "UniversalEntityID") if qualifiers else "",
        name=text(dataset, "PatientName"),
        birth_date=dicom_date(dataset, "PatientBirthDate"),
        sex=patient_sex(dataset),
        accession_number=text(dataset, "AccessionNumber"),
    )


def reason_to_ignore(dataset: Dataset) -> str | None:
    """Return why an object is not analysed, or None if it is an image to analyse."""
    if text(dataset, "Manufacturer") == MANUFACTURER:
        return "it is one of ScopeNode's own results"
    sop_class = uid.UID(required_uid(dataset, "SOPClassUID"))
    return None if sop_class in IMAGE_CLASSES else f"{sop_class.name} is not analysed"


def required_uid(dataset: Dataset, keyword: str) -> str:
    """Return a UID, or raise HeaderError if it is missing or malformed."""
    value = text(dataset, keyword)
    if len(value) > MAX_UID_LENGTH or not re.fullmatch(r"[!-~]+", value):
        raise HeaderError(f"{keyword} is missing or malformed")
    return value


def text(dataset: Dataset, keyword: str) -> str:
    """Return an attribute as one printable line. A sequence gives the values of its items."""
    element = dataset.get_item(_tag(keyword), keep_deferred=True)
    if element is None:
        return ""
    if isinstance(element, RawDataElement) and element.VR in TEXT_VRS:
        encoded = element.value or b""
        if PLAIN_ASCII.fullmatch(encoded):  # This is ten times faster than pydicom's conversion.
            return " ".join(encoded.decode().rstrip("\0").split())
    joined = " ".join(_leaves(_value(dataset, keyword)))
    printable = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", joined)
    return " ".join(printable.split())


def texts(dataset: Dataset, keyword: str) -> list[str]:
    """List an attribute's values one by one, with those within a sequence."""
    return [" ".join(each.split()) for each in _leaves(_value(dataset, keyword))]


def number(dataset: Dataset, keyword: str, default: int = 0) -> int:
    """Return the whole number with which an attribute starts, or else the default."""
    found = re.match(r"\+?\d{1,12}", text(dataset, keyword))
    return int(found[0]) if found else default


def items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Return the items of a sequence, or none if it is absent or malformed."""
    value = _value(dataset, keyword)
    return [item for item in value if isinstance(item, Dataset)] if isinstance(value, ConstrainedList) else []


def written_date(dataset: Dataset, keyword: str) -> date | None:
    """Return a date that is written as year, month, day. Any other order is ambiguous, and gives None."""
    try:
        return date.fromisoformat(re.sub(r"[./]", "-", text(dataset, keyword)))
    except ValueError:
        return None


def dicom_date(dataset: Dataset, keyword: str) -> str:
    """Return a date as YYYYMMDD, or nothing. Devices write the years 1 and 9999 for "unknown"."""
    day = written_date(dataset, keyword)
    return f"{day:%Y%m%d}" if day and 1000 <= day.year < 3000 else ""


def patient_sex(dataset: Dataset) -> str:
    """Return M, F, O or nothing."""
    sex = text(dataset, "PatientSex").upper()
    return sex[0] if sex in ("M", "F", "O", "MALE", "FEMALE", "OTHER") else ""


def frame_count(dataset: Dataset) -> int:
    """Return Number of Frames. An image past the limit counts as one frame, which is then not decoded."""
    frames = number(dataset, "NumberOfFrames")
    return frames if 0 < frames <= MAX_FRAMES else 1


def caption(dataset: Dataset) -> str:
    """Return what was written about the image, a line for each attribute, the most specific first."""
    return "\n".join(filter(None, (text(dataset, keyword) for keyword in CAPTIONS)))


def captured_at(dataset: Dataset) -> str:
    """Return the date and time of capture as digits that sort, or an empty string."""
    for keywords in (
        ["AcquisitionDateTime"],
        ["AcquisitionDate", "AcquisitionTime"],
        ["ContentDate", "ContentTime"],
    ):
        if text(dataset, keywords[-1]):
            return re.sub(r"[^\d.]", "", "".join(text(dataset, keyword) for keyword in keywords))
    return ""


_tag = cache(Tag)


def _value(dataset: Dataset, key: str | int) -> Any:
    try:
        return dataset[key].value
    except Exception:  # It is absent or malformed, and pydicom has no one error for the latter.
        return None


def _leaves(value: Any) -> list[str]:
    """Flatten a value, with any sequences in it, into a list of strings."""
    if isinstance(value, Dataset):
        value = [_value(value, tag) for tag in sorted(value.keys())]
    if isinstance(value, list | ConstrainedList):
        return [leaf for each in value for leaf in _leaves(each)]
    return [] if value is None or isinstance(value, bytes) else [str(value)]


def dataset(**attributes: Any) -> Dataset:
    """Build a data set from attributes that are given by keyword."""
    result = Dataset()
    for keyword, value in attributes.items():
        setattr(result, keyword, value)
    return result
