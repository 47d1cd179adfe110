"""This module finds the tissue in a picture, so that no border, burned-in text or inset reaches a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from models.card import Architecture
from models.findings import Box, Mask, NotAssessed, Pixels

Shape = tuple[int, int]

SEARCH_SHAPE = (160, 160)
MIN_SIDE = 96
MIN_TISSUE_SHARE = 0.08


@dataclass(frozen=True)
class View:
    """A view says how a part of a picture is scaled to a network's input. `pictures_of` carries that out."""

    source: Pixels
    box: Box
    """The box says where the view lies in the source."""
    window: tuple[slice, slice]
    """The window says where the view lies in the input. The rest is padding."""
    tissue: Mask
    """This mask has the input's size."""
    fill: NDArray[np.float32] | None
    """This colour, if there is one, replaces all but the tissue."""

    @property
    def size(self) -> Shape:
        rows, columns = self.window
        return rows.stop - rows.start, columns.stop - columns.start

    def crop(self, plane: Pixels) -> Pixels:
        """Return the view's part of an array that covers the picture."""
        left, top, right, bottom = self.box.in_pixels(*plane.shape[:2])
        return plane[top:bottom, left:right]

    def place(self, plane: Pixels, labels: bool = False) -> Pixels:
        """Cut, scale and pad a mask that covers the picture, so that it lies on the network's input."""
        placed = np.zeros(self.tissue.shape + plane.shape[2:], np.uint8)
        placed[self.window] = resize(self.crop(plane), self.size, labels)
        return placed

    def locate(self, x: float, y: float) -> tuple[float, float]:
        """Convert a position in the input to one in the picture, as shares of its width and height."""
        (rows, columns) = self.window
        box = self.box
        return (
            float(np.interp(x, [columns.start, columns.stop], [box.left, box.right])),
            float(np.interp(y, [rows.start, rows.stop], [box.top, box.bottom])),
        )


@dataclass(frozen=True)
class MaskedPicture:
    """A masked picture has a coarse mask of the area that a pipeline looks at.

    Training and serving both cut their views from it.
    """

    pixels: Pixels
    area: Pixels

    fill: ClassVar[NDArray[np.float32] | None] = None

    def view(self, architecture: Architecture) -> View:
        """Return the view that stretches or pads the area's bounding box to a network's input."""
        shape = architecture.input_size
        x, y, width, height = cv2.boundingRect(self.area)
        box = Box(*(np.array([x, y, x + width, y + height]) / np.tile(self.area.shape[::-1], 2)).tolist())
        size = np.array([box.bottom - box.top, box.right - box.left]) * self.pixels.shape[:2]
        rows, columns = shape
        if architecture.keep_aspect:
            rows, columns = np.maximum(size * min(shape / size), 1).round().astype(int).tolist()
        top = (shape[0] - rows) // 2
        left = (shape[1] - columns) // 2
        window = np.s_[top : top + rows, left : left + columns]
        unmasked = View(self.pixels, box, window, np.empty(shape, bool), self.fill)
        return replace(unmasked, tissue=unmasked.place(self.area) > 127)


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


def resize(pixels: Pixels, shape: Shape, labels: bool = False) -> Pixels:
    """Scale an array to some rows and columns. With `labels`, its values are never blended."""
    blending = cv2.INTER_AREA if pixels.shape[0] >= shape[0] else cv2.INTER_LINEAR
    method = cv2.INTER_NEAREST_EXACT if labels else blending
    return np.asarray(cv2.resize(pixels, (int(shape[1]), int(shape[0])), interpolation=method))
