"""This module says what an unfinished colposcopy may show, without the networks that settle its stains."""

from collections.abc import Sequence

from models.colposcopy.ranking import with_ranked_sites
from models.colposcopy.stain_words import SURELY_GREEN, WHITE_LIGHT
from models.findings import BY_COLOUR, SALINE_OR_ACETIC, Finding, NotAssessed, Outcome

GREEN_FILTER_NOTE = "green_filter"
"""This note holds the probability that a picture, taken alone, shows the green filter."""


def provisional(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Withhold the findings of pictures whose stain is in doubt, and keep the best biopsy sites so far."""
    shown = [_unless_filtered(each) for each in outcomes]
    stains = [each.traits.get("stain") for each in shown]
    first = next(
        (index for index, stain in enumerate(stains) if stain in (*WHITE_LIGHT, SALINE_OR_ACETIC)), None
    )
    if (
        first is not None
        and isinstance(shown[first], Finding)
        and shown[first].traits["stain_basis"] == BY_COLOUR
    ):
        shown[first] = NotAssessed(reason="it may precede the acetic acid")
    ranked = with_ranked_sites({index: each for index, each in enumerate(shown) if isinstance(each, Finding)})
    return [ranked.get(index, each) for index, each in enumerate(shown)]


def _unless_filtered(outcome: Outcome) -> Outcome:
    [probability] = outcome.notes.get(GREEN_FILTER_NOTE, [0])
    return NotAssessed(reason="it seems to show the green filter") if probability >= SURELY_GREEN else outcome
