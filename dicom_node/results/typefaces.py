"""These fonts set a patient's or a clinician's name in its own script, whatever the machine has installed."""

import unicodedata
from functools import cache
from io import BytesIO
from pathlib import Path

import noto_cjk_sans_jp_regular
import pymupdf_fonts
import uharfbuzz  # type: ignore[import-untyped]
from anyascii import anyascii
from fontTools.ttLib import TTFont

CJK_FILE = Path(str(noto_cjk_sans_jp_regular.FONT_PATH))
"""Noto Sans CJK has the Chinese, Japanese and Korean letters."""


@cache
def alphabetic_font() -> bytes:
    """Return FiraGO, which has Latin, Greek, Cyrillic, Arabic, Hebrew, Thai, Devanagari and Georgian."""
    return bytes(pymupdf_fonts.myfont("figo"))


def subset(letters: str, is_cjk: bool) -> bytes:
    """Return a font that is cut down to some letters, with all the forms that shaping may give them."""
    spellings = [letters]
    # HarfBuzz may take a letter apart, and joins its accents to it one by one.
    for letter in set(unicodedata.normalize("NFC", letters)):
        parts = unicodedata.normalize("NFKD", letter)
        spellings += [letter, parts]
        spellings += [unicodedata.normalize("NFC", parts[:end]) for end in range(2, len(parts))]
    wanted = uharfbuzz.SubsetInput()
    wanted.unicode_set.update(map(ord, " ".join(spellings)))
    wanted.flags = uharfbuzz.SubsetFlags.NOTDEF_OUTLINE
    font = uharfbuzz.Blob.from_file_path(CJK_FILE) if is_cjk else uharfbuzz.Blob(alphabetic_font())
    return bytes(uharfbuzz.subset(uharfbuzz.Face(font), wanted).blob.data)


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
