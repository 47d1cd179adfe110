"""This module writes the sentences of a colonoscopy's report.

They describe inflammation, and diagnose nothing.
"""

from collections.abc import Sequence

from models.findings import Finding, Grade, Inflammation, counted
from models.uc.examination import NOT_SEEN

IMAGE_STATEMENTS = {True: "Looks inflamed", False: "Does not look inflamed", None: "Indeterminate"}
ISOLATED = "Looks inflamed, in isolation"
NO_EXCLUSION = "This does not exclude disease, and the model does not look for polyps or cancer."
NOT_MEASURED = "This model was measured on single images only, so how often this call is right is unknown."
NOT_GRADED = (
    "The examination is not assessed: on held-out examinations, this model did not clearly beat chance. "
    "It answers for single images only."
)
EXTENTS = {
    "E1": "limited to the rectum",
    "E2": "reaching the left colon",
    "E3": "reaching beyond the splenic flexure",
}


def headline(inflammation: Inflammation) -> str:
    """State the examination's activity, with its Mayo subscore and extent where they are known."""
    grade = inflammation.grade
    if grade.activity == "indeterminate":
        return f"Indeterminate for active inflammation: {grade.reason}. Please review the images."
    mayo = "" if grade.mayo is None else f", Mayo endoscopic subscore {grade.mayo}"
    if grade.activity == "none":
        return f"No active inflammation seen{mayo}. {NO_EXCLUSION}"
    return f"Active inflammation seen{mayo}.{_extent(inflammation)} The images do not tell its cause."


def details(inflammation: Inflammation, findings: Sequence[Finding]) -> list[str]:
    """Count the inflamed images, and describe each segment."""
    inflamed = sum(bool(each.positive) for each in findings)
    count = f"Images that look inflamed: {inflamed} of {len(findings)} assessed."
    if inflamed and inflammation.grade.activity == "none":
        count += " Isolated ones are common without colitis, so they do not count."
    sentences = [count]
    worst = [each for each in findings if each.positive and each.traits.get("mayo") == "3"]
    if worst and inflammation.grade.mayo in (1, 2):
        sentences.append(f"Mayo 3 in {counted(len(worst), 'image')}, too few together to set the subscore.")
    segments = inflammation.segments.items()
    return sentences + [f"{place.capitalize()}: {_segment(grade)}." for place, grade in segments]


def _extent(inflammation: Inflammation) -> str:
    if not inflammation.segments:
        return ""
    if not inflammation.extent:
        return " Extent: not assessed, as no single segment is clearly inflamed."
    bound = "at least " if inflammation.may_reach_further else ""
    words = "in the rectum" if bound and inflammation.extent == "E1" else EXTENTS[inflammation.extent]
    return f" Montreal extent {bound}{inflammation.extent}: {words}."


def _segment(grade: Grade) -> str:
    if grade.activity == "indeterminate":
        return f"{'not assessed' if grade.reason == NOT_SEEN else 'indeterminate'}, as {grade.reason}"
    mayo = "" if grade.mayo is None else f", Mayo {grade.mayo}"
    return f"active inflammation{mayo}" if grade.activity == "active" else f"no active inflammation{mayo}"
