"""This module cuts out the pictures that overlays and the PDF show, and draws their findings on them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from math import ceil
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from dicom_node.imaging.frames import open_frames
from dicom_node.imaging.headers import number
from dicom_node.results.assessment import Still
from dicom_node.results.overlay.annotation import annotated
from models.findings import WORKING_SIZE, Box, Finding, Pixels

Size = tuple[int, int]
"""A size is a width and a height."""


class Tile(NamedTuple):
    """A tile is a still's picture with its finding drawn on it, scaled for a page."""

    still: Still
    finding: Finding
    picture: Image.Image

    @property
    def name(self) -> str:
        traits = [self.finding.traits.get("location"), self.finding.traits.get("stain")]
        return ", ".join(filter(None, [self.still.name, *traits]))

    @property
    def caption(self) -> str:
        grade = f", Mayo {self.finding.traits['mayo']}" if "mayo" in self.finding.traits else ""
        return self.finding.statement + grade


def tiles_of(wanted: Iterable[tuple[Still, Finding, Sequence[Size]]]) -> Iterator[dict[Size, Tile]]:
    """Yield each still's tiles, in the sizes wanted of it.

    A picture is decoded once, and no larger than its tiles need. A clip is opened once.
    """
    for path, of_file in groupby(wanted, key=lambda each: each[0].path):
        with ExitStack() as stack:
            frames = None
            for still, finding, sizes in of_file:
                pixels = still.pixels
                if pixels is None:
                    frames = frames or stack.enter_context(open_frames(path))
                    pixels = frames.decode(still.frame, _shorter_side(still, finding, sizes))
                yield {size: _tile(still, finding, pixels, size) for size in sizes}


def _shorter_side(still: Still, finding: Finding, sizes: Sequence[Size]) -> int:
    """Return the shorter side of the whole picture in the largest tile, but no more than a model sees."""
    rows = number(still.header, "Rows")
    columns = number(still.header, "Columns")
    scale = max(_scale(finding.field_of_view, rows, columns, size) for size in sizes)
    return min(ceil(scale * min(rows, columns)), WORKING_SIZE)


def _scale(field: Box, rows: int, columns: int, size: Size) -> float:
    """Return the factor by which a picture's field of view comes to fit a tile."""
    width, height = size
    return min(width / ((field.right - field.left) * columns), height / ((field.bottom - field.top) * rows))


def _tile(still: Still, finding: Finding, pixels: Pixels, limits: Size) -> Tile:
    """Fit a still's field of view into a width and height, with its finding drawn on it."""
    # The picture is cropped last, since a finding's positions refer to the whole of it.
    field = finding.field_of_view
    rows, columns = pixels.shape[:2]
    scale = _scale(field, rows, columns, limits)
    while pixels.shape[0] >= 2 * max(scale * rows, 1):  # Interpolation alone would skip pixels.
        pixels = np.asarray(cv2.pyrDown(pixels), np.uint8)
    size = max(round(scale * columns), 1), max(round(scale * rows), 1)
    whole = annotated(np.asarray(cv2.resize(pixels, size), np.uint8), finding)
    return Tile(still, finding, whole.crop(field.in_pixels(whole.height, whole.width)))
