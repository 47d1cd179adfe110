"""This module reads high-risk HPV results and their genotypes, from one statement or from several columns."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from dicom_node.clinical.vocabulary import MISSING, not_understood, phrases, plain
from models.findings import Hpv

HIGH_RISK_TYPES = {"16", "18", "31", "33", "35", "39", "45", "51", "52", "56", "58", "59", "66", "68"}
ANY_TYPE = "any"
OTHER_TYPES = "other"
"""Assays pool the high-risk types other than 16 and 18."""
GENOTYPE_LIST = "genotypes"
"""A column of this kind lists the types that were found."""
ADVICE = "positive or negative for high-risk HPV, or the genotypes found"

_TYPES = r"(non|not) 16[ /]18|(12 )?others?( non 16[ /]18)?|low risk|lr|\d\d?(/\d\d?)*"
_FILLER = (
    r"hpv|human papilloma ?virus|papilloma ?virus|high risk|hr|oncogenic|(geno|sub)?types?|dna|m?rna|e6/e7"
    r"|for|and|or|&|/"
)
# A statement's shape has a letter for each phrase: T for types, P for positive and N for negative.
_STATEMENT = {
    "T": rf"{_TYPES}|(high risk|hr)( hpv)?(?= (pos|neg|not |detected))",
    "P": r"pos(iti[vf]e?)?|\+ve|\+|detected|present",
    "N": r"neg(ati[vf]e?)?|-ve|-|not detected|none detected|undetected|absent",
    "filler": _FILLER,
}
_HEADING = {
    "T": _TYPES,
    "filler": rf"{_FILLER}|\+|-|results?|status|test|testing|assay|screen(ing)?|pcr|naat?|cobas|aptima|hc2"
    r"|onclarity|pool(ed)?|overall|genotyping|pos(itive)?|neg(ative)?|detected|detection|infection|presence"
    r"|in|by|of|probe|cervix|cervical|specimen|current|interpretation|ergebnis|befund",
}

Verdict = tuple[str, bool]
"""A verdict names what was tested for, and tells whether it was found."""


class HpvResult(NamedTuple):
    """An HPV result says whether any high-risk type was found, and which where that is stated."""

    status: Hpv | None
    genotypes: tuple[str, ...] = ()


def parse_hpv(written: str) -> HpvResult:
    """Parse a statement that stands alone. One that is not understood raises ValueError."""
    return result_of(verdicts(written))


def subject_of(heading: str) -> str | None:
    """Return the types of which a heading or concept name gives results, or None if it gives none."""
    text = _words(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", heading)).replace("+", " ")
    text = " ".join(text.split())
    found = list(phrases(text, _HEADING))
    if not re.search(r"hpv|papilloma|other (hr|high risk)|genotyp", text) or "" in dict(found):
        return None
    if re.search(r"\b(low risk|lr|(test|assay|specimen) type)\b", text):
        return None
    types = [phrase for kind, phrase in found if kind == "T"]
    if not types:
        return GENOTYPE_LIST if re.search(r"typ(e|ing)", text) and "risk" not in text else ANY_TYPE
    numbers = [number for each in types for number in _high_risk(each).split("/") if number]
    if OTHER_TYPES in numbers:
        return OTHER_TYPES
    if len(numbers) > 9:
        return ANY_TYPE if "16" in numbers else OTHER_TYPES
    return "/".join(numbers) or None


def verdicts(written: str, subject: str = ANY_TYPE) -> list[Verdict]:
    """List what a statement says of each high-risk type. `subject` is what its column is about."""
    if plain(written) != "-" and re.fullmatch(f"{MISSING}|invalid|inadequate|insufficient", plain(written)):
        return []
    unnamed = ANY_TYPE if subject == GENOTYPE_LIST else subject
    text = re.sub(r"(?<=\w) - (?=[a-z])", " ", plain(written))
    if short := re.fullmatch(r"((hr|high risk) ?)?(hpv ?)?((?P<yes>yes|y|1|true)|no|n|0|false)", text):
        return [(unnamed, bool(short["yes"]))]
    found = [(kind, phrase) for kind, phrase in phrases(_words(text), _STATEMENT) if kind != "filler"]
    shape = "".join(kind or "?" for kind, _ in found)
    if re.fullmatch(r"T+", shape):
        groups = [(found, True)]
    elif re.fullmatch(r"[PN]+|(T+[PN])+[PN]?|P(T[PN])+|([PN]+T+)+", shape):
        pattern = r"[PN]T*" if shape.endswith("T") else r"T*[PN]"
        groups = [(found[slice(*each.span())], "P" in each[0]) for each in re.finditer(pattern, shape)]
    else:
        raise not_understood(written, ADVICE)
    stated = []
    for group, is_found in groups:
        named = [phrase for kind, phrase in group if kind == "T" and not phrase.startswith(("high", "hr"))]
        types = list(map(_high_risk, named)) or [unnamed]
        stated += [(each, is_found) for each in types if each]
    is_contradictory = any((name, not is_found) in stated for name, is_found in stated)
    is_inconclusive = subject == ANY_TYPE and result_of(stated).status is None
    if is_contradictory or is_inconclusive:
        raise not_understood(written, ADVICE)
    return stated


def result_of(stated: Iterable[Verdict]) -> HpvResult:
    """Sum up verdicts. One positive type makes it positive, but only all types make it negative."""
    found = set()
    excluded = set()
    for name, is_found in stated:
        if is_found:
            found.add(name)
        else:
            excluded.update(name.split("/"))
    if found:
        return HpvResult("positive", tuple(sorted(found - {ANY_TYPE})))
    is_negative = ANY_TYPE in excluded or excluded >= {"16", "18", OTHER_TYPES} or excluded >= HIGH_RISK_TYPES
    return HpvResult("negative" if is_negative else None)


def _words(written: str) -> str:
    """Return the plain text with its words apart, as in "hr hpv 16 +" for "hrHPV16+"."""
    text = re.sub(r"hpv|(?<=\d)(?=[a-z+-])|(?<=type)(?=\d)|(?<!\d)(?<!e6)/", r" \g<0> ", plain(written))
    return " ".join(re.sub(r"(?<=\d) \+ ?(?=\d)", " ", text).replace("highrisk", "high risk").split())


def _high_risk(types: str) -> str:
    """Return a phrase's high-risk types. "16/18" stays together, since assays may not tell them apart."""
    if re.search(r"other|no[nt]", types):
        return OTHER_TYPES
    return "/".join(number for number in types.split("/") if number in HIGH_RISK_TYPES)
