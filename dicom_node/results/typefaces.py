"""These fonts set a patient's or a clinician's name in its own script, whatever the machine has installed."""

from functools import cache
from io import BytesIO
from pathlib import Path

import noto_cjk_sans_jp_regular
import pymupdf_fonts
from anyascii import anyascii
from fontTools.ttLib import TTFont

CJK_FILE = Path(str(noto_cjk_sans_jp_regular.FONT_PATH))
"""Noto Sans CJK has the Chinese, Japanese and Korean letters."""


@cache
def alphabetic_font() -> bytes:
    """Return FiraGO, which has Latin, Greek, Cyrillic, Arabic, Hebrew, Thai, Devanagari and Georgian."""
    return bytes(pymupdf_fonts.myfont("figo"))


def needs_cjk(words: str) -> bool:
    return any(ord(letter) not in _alphabetic_letters() for letter in words if letter.isprintable())


def settable(words: str) -> str:
    """Transliterate the letters that neither font has, which would otherwise be set as empty boxes."""
    if words.isascii() or not needs_cjk(words):
        return words
    letters = _alphabetic_letters() | _cjk_letters()
    return "".join(each if ord(each) in letters or each.isascii() else anyascii(each) for each in words)


@cache
def _alphabetic_letters() -> frozenset[int]:
    return frozenset(TTFont(BytesIO(alphabetic_font())).getBestCmap())


@cache
def _cjk_letters() -> frozenset[int]:
    with TTFont(CJK_FILE, lazy=True) as font:
        return frozenset(font.getBestCmap())
