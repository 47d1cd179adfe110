"""Routing decides which pipeline a study needs. What is unclear is held for a person, never guessed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pydicom import Dataset

from dicom_node.imaging.headers import text
from dicom_node.imaging.indication import ORDERED, mentions
from dicom_node.settings import Rule
from models.plugins import SPECS, PipelineName


class Route(NamedTuple):
    """A route says where an image or a study goes, and why."""

    target: str
    """The target is a pipeline's name, "hold" or "unknown"."""
    reason: str

    @property
    def pipeline(self) -> PipelineName | None:
        return None if self.target in ("hold", "unknown") else self.target

    def joined_by(self, other: Route) -> Route:
        """Return a study's route, once another of its images has been routed."""
        if other.target in ("unknown", self.target) or self.target == "hold":
            return self
        if self.target == "unknown" or other.target == "hold":
            return other
        return Route("hold", "its images belong to different pipelines")


EXAMINATIONS = " or ".join(spec.title.lower() for spec in SPECS.values())
UNKNOWN = Route("unknown", f"nothing in its headers says {EXAMINATIONS}")

# The most trusted evidence comes first.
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


def _signs(words: str, codes: Sequence[str]) -> re.Pattern[str]:
    whole_codes = (rf"\b{re.escape(code)}\b" for code in codes)
    return re.compile("|".join([words, *whole_codes]), re.IGNORECASE)


SIGNS = {name: _signs(spec.routing_words, spec.routing_codes) for name, spec in SPECS.items()}
UPPER_GI = _signs(
    r"gastros[ck]op|esophag|ösophag|stomach|duoden|\b(egd|ogd|ögd|oegd|ercp)\b|upper ?(gi|gastro|endo)",
    ["69695003", "32849002", "38848004", "62834003", "T-57000", "T-56000", "T-58200", "T-50110"],
)
UPPER_GI_PIPELINES = {name for name, signs in SIGNS.items() if signs.search("gastroscopy")}


def reads_orders(rules: Sequence[Rule]) -> bool:
    """Tell whether an order's indication can decide which rule applies."""
    return any(not ORDERED.isdisjoint(rule.when) for rule in rules)


def ignoring_rule(dataset: Dataset, rules: Sequence[Rule], ordered_indication: str = "") -> str | None:
    """Return a reason to drop the image, if the first rule that applies to it says so."""
    index, rule = _first_rule(dataset, rules, ordered_indication)
    return f"site rule {index} ignores it" if rule and rule.pipeline == "ignore" else None


def route(
    dataset: Dataset, rules: Sequence[Rule], called: PipelineName | None = None, ordered_indication: str = ""
) -> Route:
    """Route one image. `called` is the pipeline of the AE title that the sender called, if it has one."""
    index, rule = _first_rule(dataset, rules, ordered_indication)
    vouched_for = rule.when if rule else {}
    evidence = {}
    for name, keywords in EVIDENCE.items():
        values = (text(dataset, keyword) for keyword in keywords if keyword not in vouched_for)
        evidence[name] = " ".join(values).replace("_", " ")
    if rule:
        chosen = Route("hold" if rule.pipeline == "ignore" else rule.pipeline, f"site rule {index} applies")
    elif called:
        chosen = Route(called, "by called AE title")
    else:
        chosen = _by_signs(evidence)
    # A PACS often forwards all endoscopy to one AE title, and devices keep the last body part.
    for name, words in evidence.items():
        if UPPER_GI.search(words) and chosen.target not in UPPER_GI_PIPELINES:
            objection = "but not all signs agree" if UPPER_GI_PIPELINES else "for which there is no model"
            return Route("hold", f"its {name} says gastroscopy, {objection}")
    return chosen


def _by_signs(evidence: dict[str, str]) -> Route:
    for name, words in evidence.items():
        match [pipeline for pipeline, signs in SIGNS.items() if signs.search(words)]:
            case [pipeline]:
                return Route(pipeline, f"by {name}")
            case [_, *_]:
                return Route("hold", f"its {name} names more than one kind of examination")
    return UNKNOWN


def _first_rule(dataset: Dataset, rules: Sequence[Rule], ordered_indication: str) -> tuple[int, Rule | None]:
    applying = (
        (index, rule) for index, rule in enumerate(rules, 1) if _applies(rule, dataset, ordered_indication)
    )
    return next(applying, (0, None))


def _applies(rule: Rule, dataset: Dataset, ordered_indication: str) -> bool:
    return all(
        any(mentions(dataset, keyword, word, ordered_indication) for word in words)
        for keyword, words in rule.when.items()
    )
