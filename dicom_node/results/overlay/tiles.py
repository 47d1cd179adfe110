"""This module cuts out the pictures that overlays and the PDF show, and draws their findings on them."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from dicom_node.imaging.frames import open_frames
from dicom_node.results.assessment import Still
from dicom_node.results.overlay.annotation import annotated
from models.findings import WORKING_SIZE, Finding, Pixels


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


def with_pixels(findings: Iterable[tuple[Still, Finding]]) -> Iterator[tuple[Still, Finding, Pixels]]:
    """Add each still's pixels. A clip is opened once, and decoded from the key frame before each still."""
    for path, of_file in groupby(findings, key=lambda pair: pair[0].path):
        with open_frames(path) as frames:
            for still, finding in of_file:
                pixels = frames.decode(still.frame, WORKING_SIZE) if still.pixels is None else still.pixels
                yield still, finding, pixels


def make_tile(still: Still, finding: Finding, pixels: Pixels, width: int, height: int) -> Tile:
    """Fit a still's field of view into a width and height, with its finding drawn on it."""
    # The picture is cropped last, since a finding's positions refer to the whole of it.
    field = finding.field_of_view
    rows, columns = pixels.shape[:2]
    scale = min(width / ((field.right - field.left) * columns), height / ((field.bottom - field.top) * rows))
    while pixels.shape[0] >= 2 * max(scale * rows, 1):  # Interpolation alone would skip pixels.
        pixels = np.asarray(cv2.pyrDown(pixels), np.uint8)
    size = max(round(scale * columns), 1), max(round(scale * rows), 1)
    whole = annotated(np.asarray(cv2.resize(pixels, size), np.uint8), finding)
    return Tile(still, finding, whole.crop(field.in_pixels(whole.height, whole.width)))
