"""This module lays out an overlay's text and pictures from top to bottom."""

import re
from functools import cache, lru_cache
from io import BytesIO

from PIL import Image, ImageDraw, ImageFont

from dicom_node.results import typefaces

Colour = tuple[int, int, int]

WIDTH = 1200
MARGIN = 32
GAP = 16
INNER_WIDTH = WIDTH - 2 * MARGIN

PAPER = (16, 18, 22)
PANEL = (32, 36, 43)
INK = (238, 240, 243)
MUTED = (160, 167, 178)
AMBER = (255, 184, 64)
BLUE = (104, 146, 200)


def font(size: int, words: str = "") -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return a font that has the letters of `words`."""
    return _font(size, "ASCII" if words.isascii() else "CJK" if typefaces.needs_cjk(words) else "alphabetic")


@cache
def _font(size: int, letters: str) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    if letters == "ASCII":
        return ImageFont.load_default(size)
    return ImageFont.truetype(
        typefaces.CJK_FILE if letters == "CJK" else BytesIO(typefaces.alphabetic_font()), size
    )


# Setting type is slow, and most of a page's lines recur on every page.
@lru_cache(512)
def wrap(words: str, size: int) -> tuple[str, ...]:
    """Break words into lines that fit between the margins."""
    typeface = font(size, words)
    lines = [""]
    # A script without spaces, such as Chinese, is broken into pieces that fit a line.
    for word in re.findall(rf"\S{{1,{INNER_WIDTH // size}}}", words):
        if lines[-1] and typeface.getlength(f"{lines[-1]} {word}") > INNER_WIDTH:
            lines.append(word)
        else:
            lines[-1] = f"{lines[-1]} {word}".lstrip()
    return tuple(filter(None, lines))


@lru_cache(1024)
def lettering(words: str, size: int, anchor: str) -> tuple[Image.Image, float, float]:
    """Return a line of text as a stencil, with the offset of its top left corner from the anchor."""
    left, top, right, bottom = font(size, words).getbbox(words, anchor=anchor)
    stencil = Image.new("L", (round(right - left) + 1, round(bottom - top) + 1))
    ImageDraw.Draw(stencil).text((-left, -top), words, 255, font(size, words), anchor=anchor)
    return stencil, left, top


class Page:
    """A page collects text and pictures, and is drawn once its height is known.

    An x counts from the left margin, and a y from `top`, which moves down as the page fills.
    """

    def __init__(self) -> None:
        self.top = MARGIN - GAP // 2
        self.marks: list[tuple[Image.Image | Colour, tuple[int, int, int, int], Image.Image | None]] = []

    def space(self, height: int = GAP) -> None:
        self.top += height

    def fill(self, x: float, y: float, width: float, height: float, colour: Colour) -> None:
        self.marks.append((colour, self._box(x, y, width, height), None))

    def paste(self, x: float, y: float, picture: Image.Image) -> None:
        self.marks.append((picture, self._box(x, y, *picture.size), None))

    def write(self, x: float, y: float, words: str, size: int, colour: Colour, anchor: str = "la") -> None:
        stencil, left, top = lettering(typefaces.settable(words), size, anchor)
        self.marks.append((colour, self._box(x + left, y + top, *stencil.size), stencil))

    def heading(self, title: str, badge: str) -> None:
        self.write(0, 22, title, 32, INK, "lm")
        width = lettering(badge, 20, "mm")[0].width + 28
        self.fill(INNER_WIDTH - width, 4, width, 36, AMBER)
        self.write(INNER_WIDTH - width / 2, 22, badge, 20, PAPER, "mm")
        self.space(52)

    def paragraph(self, words: str, size: int = 17, colour: Colour = MUTED) -> None:
        for line in wrap(typefaces.settable(words), size):
            self.write(0, 0, line, size, colour)
            self.space(round(1.45 * size))

    def picture(self) -> Image.Image:
        page = Image.new("RGB", (WIDTH, self.top + MARGIN - GAP // 2), PAPER)
        for mark in self.marks:
            page.paste(*mark)
        return page

    def _box(self, x: float, y: float, width: float, height: float) -> tuple[int, int, int, int]:
        left = MARGIN + round(x)
        top = self.top + round(y)
        return left, top, left + max(round(width), 1), top + max(round(height), 1)
