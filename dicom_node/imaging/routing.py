"""Decides which pipeline a study needs. What is unclear is held for a person, never guessed."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydicom import Dataset

from dicom_node.imaging.headers import text
from dicom_node.imaging.indication import mentions
from dicom_node.settings import Rule
from models.card import PipelineName

RouteTarget = Literal[PipelineName, "hold", "unknown"]


class Route(NamedTuple):
    target: RouteTarget
    reason: str

    @property
    def pipeline(self) -> PipelineName | None:
        return None if self.target == "hold" or self.target == "unknown" else self.target

    def joined_by(self, other: "Route") -> "Route":
        """A study's route, once another of its images has been routed."""
        if other.target in ("unknown", self.target) or self.target == "hold":
            return self
        if self.target == "unknown" or other.target == "hold":
            return other
        return Route("hold", "its images belong to different pipelines")


UNKNOWN = Route("unknown", "nothing in its headers says colonoscopy or colposcopy")

# In order of trust.
EVIDENCE = {
    "anatomy code": ["AnatomicRegionSequence", "PrimaryAnatomicStructureSequence"],
    "body part": ["BodyPartExamined"],
    "description": [
        "StudyDescription",
        "SeriesDescription",
        "ProtocolName",
        "ProcedureCodeSequence",
        "RequestedProcedureDescription",
        "PerformedProcedureStepDescription",
    ],
}


def _signs(words: str, codes: str) -> re.Pattern[str]:
    return re.compile(rf"{words}|\b({'|'.join(codes.split())})\b", re.IGNORECASE)


# Words, then SNOMED CT codes and their older SNOMED RT forms. "Cervical" is left out: it also means the neck.
SIGNS: dict[PipelineName, re.Pattern[str]] = {
    "uc": _signs(
        r"[ck]olo(no)?s[ck]op|sigmoid|\bre[ck]t(um|os[ck]op)|\b(as|des)cendingcolon|transversecolon|\bcolon\b"
        r"|\bca?ecum\b|large ?(intestine|bowel)",
        "71854001 9040008 485005 32622004 60184004 34402009 32713005 14742008 73761001 "
        "T-59300 T-59470 T-59600 T-59000",
    ),
    "colposcopy": _signs(r"[ck]olpos[ck]op|\bcervix\b", "71252005 392003006 T-83200"),
}
UPPER_GI = _signs(
    r"gastros[ck]op|esophag|ösophag|stomach|duoden|\b(egd|ogd|ögd|oegd|ercp)\b|upper ?(gi|gastro|endo)",
    "69695003 32849002 38848004 62834003 T-57000 T-56000 T-58200 T-50110",
)


def ignoring_rule(dataset: Dataset, rules: Sequence[Rule]) -> str | None:
    """Return a reason to drop the image, if the first rule that applies to it says so."""
    index, rule = _first_rule(dataset, rules)
    return f"site rule {index} ignores it" if rule and rule.pipeline == "ignore" else None


def route(dataset: Dataset, rules: Sequence[Rule], called: PipelineName | None = None) -> Route:
    """Route one image. `called` is the pipeline of the AE title that the sender called, if it has one."""
    index, rule = _first_rule(dataset, rules)
    vouched_for = rule.when if rule else {}
    evidence = {
        name: " ".join(text(dataset, keyword) for keyword in keywords if keyword not in vouched_for).replace(
            "_", " "
        )
        for name, keywords in EVIDENCE.items()
    }
    # A PACS often forwards all endoscopy to one AE title, and devices keep the last body part.
    for name, words in evidence.items():
        if UPPER_GI.search(words):
            return Route("hold", f"its {name} says gastroscopy, for which there is no model")
    if rule:
        return Route("hold" if rule.pipeline == "ignore" else rule.pipeline, f"site rule {index} applies")
    if called:
        return Route(called, "by called AE title")
    for name, words in evidence.items():
        match [pipeline for pipeline, signs in SIGNS.items() if signs.search(words)]:
            case [pipeline]:
                return Route(pipeline, f"by {name}")
            case [_, *_]:
                return Route("hold", f"its {name} names more than one kind of examination")
    return UNKNOWN


def _first_rule(dataset: Dataset, rules: Sequence[Rule]) -> tuple[int, Rule | None]:
    applying = ((index, rule) for index, rule in enumerate(rules, 1) if _applies(rule, dataset))
    return next(applying, (0, None))


def _applies(rule: Rule, dataset: Dataset) -> bool:
    return all(
        any(mentions(dataset, keyword, word) for word in words) for keyword, words in rule.when.items()
    )
