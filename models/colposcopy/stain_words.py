"""This module reads a picture's stain from what the device or the examiner wrote about it."""

import re

from models.findings import Stain

WHITE_LIGHT = "saline", "acetic"
SURELY_GREEN = 0.9
"""From this probability of the green filter on, a picture's colours overrule the words "acetic acid"."""

# The numbers are SNOMED CT codes. "Green" may be a surname, so it counts only where it stands alone.
WORDS: dict[Stain, str] = {
    "acetic": r"\b(ac[eé]t(ic|o|i[qc])|essig)\w*|\b2869004\b",
    "iodine": r"\b(iod|jod|yod|lugol|schiller)\w*|\b44588005\b",
    "green filter": r"\bgreen.?(filter|light)|\bfilter\W+green\b"
    r"|(^|(?<=acid))\W*green[\W\d]*$|red.free|grünfilter",
    "saline": r"\bsaline\b|\bnative?\b|\bnacl\b|\b373757009\b",
}
NOT_YET = r"\b(pre|before|prior to|without|w/o|no|not|vor|ohne|avant|sans)\W*((the|application|of)\W+)*$"
TITLE = r"\b(dr|prof|mr|mrs|ms|nurse|by)\W+(\w\W+)*$"
NOT_USED = r"[\w']*\W+((acid|solution|test)\W+)?(allerg|intoleran|not (used|applied|done)|omitted|refused)"


def described_stain(caption: str) -> Stain | None:
    """Return the stain of the first line that names just one.

    A series that is called "acetic acid and iodine" names none.
    """
    for line in caption.lower().replace("_", " ").splitlines():
        named = _named(re.sub(r"\bpre(?=acet|lugol|iod)", "pre ", line))
        if len(named) == 1:
            return named.pop()
        if "green filter" in named and "iodine" not in named:
            return "green filter"
    return None


def _named(line: str) -> set[Stain]:
    named: set[Stain] = set()
    for stain, words in WORDS.items():
        for found in re.finditer(words, line):
            before = line[max(found.start() - 40, 0) : found.start()]
            if re.search(TITLE, before) or re.match(NOT_USED, line[found.end() : found.end() + 40]):
                continue
            if not re.search(NOT_YET, before):
                named.add(stain)
            elif stain == "acetic":  # Only saline comes before it, whereas much may come before iodine.
                named.add("saline")
    return named
