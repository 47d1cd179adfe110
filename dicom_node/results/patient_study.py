"""This module copies a source's patient and study attributes, so that a PACS files results beside it."""

import re
from io import BytesIO
from pathlib import Path

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.filebase import DicomBytesIO
from pydicom.filereader import read_dataset
from pydicom.filewriter import write_dataset
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from dicom_node.imaging.headers import dicom_date, items, patient_sex, text
from dicom_node.imaging.identity import Identity
from dicom_node.imaging.image_file import open_image
from dicom_node.results.character_sets import Attributes, is_defined, to_utf8

MATCHING_KEYS = ["PatientName", "PatientID", "AccessionNumber", "IssuerOfPatientID"]
"""A PACS matches on these, so they are kept even where they break the standard."""
MAX_LENGTHS = {"StudyID": 16, "ReferringPhysicianName": 64, "StudyDescription": 64}
"""These attributes only describe, so they are emptied if they are malformed or have more characters."""
ISSUER_SEQUENCES = ["IssuerOfPatientIDQualifiersSequence", "IssuerOfAccessionNumberSequence"]
ISSUER_KEYWORDS = ["LocalNamespaceEntityID", "UniversalEntityID", "UniversalEntityIDType"]
IDENTITY_KEYWORDS = {
    "issuer": ["IssuerOfPatientID"],
    "universal_issuer": ["IssuerOfPatientIDQualifiersSequence"],
    "name": ["PatientName"],
    "birth_date": ["PatientBirthDate"],
    "sex": ["PatientSex"],
    "accession_number": ["AccessionNumber", "IssuerOfAccessionNumberSequence"],
}
"""Each field of an `Identity` that a correction can leave out stands in these attributes."""

MAX_BYTES = 1024
TIME = re.compile(r"([01]\d|2[0-3])(:?[0-5]\d(:?[0-5]\d(\.\d{1,6})?)?)?", re.ASCII)
UTC_OFFSET = re.compile(r"[+-](0\d|1[0-4])[0-5]\d", re.ASCII)
CONTROL = rb"[\x00-\x1a\x1c-\x1f\x7f]"  # ESC is left out, since it switches character sets.


def read(path: Path) -> bytes:
    """Return a file's attributes, encoded as Explicit VR Little Endian, as the ledger keeps them."""
    # The file is read anew, since a data set forgets a value's bytes once it has decoded them.
    with open_image(path) as image:
        return _encode(_repaired(image.header))


def as_dataset(encoded: bytes) -> Dataset:
    return read_dataset(BytesIO(encoded), is_implicit_VR=False, is_little_endian=True)


def as_keywords(encoded: bytes) -> Attributes:
    """Return the attributes by keyword, with their text still encoded."""
    return _repaired(as_dataset(encoded))


def verbatim(attributes: Attributes) -> Dataset:
    """Return a data set whose text pydicom writes byte for byte, whatever its character set says."""
    result = Dataset()
    for keyword, value in attributes.items():
        vr = dictionary_VR(keyword)
        if vr == "SQ":
            value = [verbatim(item) for item in value]
        elif isinstance(value, bytes) and vr not in CUSTOMIZABLE_CHARSET_VR:
            value = value.decode("latin-1")  # pydicom takes such a value as a string, and writes it so.
        result.add(DataElement(keyword, vr, value, validation_mode=config.IGNORE))
    return result


def completed(later: bytes, stated: Identity, whole: Identity, earlier: bytes) -> bytes:
    """Add to `later` the attributes of `earlier` that `whole` has and `stated` lacks."""
    new = as_keywords(later)
    old = as_keywords(earlier)
    lacking = stated.differences(whole)
    is_ascii = all(getattr(whole, field).isascii() for field in lacking)
    if not is_ascii and new.get("SpecificCharacterSet") != old.get("SpecificCharacterSet"):
        new = to_utf8(new) or new
        old = to_utf8(old) or old
    for field in lacking:
        new |= {keyword: old[keyword] for keyword in IDENTITY_KEYWORDS[field] if keyword in old}
    return _encode(new)


def _encode(attributes: Attributes) -> bytes:
    encoded = DicomBytesIO()
    encoded.is_implicit_VR = False
    encoded.is_little_endian = True
    write_dataset(encoded, verbatim(attributes))
    return encoded.getvalue()


def _repaired(source: Dataset) -> Attributes:
    """Keep text byte for byte, since its character set may be wrong, and repair or empty the rest."""
    kept: Attributes = {keyword: _raw_value(source, keyword) for keyword in [*MATCHING_KEYS, *MAX_LENGTHS]}
    for keyword, limit in MAX_LENGTHS.items():
        if not _is_valid(source, keyword, kept[keyword], limit):
            kept[keyword] = b""
    if text(source, "SpecificCharacterSet"):
        declared = source.SpecificCharacterSet
        terms = [declared] if isinstance(declared, str) else list(declared)
        if is_defined(terms) or any(re.search(rb"[^ -~]", value) for value in kept.values()):
            kept["SpecificCharacterSet"] = terms
    for keyword in ISSUER_SEQUENCES:
        for item in items(source, keyword)[:1]:
            if issuer := _issuer(item):
                kept[keyword] = [issuer]
    if UTC_OFFSET.fullmatch(offset := text(source, "TimezoneOffsetFromUTC")):
        kept["TimezoneOffsetFromUTC"] = offset
    time = text(source, "StudyTime")
    return kept | {
        "StudyInstanceUID": text(source, "StudyInstanceUID"),
        "StudyDate": dicom_date(source, "StudyDate"),
        "StudyTime": time.replace(":", "") if TIME.fullmatch(time) else "",
        "PatientBirthDate": dicom_date(source, "PatientBirthDate"),
        "PatientSex": patient_sex(source),
    }


def _issuer(item: Dataset) -> Attributes:
    values = {keyword: _raw_value(item, keyword) for keyword in ISSUER_KEYWORDS}
    return {keyword: value for keyword, value in values.items() if value}


def _raw_value(source: Dataset, keyword: str) -> bytes:
    value = getattr(source.get_item(keyword, keep_deferred=True), "value", None)
    return value.rstrip(b"\0 ")[:MAX_BYTES] if isinstance(value, bytes) else b""


def _is_valid(source: Dataset, keyword: str, raw_value: bytes, limit: int) -> bool:
    """Tell whether an attribute has one value at most, no control characters, and the length allowed."""
    words = text(source, keyword)
    if re.search(CONTROL, raw_value) or (words and source[keyword].VM != 1):
        return False
    if not keyword.endswith("Name"):
        return len(words) <= limit
    # A name has up to three component groups, each of up to five components (PS3.5 6.2.1).
    groups = words.split("=")
    return len(groups) <= 3 and all(len(group) <= limit and group.count("^") < 5 for group in groups)
