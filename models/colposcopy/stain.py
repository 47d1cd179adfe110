"""Settles the stain of each picture of a case, from reviews, descriptions, colours and capture order."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from models.colposcopy.stain_classifier import CLASSES, StainClassifier
from models.findings import (
    BY_COLOUR,
    BY_DESCRIPTION,
    BY_ORDER,
    BY_REVIEW,
    SALINE_OR_ACETIC,
    Outcome,
    Stain,
    Trait,
)

WHITE_LIGHT = "saline", "acetic"
SURELY_GREEN = 0.9


class Reading(NamedTuple):
    stain: str
    basis: str

    @property
    def traits(self) -> dict[Trait, str]:
        return {"stain": self.stain, "stain_basis": self.basis}


def read_stains(
    classifier: StainClassifier, outcomes: Sequence[Outcome], reviewed: Mapping[int, Stain]
) -> dict[int, Reading]:
    """Read the stain of each picture whose colours were measured, by its place in the case."""
    measured = {index: each for index, each in enumerate(outcomes) if "colours" in each.notes}
    if not measured:
        return {}
    probabilities = classifier([each.notes["colours"] for each in measured.values()]).cpu()
    readings = {}
    for (index, outcome), chances in zip(measured.items(), probabilities, strict=True):
        described = outcome.traits["stain"] if outcome.traits["stain_basis"] == BY_DESCRIPTION else None
        # A series that is named after acetic acid keeps that name while the filter is switched on.
        is_filtered = described == "acetic" and chances[CLASSES.index("green filter")] >= SURELY_GREEN
        if index in reviewed:
            readings[index] = Reading(reviewed[index], BY_REVIEW)
        elif described and not is_filtered:
            readings[index] = Reading(described, BY_DESCRIPTION)
        else:
            readings[index] = Reading(CLASSES[chances.argmax()], BY_COLOUR)
    # An examination begins with saline, under which white areas are not acetowhite.
    white = [index for index, reading in readings.items() if reading.stain in WHITE_LIGHT]
    if len(white) > 1 and readings[white[0]].basis == BY_COLOUR:
        readings[white[0]] = Reading(SALINE_OR_ACETIC, BY_ORDER)
    return readings
