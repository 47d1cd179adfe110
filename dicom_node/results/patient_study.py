"""The patient and study of a source image, in a form that is valid and that a PACS files beside it."""

import re
from pathlib import Path
from typing import Any

from pydicom import Dataset
from pydicom.charset import python_encoding

from dicom_node.imaging.headers import items, text, written_date
from dicom_node.imaging.image_file import open_image
from dicom_node.results.encoding import encode

MATCHED = ["PatientName", "PatientID", "AccessionNumber", "IssuerOfPatientID"]
"""A PACS matches on these, so they are kept even where they break the standard."""
DESCRIPTIVE = {"StudyID": 16, "ReferringPhysicianName": 64, "StudyDescription": 64}
"""These are emptied instead. With the most characters that each may have."""
ISSUERS = ["IssuerOfPatientIDQualifiersSequence", "IssuerOfAccessionNumberSequence"]
ISSUER = ["LocalNamespaceEntityID", "UniversalEntityID", "UniversalEntityIDType"]

MAX_BYTES = 1024
TIME = re.compile(r"([01]\d|2[0-3])(:?[0-5]\d(:?[0-5]\d(\.\d{1,6})?)?)?", re.ASCII)
CONTROL = rb"[\x00-\x1a\x1c-\x1f\x7f]"  # But for ESC, which switches character sets.


def identity(path: Path) -> dict[str, Any]:
    """Text is kept byte for byte, since its character set may be wrong. The rest is repaired or emptied."""
    # Read anew, since a data set forgets a value's bytes once it has decoded them.
    with open_image(path) as image:
        source = image.header
    kept: dict[str, Any] = {keyword: _written(source, keyword) for keyword in [*MATCHED, *DESCRIPTIVE]}
    for keyword, limit in DESCRIPTIVE.items():
        if not _is_valid(source, keyword, kept[keyword], limit):
            kept[keyword] = b""
    if text(source, "SpecificCharacterSet"):
        declared = source.SpecificCharacterSet
        terms = [declared] if isinstance(declared, str) else list(declared)
        if _is_defined(terms) or any(re.search(rb"[^ -~]", value) for value in kept.values()):
            kept["SpecificCharacterSet"] = terms
    for keyword in ISSUERS:
        for item in items(source, keyword)[:1]:
            if issuer := {name: value for name in ISSUER if (value := _written(item, name))}:
                kept[keyword] = [encode(**issuer)]
    time, sex = text(source, "StudyTime"), text(source, "PatientSex").upper()
    return kept | {
        "StudyInstanceUID": text(source, "StudyInstanceUID"),
        "StudyDate": _date(source, "StudyDate"),
        "StudyTime": time.replace(":", "") if TIME.fullmatch(time) else "",
        "PatientBirthDate": _date(source, "PatientBirthDate"),
        "PatientSex": sex[0] if sex in ("M", "F", "O", "MALE", "FEMALE", "OTHER") else "",
    }


def _written(source: Dataset, keyword: str) -> bytes:
    value = getattr(source.get_item(keyword), "value", None)
    return value.rstrip(b"\0 ")[:MAX_BYTES] if isinstance(value, bytes) else b""


def _is_defined(terms: list[str]) -> bool:
    """PS3.3 C.12.1.1.2. The default has no term, and only sets with code extensions combine."""
    if len(terms) > 1 and not all(term.startswith("ISO 2022") for term in terms if term):
        return False
    return all(term in python_encoding and term != "ISO_IR 6" for term in terms)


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


def _date(source: Dataset, keyword: str) -> str:
    """Devices write the years 1 and 9999 for "unknown"."""
    day = written_date(source, keyword)
    return f"{day:%Y%m%d}" if day and 1000 <= day.year < 3000 else ""
