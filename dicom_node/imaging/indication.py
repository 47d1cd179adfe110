"""This module reads why a study was requested.

It understands diagnosis codes, and that "no history of colitis" names no disease.
"""

import re
from collections.abc import Iterable, Iterator

from pydicom import Dataset

from dicom_node.imaging.headers import items, text, texts

REQUESTS = "RequestAttributesSequence"
ATTRIBUTES = [
    "ReasonForTheRequestedProcedure",
    "ReasonForRequestedProcedureCodeSequence",
    "ReasonForTheImagingServiceRequest",
    "ReasonForPerformedProcedureCodeSequence",
    "ReasonForStudy",
    "ReasonForVisit",
    "ReasonForVisitCodeSequence",
    "AdmittingDiagnosesDescription",
    "AdmittingDiagnosesCodeSequence",
    "AdditionalPatientHistory",
    "PatientComments",
    "StudyComments",
    "RequestedProcedureComments",
    "RequestedProcedureDescription",
    "ScheduledProcedureStepDescription",
    "StudyDescription",
]
ORDERED = {REQUESTS, *(each for each in ATTRIBUTES if each.startswith(("Reason", "Admitting", "Additional")))}
"""An order's indication counts as part of these attributes, which hold reasons and describe no procedure."""

IBD = "(IBD, inflammatory bowel disease)"
# Each pattern lists ICD-10, with or without its dot, then ICD-9-CM, ICD-11 and SNOMED CT.
CODES = {
    f"ulcerative colitis, UC {IBD}": r"k51(\.?\d{1,3})?|556\.\d|dd71(\.\w+)?|64766004",
    f"Crohn's disease {IBD}": r"k50(\.?\d{1,3})?|555\.\d|dd70(\.\w+)?|34000006",
    f"indeterminate colitis {IBD}": r"k52\.?3|dd72",
    "radiation colitis": r"k52\.?0|k62\.?7|558\.1",
    "toxic colitis": r"k52\.?1|558\.2",
    "allergic colitis": r"k52\.?2\d?|558\.3",
    "eosinophilic colitis": r"k52\.?82|558\.42",
    "microscopic colitis": r"k52\.?83\d?",
    "ischaemic colitis": r"k55\.?[019]\d{0,2}|557\.\d",
    "infectious colitis": r"a04(\.?\d{1,2})?|a06\.?[012]|a09(\.?0)?|008\.45|009\.[01]",
}
_COLITIS = r"[\w.]*\W{1,3}(\w+itis and )?(entero|procto|ileo)?([ck]olitis|pro[ck]titis)"
OTHER_COLITIDES = {
    "Crohn's disease": r"\b(crohn|chron'?s\b|regional enteritis)",
    "indeterminate colitis": rf"\bindeterminate{_COLITIS}|\bcolitis indeterminata|\bibd.?u\b",
    "radiation colitis": rf"\bradiation(.induced)?{_COLITIS}|\bstrahlen[ck]olitis",
    "ischaemic colitis": rf"\bisch(a?e|ä)mi{_COLITIS}",
    "microscopic colitis": rf"\b(mi[ck]ros[ck]opi|collagenous|lymphocytic){_COLITIS}",
    "infectious colitis": rf"\b(infe[ck]ti|cmv|cytomegalovirus|am(o?e)bic|bacterial|pseudomembran){_COLITIS}"
    rf"|\bc(lostridi\w+|\.)? ?diff({_COLITIS}|\w* infection)",
    "another colitis": r"\b(toxic|allergic|eosinophilic|diversion|diverticular|segmental|drug.induced|nsaid"
    rf"|immune.(mediated|related)|checkpoint.inhibitor|immunotherapy)(.(induced|associated))?{_COLITIS}",
}

_RELATIVE = r"(mother|father|sister|brother|sibling|parent|son|daughter|relative|family)s?"
# Only these words may stand between a denial and the disease. "No flare of Crohn's disease" denies none.
_BETWEEN = (
    r"history|hx|h/o|of|for|evidence|signs?|known|prior|previous|personal|any|or|nor|has|had|with"
    r"|ulcerative|colitis|uc|ibd|crohn'?s?|disease|morbus|m|hinweis|anhalt|auf|für"
)
DENIED_BEFORE = re.compile(
    rf"\b(no|not|non|never|without|negative for|denies|kein\w*|ohne|fhx?|{_RELATIVE})"
    rf"([ :-]+({_BETWEEN})((?<=\bm)\.)?)*[ -]+$"
)
DENIED_AFTER = re.compile(
    r"[\w']*( disease)?[ :(]+((was|is|has been) )?"
    rf"(excluded|ruled out|negative\b(?! for)|ausgeschlossen|no\W*$|in (\w+ )?{_RELATIVE}\b)"
)
DENIAL_REACH = 80
"""A denial is sought within this many characters on either side of a disease."""


def mentions(dataset: Dataset, keyword: str, word: str, ordered_indication: str = "") -> bool:
    """Tell whether an attribute contains a word. In an indication, codes count and denials do not."""
    if keyword == REQUESTS:  # An ID within it may look like a code, so only its reasons are decoded.
        statements = [*map(str.casefold, texts(dataset, keyword)), *_indication(items(dataset, keyword))]
    elif keyword in ATTRIBUTES:
        statements = list(_statements(dataset, keyword))
    else:
        return word.casefold() in text(dataset, keyword).casefold()
    if keyword in ORDERED:
        statements += _decoded(ordered_indication.split("\n"))
    return any(_affirms(each, re.escape(word.casefold())) for each in statements)


def other_colitis(headers: Iterable[Dataset], ordered_indication: str = "") -> str | None:
    """Name the colitis other than UC that a study's indication states or suspects, if there is one.

    `ordered_indication` comes from the study's orders, and has one statement on each line.
    """
    statements = set(_decoded(ordered_indication.split("\n")))
    for header in headers:
        statements |= _indication([header, *items(header, REQUESTS)])
    for name, pattern in OTHER_COLITIDES.items():
        if any(_affirms(statement, pattern) for statement in statements):
            return name
    return None


def _indication(datasets: Iterable[Dataset]) -> set[str]:
    statements: set[str] = set()
    for dataset in datasets:
        for keyword in ATTRIBUTES:
            statements.update(_statements(dataset, keyword))
    return statements


def _statements(dataset: Dataset, keyword: str) -> Iterator[str]:
    return _decoded(texts(dataset, keyword))


def _decoded(values: Iterable[str]) -> Iterator[str]:
    """Yield each value in lower case, and the name of each disease whose code it holds."""
    for value in filter(None, values):
        plain = value.casefold().replace("\u2019", "'")
        yield plain
        for name, codes in CODES.items():
            if _affirms(plain, rf"(?<![\w.])({codes})(?!\.?\w)"):
                yield name.casefold()


def _affirms(statement: str, pattern: str) -> bool:
    """Tell whether a statement holds the pattern at least once without denying it."""
    for found in re.finditer(pattern, statement):
        before = re.sub(r"\w+$", "", statement[max(found.start() - DENIAL_REACH, 0) : found.start()])
        after = statement[found.end() : found.end() + DENIAL_REACH]
        if not (DENIED_BEFORE.search(before) or DENIED_AFTER.match(after)):
            return True
    return False


def unlearnt(disease: str) -> str:
    """Return why a study with this other colitis is not assessed."""
    return f"the indication names {disease}, which the model never learnt"
