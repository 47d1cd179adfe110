"""This module grades a whole colonoscopy from its images, in capture order.

One image proves little: among 15 healthy ones, some will look inflamed. Colitis is continuous, so the
evidence is added up over neighbouring images, and weighed against the number of places where it was sought.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from models.findings import EXTENT_UP_TO, Activity, Finding, Grade, Inflammation, Location, Outcome

WINDOW = 5
MIN_VIEWS = 3
MAX_EVIDENCE = 3
"""One image may add or take away at most these log odds, so that no single image decides."""
TEMPERATURE = 2
"""Neighbouring images err together, so their evidence counts half when windows are compared."""
NONE_BELOW = 0.3
ACTIVE_FROM = 0.5
SAME_VIEW = 1.5
"""Two thumbnails show the same view if they differ by less than this many grey levels on average."""

NOT_SEEN = "no image was placed there"

Evidence = NDArray[np.float64]


def evidence_of(probabilities: Sequence[float], prevalence: float) -> Evidence:
    """Turn each image's probability into a log likelihood ratio."""
    bounded = np.clip(probabilities, 1e-6, 1 - 1e-6)
    return np.asarray(np.log(bounded / (1 - bounded)) - np.log(prevalence / (1 - prevalence)))


def examination_score(evidence: Evidence) -> float:
    """Average the likelihood ratios of all windows. Unlike their maximum, this does not grow with length."""
    sums = _windows(evidence.clip(-MAX_EVIDENCE, MAX_EVIDENCE), WINDOW).sum(axis=1)
    return float(TEMPERATURE * np.log(np.exp(sums / TEMPERATURE).mean()))


@dataclass(frozen=True)
class Grader:
    """A grader holds a bundle's calibration, and applies it to examinations."""

    slope: float
    intercept: float
    prevalence: float
    positive_from: float
    """One image counts as inflamed from this probability up."""

    def grade(self, outcomes: Sequence[Outcome]) -> Inflammation:
        """Grade an examination and its segments, from its outcomes in capture order."""
        findings = [each for each in outcomes if isinstance(each, Finding)]
        views = _distinct_views(findings)
        grade = self._grade(views)
        segments = self._segments(views) if views and "location" in views[0].traits else {}
        assessed = len(findings) / len(outcomes)
        if grade.activity == "none" and (doubt := self._doubt(views, segments, assessed)):
            grade = Grade("indeterminate", reason=doubt)
        if grade.activity == "active" and grade.mayo is not None:  # It is that of the worst segment.
            grade = Grade("active", max([grade.mayo, *(each.mayo or 0 for each in segments.values())]))
        inflamed = [place for place, each in segments.items() if each.activity == "active"]
        extent = EXTENT_UP_TO[inflamed[0]] if inflamed and grade.activity == "active" else None
        return Inflammation(grade, segments, extent)

    def _segments(self, views: Sequence[Finding]) -> dict[Location, Grade]:
        return {
            place: self._grade([each for each in views if each.traits["location"] == place])
            for place in get_args(Location)
        }

    def _grade(self, views: Sequence[Finding]) -> Grade:
        if not views:
            return Grade("indeterminate", reason=NOT_SEEN)
        if len(views) < MIN_VIEWS:
            return Grade("indeterminate", reason=f"fewer than {MIN_VIEWS} different views were assessed")
        probabilities = [each.measurements["uc_probability"] for each in views]
        positive = np.array(probabilities) >= self.positive_from
        score = examination_score(evidence_of(probabilities, self.prevalence))
        probability = 1 / (1 + np.exp(-np.clip(self.slope * score + self.intercept, -50, 50)))
        activity: Activity
        if probability >= ACTIVE_FROM or _windows(positive, WINDOW).sum(axis=1).max() == WINDOW:
            activity = "active"
        elif probability < NONE_BELOW:
            activity = "none"
        else:
            return Grade("indeterminate", reason="the images leave it open")
        if "mayo" not in views[0].traits:
            return Grade(activity)
        # The grade is the highest that most images of some window reach, so that one image cannot set it.
        grades = np.sort(_windows(positive * [int(each.traits["mayo"]) for each in views], WINDOW))
        highest = int(grades[:, (grades.shape[1] - 1) // 2].max())
        return Grade(activity, max(highest, 1) if activity == "active" else 0)

    def _doubt(self, views: Sequence[Finding], segments: dict[Location, Grade], assessed: float) -> str:
        """Say why an examination without a long inflamed stretch still cannot be cleared."""
        evidence = evidence_of([each.measurements["uc_probability"] for each in views], self.prevalence)
        evidence = evidence.clip(-MAX_EVIDENCE, MAX_EVIDENCE)
        if max(evidence[-2:].sum(), evidence[-3:].sum()) > 0:
            return "the last images look inflamed, as they would in proctitis"
        if _windows(evidence, 2).min(axis=1).max() == MAX_EVIDENCE:
            return "a short stretch looks inflamed"
        for place, grade in segments.items():
            if grade.activity == "active":
                return f"only the images of the {place} look inflamed"
        return "most images could not be assessed" if assessed < 0.5 else ""


def _distinct_views(findings: Sequence[Finding]) -> list[Finding]:
    """Drop each image that repeats the one before it, as a frozen video or a double capture does."""
    thumbnails = [np.array(each.notes.get("thumbnail", np.nan)) for each in findings]
    return [
        finding
        for index, finding in enumerate(findings)
        if not (index and np.abs(thumbnails[index] - thumbnails[index - 1]).mean() < SAME_VIEW)
    ]


def _windows(values: NDArray[np.generic], length: int) -> NDArray[np.float64]:
    return sliding_window_view(values.astype(float), min(length, len(values)))
