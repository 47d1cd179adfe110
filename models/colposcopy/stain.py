"""Tells saline, acetic, iodine and green-filter pictures apart."""

import re

import numpy as np

from models.findings import Picture, Stain

DESCRIPTION, COLOUR, ORDER = "code or description", "colour", "colour and capture order"

ACETIC = r"(acet|acét|essig|\b2869004\b)"
WORDS: dict[Stain, str] = {
    "acetic": rf"(?<!pre)(?<!pre.)(?<!before.)(?<!without.){ACETIC}",
    "iodine": r"\b(iod|jod|yod)|lugol|schiller|\b44588005\b",
    "green filter": r"\bgreen\b|red.free|grünfilter",
    "saline": rf"saline|\bnative?\b|\bnacl\b|\b373757009\b|(pre.?|before.|without.){ACETIC}",
}


def stain_of(picture: Picture) -> tuple[Stain, str]:
    """The stain, and what it was told by. Colour cannot tell saline from acetic acid, and answers acetic."""
    described, seen = _described(picture.caption), _seen(picture)
    # A series named after acetic acid keeps that name while the filter is switched on.
    if described is None or (described == "acetic" and seen == "green filter"):
        return seen, COLOUR
    return described, DESCRIPTION


def _described(caption: str) -> Stain | None:
    """By the first line that names one stain. A series called "acetic acid and iodine" names none."""
    for line in caption.splitlines():
        named = [stain for stain, words in WORDS.items() if re.search(words, line, re.IGNORECASE)]
        if len(named) == 1 or named == ["acetic", "green filter"]:
            return named[-1]
    return None


def _seen(picture: Picture) -> Stain:
    rows, columns = picture.pixels.shape[:2]
    step = max(rows // 100, 1)
    middle = picture.pixels[rows // 4 : -rows // 4 : step, columns // 4 : -columns // 4 : step]
    red, green, blue = middle.astype(np.float32).transpose(2, 0, 1)
    if np.mean(green > 1.15 * red + 5) > 0.6:
        return "green filter"
    # Iodine leaves mustard and mahogany. Pink under a warm lamp keeps more blue; blood lacks green too.
    yellowed = (blue < 0.58 * green) & (green - blue > 0.15 * (red - blue))
    darkened = (red < 65) & (red > 1.3 * green) & (blue < 0.9 * green)
    return "iodine" if (yellowed | darkened).mean() > 0.35 else "acetic"
