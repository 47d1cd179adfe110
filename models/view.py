"""This module finds the tissue in a picture, so that no border, burned-in text or inset reaches a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from models.card import Architecture
from models.findings import Box, Mask, NotAssessed, Pixels

Shape = tuple[int, int]

SEARCH_SHAPE = (160, 160)
MIN_SIDE = 96
MIN_TISSUE_SHARE = 0.08


@dataclass(frozen=True)
class View:
    """A view is a part of a picture, scaled to a network's input."""

    box: Box
    """The box says where the view lies in the picture."""
    window: tuple[slice, slice]
    """The window says where the view lies in `pixels`. The rest is padding."""
    pixels: Pixels
    tissue: Mask

    def place(self, plane: Pixels, labels: bool = False) -> Pixels:
        """Cut, scale and pad another array that covers the picture, as the view's own pixels were."""
        left, top, right, bottom = self.box.in_pixels(*plane.shape[:2])
        placed = np.zeros(self.tissue.shape + plane.shape[2:], np.uint8)
        rows, columns = placed[self.window].shape[:2]
        placed[self.window] = resize(plane[top:bottom, left:right], (rows, columns), labels)
        return placed

    def locate(self, x: float, y: float) -> tuple[float, float]:
        """Convert a position in `pixels` to one in the picture, as shares of its width and height."""
        (rows, columns) = self.window
        box = self.box
        return (
            float(np.interp(x, [columns.start, columns.stop], [box.left, box.right])),
            float(np.interp(y, [rows.start, rows.stop], [box.top, box.bottom])),
        )

    @cached_property
    def sharpness(self) -> float:
        """Return fine detail as a share of coarse detail, which exposure and contrast do not change."""
        green = self.pixels[..., 1].astype(np.float32)
        soft = cv2.GaussianBlur(green, (0, 0), 1.5)
        softer = cv2.GaussianBlur(green, (0, 0), 5)
        # The field's own edge is sharp however blurred the picture is.
        inside = cv2.erode(self.tissue.astype(np.uint8), np.ones((21, 21), np.uint8)) > 0
        fine = np.square(green - soft)[inside].sum()
        coarse = np.square(soft - softer)[inside].sum()
        return float(np.sqrt(fine / (coarse + inside.sum() + 1)))


class Field(NamedTuple):
    """A field of view is given as a coarse mask, with a thumbnail of the picture at the same size."""

    area: Pixels
    thumbnail: Pixels


def find_field(pixels: Pixels, is_tissue: Callable[[Pixels], Mask]) -> Field | NotAssessed:
    """Find the largest stretch of tissue, with what it encloses: lumen, glare and instruments."""
    if min(pixels.shape[:2]) < MIN_SIDE:
        return NotAssessed(reason=f"the image is under {MIN_SIDE} pixels on a side")
    small = resize(pixels, SEARCH_SHAPE)
    if cv2.meanStdDev(small)[1].max() < 2:
        return NotAssessed(reason="the image is blank")
    solid = cv2.morphologyEx(is_tissue(small).astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    outlines, _ = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    field = np.zeros(SEARCH_SHAPE, np.uint8)
    if outlines:
        cv2.drawContours(field, [max(outlines, key=cv2.contourArea)], 0, 255, cv2.FILLED)
    if np.mean(field > 0) < MIN_TISSUE_SHARE:
        return NotAssessed(reason="the image shows too little tissue in white light")
    return Field(field, small)


def reddish(pixels: Pixels) -> Mask:
    """Mark the pixels that have the colours of mucosa in white light."""
    red, green, blue = pixels.astype(np.int16).transpose(2, 0, 1)
    return np.asarray(
        (red > 30) & (red + 3 >= green) & (red > 0.8 * blue) & (red - np.minimum(green, blue) > 8)
    )


def cut(pixels: Pixels, area: Pixels, architecture: Architecture) -> View:
    """Cut out the bounding box of the coarse mask `area`, and stretch or pad it to a network's input."""
    shape = architecture.input_size
    keep_aspect = architecture.keep_aspect
    x, y, width, height = cv2.boundingRect(area)
    box = Box(*(np.array([x, y, x + width, y + height]) / np.tile(area.shape[::-1], 2)).tolist())
    size = np.array([box.bottom - box.top, box.right - box.left]) * pixels.shape[:2]
    rows, columns = shape
    if keep_aspect:
        rows, columns = np.maximum(size * min(shape / size), 1).round().astype(int)
    top = (shape[0] - rows) // 2
    left = (shape[1] - columns) // 2
    uncut = View(box, np.s_[top : top + rows, left : left + columns], pixels, np.empty(shape, bool))
    return replace(uncut, pixels=uncut.place(pixels), tissue=uncut.place(area) > 127)


def resize(pixels: Pixels, shape: Shape, labels: bool = False) -> Pixels:
    """Scale an array to some rows and columns. With `labels`, its values are never blended."""
    blending = cv2.INTER_AREA if pixels.shape[0] >= shape[0] else cv2.INTER_LINEAR
    method = cv2.INTER_NEAREST_EXACT if labels else blending
    return np.asarray(cv2.resize(pixels, (int(shape[1]), int(shape[0])), interpolation=method))
