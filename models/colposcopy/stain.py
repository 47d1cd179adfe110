"""This module settles each picture's stain, from reviews, descriptions, colours and capture order."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from models.colposcopy.stain_classifier import CLASSES, StainClassifier
from models.colposcopy.stain_words import SURELY_GREEN, WHITE_LIGHT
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


class AssignedStain(NamedTuple):
    """An assigned stain is the stain that a picture is taken to show, and the basis for that."""

    stain: str
    basis: str

    @property
    def traits(self) -> dict[Trait, str]:
        return {"stain": self.stain, "stain_basis": self.basis}


def assign_stains(
    classifier: StainClassifier, outcomes: Sequence[Outcome], reviewed: Mapping[int, Stain]
) -> dict[int, AssignedStain]:
    """Assign a stain to each picture whose colours were measured, by its place in the case."""
    measured = {index: each for index, each in enumerate(outcomes) if "colours" in each.notes}
    if not measured:
        return {}
    probabilities = classifier([each.notes["colours"] for each in measured.values()]).cpu()
    assignments = {}
    for (index, outcome), chances in zip(measured.items(), probabilities, strict=True):
        described = outcome.traits["stain"] if outcome.traits["stain_basis"] == BY_DESCRIPTION else None
        # A series that is named after acetic acid keeps that name while the filter is switched on.
        is_filtered = described == "acetic" and chances[CLASSES.index("green filter")] >= SURELY_GREEN
        if index in reviewed:
            assignments[index] = AssignedStain(reviewed[index], BY_REVIEW)
        elif described and not is_filtered:
            assignments[index] = AssignedStain(described, BY_DESCRIPTION)
        else:
            assignments[index] = AssignedStain(CLASSES[chances.argmax()], BY_COLOUR)
    # An examination begins with saline, under which white areas are not acetowhite.
    white = [index for index, assigned in assignments.items() if assigned.stain in WHITE_LIGHT]
    if len(white) > 1 and assignments[white[0]].basis == BY_COLOUR:
        assignments[white[0]] = AssignedStain(SALINE_OR_ACETIC, BY_ORDER)
    return assignments
