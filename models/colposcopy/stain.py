"""Keeps pictures that were not taken after acetic acid from a model that knows only those."""

import re

import numpy as np

from models.findings import Pixels

ACETIC = r"(acet|acét|essig)"
CAPTIONS = {
    "acetic": rf"(?<!pre)(?<!pre.)(?<!before.)(?<!without.){ACETIC}",
    "iodine": r"\b(iod|jod|yod)|lugol|schiller",
    "green-filter": r"\bgreen\b|red.free",
    "saline": rf"saline|\bnative?\b|\bnacl\b|(pre.?|before.|without.){ACETIC}",
}


def stain_in_caption(caption: str) -> str | None:
    """By the first line that names one stain. A series called "acetic acid and iodine" names none."""
    for line in caption.splitlines():
        named = [stain for stain, words in CAPTIONS.items() if re.search(words, line, re.IGNORECASE)]
        if len(named) == 1:
            return named[0]
        if named == ["acetic", "green-filter"]:
            return "green-filter"
    return None


def looks_iodine_stained(pixels: Pixels) -> bool:
    """Iodine leaves the middle of the view brown or mustard, where unstained tissue is pink or red."""
    rows, columns = pixels.shape[:2]
    middle = pixels[rows // 4 : -rows // 4 : 4, columns // 4 : -columns // 4 : 4].astype(np.float32)
    red, green, blue = middle.transpose(2, 0, 1)
    return bool(np.mean((blue < 0.5 * red) & (green - blue > 0.2 * (red - blue))) > 0.4)
