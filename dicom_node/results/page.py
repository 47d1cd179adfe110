"""Lays out an overlay's text and pictures from top to bottom."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from models.findings import Pixels

Colour = tuple[int, int, int]

WIDTH, MARGIN, GAP = 1200, 32, 16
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


def wrap(words: str, size: int, width: int) -> list[str]:
    lines = [""]
    for word in words.split():
        if lines[-1] and font(size).getlength(f"{lines[-1]} {word}") > width:
            lines.append(word)
        else:
            lines[-1] = f"{lines[-1]} {word}".lstrip()
    return lines


class Page:
    def __init__(self) -> None:
        self.bands: list[Image.Image] = []
        self.space(MARGIN - GAP // 2)

    def band(self, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
        """The next stretch of the page, between the margins."""
        self.bands.append(Image.new("RGB", (INNER_WIDTH, height), PAPER))
        return self.bands[-1], ImageDraw.Draw(self.bands[-1])

    def space(self, height: int = GAP) -> None:
        self.band(height)

    def heading(self, title: str, badge: str) -> None:
        _, draw = self.band(52)
        draw.text((0, 22), title, INK, font(32), anchor="lm")
        left = INNER_WIDTH - font(20).getlength(badge) - 28
        draw.rounded_rectangle((left, 4, INNER_WIDTH - 1, 40), 6, AMBER)
        draw.text((left + 14, 22), badge, PAPER, font(20), anchor="lm")

    def paragraph(self, words: str, size: int = 17, colour: Colour = MUTED) -> None:
        for line in wrap(words, size, INNER_WIDTH):
            self.band(round(1.45 * size))[1].text((0, 0), line, colour, font(size))

    def row(self, tiles: Sequence[Image.Image]) -> None:
        band, _ = self.band(max(tile.height for tile in tiles))
        for index, tile in enumerate(tiles):
            band.paste(tile, (index * (tile.width + GAP), 0))
        self.space()

    def pixels(self) -> Pixels:
        height = sum(band.height for band in self.bands) + MARGIN - GAP // 2
        page, top = Image.new("RGB", (WIDTH, height), PAPER), 0
        for band in self.bands:
            page.paste(band, (MARGIN, top))
            top += band.height
        return np.asarray(page)
