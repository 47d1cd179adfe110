"""This module recognises the tests of the cervix among a laboratory's observations."""

import re

from dicom_node.clinical import hpv
from dicom_node.clinical.headings import HPV_PREFIX
from dicom_node.clinical.spreadsheet import simplified
from dicom_node.network.hl7.message import Segment
from dicom_node.settings.laboratory import Laboratory

_HPV_CODES = {
    hpv.ANY_TYPE: ["30167-1", "59420-0", "69002-4", "77379-6", "82675-0", "104132-6"],
    hpv.OTHER_TYPES: ["71431-1"],
    hpv.GENOTYPE_LIST: ["11083-3"],
    "16": ["59263-4", "77399-4", "82456-5"],
    "18": ["59264-2", "77400-0"],
    "31": ["95539-3"],
    "18/45": ["75694-0"],
    "16/18/45": ["82354-2"],
    "31/33/52/58": ["104170-6"],
    "16/18/31/33/35/45/51/52/56": ["21440-3"],
}
SUMMARIES = ["19762-4", "19766-5", "33717-0", "47527-7", "47528-5"]
"""A general category or a whole report is read only if no observation gives the interpretation."""
LOINC = {
    **{code: HPV_PREFIX + types for types, codes in _HPV_CODES.items() for code in codes},
    **dict.fromkeys(["10524-7", "18500-9", "19765-7", *SUMMARIES], "cytology"),
    "65753-6": "histology",
}
FINAL_DIAGNOSIS = "22637-3"
"""Pathologists use this code for any organ, so it counts only for a specimen of the cervix."""
CERVIX = re.compile(r"\b((endo|ecto)?cervix|cvx|71252005|cervical (biopsy|punch))\b", re.IGNORECASE)
NAMES = {
    "cytology": r"(cervi(cal|x)(cytology|smear)|pap(smear|test))(result)?",
    "histology": r"cervi(cal|x)(histology|biopsy)(result)?",
}
"""A name must say that it is about the cervix, since a laboratory also examines urine and colons."""
SNOMED_VALUES = {
    "260373001": "detected",
    "260415000": "not detected",
    "10828004": "positive",
    "260385009": "negative",
}


def column_of(segment: Segment, field: int, laboratory: Laboratory) -> str | None:
    """Return the clinical value that a coded field names: by the site's settings, LOINC, or else its name."""
    identifiers = [segment.text(field, 1), segment.text(field, 4)]
    names = [segment.text(field, 2)[:200], segment.text(field, 5)[:200], identifiers[0][:200]]
    subject = next(filter(None, map(hpv.subject_of, names)), None) if _may_be_hpv(names) else None
    own = {simplified(heading): column for heading, column in laboratory.columns.items()}
    for key in filter(None, map(simplified, [*identifiers, *names])):
        if own.get(key) == "hpv":
            return HPV_PREFIX + (subject or hpv.ANY_TYPE)
        if key in own:
            return own[key]
    if known := next((LOINC[each] for each in identifiers if each in LOINC), None):
        return known
    if segment.text(field, 3) == "LN":  # Any other LOINC code is another test, or of another organ.
        return None
    if subject:
        return HPV_PREFIX + subject
    for column, pattern in NAMES.items():
        if any(re.fullmatch(pattern, simplified(name)) for name in names):
            return column
    return None


def _may_be_hpv(names: list[str]) -> bool:
    """Tell whether a test's name says HPV. Other viruses have genotypes and high-risk types too."""
    return any(re.search("hpv|papilloma", name, re.IGNORECASE) for name in names)
