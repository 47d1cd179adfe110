"""Specs name their concepts with these codes, which need no DICOM library."""

from typing import NamedTuple

PRIVATE_SCHEME = "99SCOPENODE"
"""This coding scheme holds the concepts for which neither DICOM nor SNOMED CT has a code."""


class Code(NamedTuple):
    """A code is a DICOM coded concept."""

    value: str
    scheme_designator: str
    meaning: str


ABNORMAL_STRUCTURE = Code("49755003", "SCT", "Morphologically Abnormal Structure")


def private(value: str, meaning: str) -> Code:
    """Return a code of ScopeNode's own scheme."""
    return Code(value, PRIVATE_SCHEME, meaning)
