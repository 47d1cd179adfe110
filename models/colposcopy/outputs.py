"""This module names the outputs that a colposcopy bundle may serve."""

from collections.abc import Collection
from typing import NamedTuple

from models.findings import RegionKind, Stain

LSIL = "LSIL+ probability"
HSIL = "HSIL+ probability"
INVASION = "Invasion probability"
AREAS: dict[Stain, str] = {"acetic": "Acetowhite area", "iodine": "Iodine-negative area"}
SIL_AREAS: dict[Stain, str] = {"acetic": "SIL area, acetic", "iodine": "SIL area, iodine"}
"""A segmenter has these outputs if it learnt from lesions that were graded LSIL or HSIL."""
HSIL_SITES: dict[Stain, str] = {"acetic": "HSIL sites, acetic", "iodine": "HSIL sites, iodine"}

PPV = "PPV"
"""The figure of this name is reported with each biopsy site."""

REGION_KINDS: dict[Stain, RegionKind] = {"acetic": "acetowhite", "iodine": "iodine_negative"}


class Target(NamedTuple):
    """A target is a probability that a case classifier can learn from histology."""

    measurement: str
    wording: str
    histologies: tuple[str, ...]
    """These results count as positive."""


TARGETS = {
    LSIL: Target("lsil_probability", "LSIL or worse", ("LSIL", "HSIL", "cancer")),
    HSIL: Target("hsil_probability", "HSIL or worse", ("HSIL", "cancer")),
    INVASION: Target("invasion_probability", "invasive cancer", ("cancer",)),
}
"""Each target's positives are among those of the one before it."""


def area_output(stain: Stain, outputs: Collection[str]) -> str:
    """Return the name of a stain's outline, in a bundle that serves `outputs`."""
    return SIL_AREAS[stain] if SIL_AREAS[stain] in outputs else AREAS[stain]


def area_words(stain: Stain, outputs: Collection[str]) -> tuple[str, str]:
    """Return what a stain's outline is called at the start of a sentence, and within one."""
    if SIL_AREAS[stain] in outputs:
        return "Suspected SIL", "suspected SIL"
    return AREAS[stain], AREAS[stain].lower()
