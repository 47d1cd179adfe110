"""This module parses clinical values as clinics write them. Any other wording is an error, never a guess."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from models.findings import Cytology, Hpv, Zone

Value = TypeVar("Value")

MISSING = (
    r"|-|--|\?|n ?a|n/a|nan|none|null|unknown|not ?(done|tested|available|known|performed)|pending|missing"
)


@dataclass(frozen=True)
class Spellings(Generic[Value]):
    """A table of spellings parses one kind of value, and gives None for one that is stated as unknown."""

    advice: str
    """An error tells the user to write this instead."""
    patterns: Mapping[Value, str]
    """Each must match the whole text, in lower case and with its punctuation turned into spaces."""
    unknown: str = MISSING

    def __call__(self, written: str) -> Value | None:
        plain = (
            unicodedata.normalize("NFKC", written).casefold().replace("\u2212", "-").replace("\u2013", "-")
        )
        plain = re.sub(r"(?<=\d)[.,]0+$", "", plain.strip())  # A spreadsheet writes 1 as 1.0.
        plain = " ".join(re.sub(r"(?<=\w)[-_](?=\w)|[().,:;]", " ", plain).split())
        for value, pattern in self.patterns.items():
            if re.fullmatch(pattern, plain):
                return value
        if re.fullmatch(self.unknown, plain):
            return None
        raise ValueError(f"{written[:40]!r} is not understood; write {self.advice}, or leave it empty")


_TEST = r"((hr|high risk) ?)?(hpv ?)?"
HPV = Spellings[Hpv](
    "positive or negative",
    {
        "negative": rf"{_TEST}(neg(ative?)?|-|-ve|no|n|0|false|not detected|undetected)",
        "positive": rf"{_TEST}(pos(itive?)?|\+|\+ve|yes|y|1|true|detected|(16|18|16/18) ?(\+|pos(itive)?)?)",
    },
    unknown=f"{MISSING}|invalid|inadequate",
)
CYTOLOGY = Spellings[Cytology](
    "NILM, ASC-US, LSIL, ASC-H, HSIL, SCC, AGC or AIS",
    {
        "NILM": r"nilm|normal|neg(ative)?( for intraepithelial lesion or malignancy)?",
        "ASC-US": r"asc ?us|atypical squamous cells of undetermined significance",
        "LSIL": r"lg? ?sil|low grade( sil| squamous intraepithelial lesion)?",
        "ASC-H": r"asc ?h|atypical squamous cells cannot exclude hsil",
        "HSIL": r"hg? ?sil|high grade( sil| squamous intraepithelial lesion)?",
        "SCC": r"scc|(invasive )?(squamous (cell )?)?(carcinoma|cancer)",
        "AGC": r".*(\bagc|\bagus\b|glandular|atypical endo(cerv|metr)|adenocarcinoma(?! in situ)).*",
        "AIS": r".*(\bais\b|adenocarcinoma in situ).*",
    },
    unknown=f"{MISSING}|unsat(isfactory)?|inadequate",
)
_TYPE = r"(tz ?|transformation zone )?(type ?|t)?"
ZONE = Spellings[Zone](
    "1, 2 or 3", {"1": rf"{_TYPE}(1|i)( tz)?", "2": rf"{_TYPE}(2|ii)( tz)?", "3": rf"{_TYPE}(3|iii)( tz)?"}
)
AGE = Spellings[int]("whole years", {age: rf"0*{age}( \d+)? ?(y|yrs?|years?)?" for age in range(121)})
