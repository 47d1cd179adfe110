"""This module lays out an overlay's text and pictures from top to bottom."""

from functools import cache, lru_cache

from anyascii import anyascii
from PIL import Image, ImageDraw, ImageFont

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


@cache
def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


# Setting type is slow, and most of a page's lines recur on every page.
@lru_cache(512)
def wrap(words: str, size: int) -> tuple[str, ...]:
    """Break words into lines that fit between the margins."""
    lines = [""]
    for word in words.split():
        if lines[-1] and font(size).getlength(f"{lines[-1]} {word}") > INNER_WIDTH:
            lines.append(word)
        else:
            lines[-1] = f"{lines[-1]} {word}".lstrip()
    return tuple(filter(None, lines))


@lru_cache(1024)
def lettering(words: str, size: int, anchor: str) -> tuple[Image.Image, float, float]:
    """Return a line of text as a stencil, with the offset of its top left corner from the anchor."""
    left, top, right, bottom = font(size).getbbox(words, anchor=anchor)
    stencil = Image.new("L", (round(right - left) + 1, round(bottom - top) + 1))
    ImageDraw.Draw(stencil).text((-left, -top), words, 255, font(size), anchor=anchor)
    return stencil, left, top


class Page:
    """A page collects text and pictures, and is drawn once its height is known.

    An x counts from the left margin, and a y from `top`, which moves down as the page fills.
    Text is transliterated, since the font has no letters beyond ASCII.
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
        stencil, left, top = lettering(anyascii(words), size, anchor)
        self.marks.append((colour, self._box(x + left, y + top, *stencil.size), stencil))

    def heading(self, title: str, badge: str) -> None:
        self.write(0, 22, title, 32, INK, "lm")
        width = lettering(badge, 20, "mm")[0].width + 28
        self.fill(INNER_WIDTH - width, 4, width, 36, AMBER)
        self.write(INNER_WIDTH - width / 2, 22, badge, 20, PAPER, "mm")
        self.space(52)

    def paragraph(self, words: str, size: int = 17, colour: Colour = MUTED) -> None:
        for line in wrap(anyascii(words), size):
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
