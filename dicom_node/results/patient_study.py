"""The patient and study attributes of a source image, in a valid form that a PACS files beside it."""

import re
from io import BytesIO
from pathlib import Path
from typing import Any

from pydicom import Dataset
from pydicom.filereader import read_dataset

from dicom_node.imaging.headers import dicom_date, items, patient_sex, text
from dicom_node.imaging.identity import Identity
from dicom_node.imaging.image_file import open_image
from dicom_node.results.character_sets import is_defined, to_utf8
from dicom_node.results.encoding import encode

MATCHED = ["PatientName", "PatientID", "AccessionNumber", "IssuerOfPatientID"]
"""A PACS matches on these, so they are kept even where they break the standard."""
DESCRIPTIVE = {"StudyID": 16, "ReferringPhysicianName": 64, "StudyDescription": 64}
"""These are emptied instead. With the most characters that each may have."""
ISSUERS = ["IssuerOfPatientIDQualifiersSequence", "IssuerOfAccessionNumberSequence"]
ISSUER = ["LocalNamespaceEntityID", "UniversalEntityID", "UniversalEntityIDType"]
IDENTITY_KEYWORDS = {
    "issuer": ["IssuerOfPatientID"],
    "universal_issuer": ["IssuerOfPatientIDQualifiersSequence"],
    "name": ["PatientName"],
    "birth_date": ["PatientBirthDate"],
    "sex": ["PatientSex"],
    "accession_number": ["AccessionNumber", "IssuerOfAccessionNumberSequence"],
}

MAX_BYTES = 1024
TIME = re.compile(r"([01]\d|2[0-3])(:?[0-5]\d(:?[0-5]\d(\.\d{1,6})?)?)?", re.ASCII)
CONTROL = rb"[\x00-\x1a\x1c-\x1f\x7f]"  # But for ESC, which switches character sets.


def read(path: Path) -> bytes:
    """Return a file's attributes, encoded as Explicit VR Little Endian, as the ledger keeps them."""
    # Read anew, since a data set forgets a value's bytes once it has decoded them.
    with open_image(path) as image:
        return encode(**_attributes(image.header))


def as_dataset(encoded: bytes) -> Dataset:
    return read_dataset(BytesIO(encoded), is_implicit_VR=False, is_little_endian=True)


def as_keywords(encoded: bytes) -> dict[str, Any]:
    """Return the attributes as `encode` takes them."""
    return _attributes(as_dataset(encoded))


def completed(later: bytes, stated: Identity, whole: Identity, earlier: bytes) -> bytes:
    """Take from `earlier` the attributes that `whole` has and `stated` lacks."""
    new = as_keywords(later)
    old = as_keywords(earlier)
    lacking = [
        name for field in stated.differences(whole) for name in IDENTITY_KEYWORDS[field] if name in old
    ]
    is_plain = all(getattr(whole, field).isascii() for field in stated.differences(whole))
    if not is_plain and new.get("SpecificCharacterSet") != old.get("SpecificCharacterSet"):
        new = to_utf8(new) or new
        old = to_utf8(old) or old
    return encode(**new | {name: old[name] for name in lacking})


def _attributes(source: Dataset) -> dict[str, Any]:
    """Text is kept byte for byte, since its character set may be wrong. The rest is repaired or emptied."""
    kept: dict[str, Any] = {keyword: _written(source, keyword) for keyword in [*MATCHED, *DESCRIPTIVE]}
    for keyword, limit in DESCRIPTIVE.items():
        if not _is_valid(source, keyword, kept[keyword], limit):
            kept[keyword] = b""
    if text(source, "SpecificCharacterSet"):
        declared = source.SpecificCharacterSet
        terms = [declared] if isinstance(declared, str) else list(declared)
        if is_defined(terms) or any(re.search(rb"[^ -~]", value) for value in kept.values()):
            kept["SpecificCharacterSet"] = terms
    for keyword in ISSUERS:
        for item in items(source, keyword)[:1]:
            if issuer := {name: value for name in ISSUER if (value := _written(item, name))}:
                kept[keyword] = [issuer]
    time = text(source, "StudyTime")
    return kept | {
        "StudyInstanceUID": text(source, "StudyInstanceUID"),
        "StudyDate": dicom_date(source, "StudyDate"),
        "StudyTime": time.replace(":", "") if TIME.fullmatch(time) else "",
        "PatientBirthDate": dicom_date(source, "PatientBirthDate"),
        "PatientSex": patient_sex(source),
    }


def _written(source: Dataset, keyword: str) -> bytes:
    value = getattr(source.get_item(keyword, keep_deferred=True), "value", None)
    return value.rstrip(b"\0 ")[:MAX_BYTES] if isinstance(value, bytes) else b""


def _is_valid(source: Dataset, keyword: str, written: bytes, limit: int) -> bool:
    """One value without control characters, and no longer in any of a name's three forms than allowed."""
    words = text(source, keyword)
    forms = words.split("=", 2) if keyword.endswith("Name") else [words]
    return (
        not re.search(CONTROL, written)
        and (not words or source[keyword].VM == 1)
        and all(len(form) <= limit for form in forms)
        and (not keyword.endswith("Name") or all(form.count("^") < 5 and "=" not in form for form in forms))
    )
