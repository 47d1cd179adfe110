"""This module finds the cervix and its os in a colposcopy picture."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from models.findings import Mask, NotAssessed, Picture, Pixels, Stain, Trait
from models.view import SEARCH_SHAPE, MaskedPicture, find_field

# Each candidate rim has offsets across and down, a radius and a stretch, in half heights of the field.
ELLIPSES = np.array(
    list(
        product(
            np.linspace(-0.45, 0.45, 7),
            np.linspace(-0.3, 0.3, 5),
            np.linspace(0.7, 1.3, 10),
            (0.85, 1, 1.15, 1.3),
        )
    )
)
ANGLES = np.linspace(0, 2 * np.pi, 40, endpoint=False)
RIM_WIDTH = 0.07
CLEAR_RIM = 0.25
"""A fall in log brightness counts only up to this, so that the edge of a speculum does not win."""
OS_SPREAD = 0.28
MIN_HOLLOW = 0.25
"""A hollow must be this much darker than its surroundings, in log brightness, to be taken for the os."""
MIN_CHROMA = 10
"""Under this spread between red, green and blue, a pixel is grey."""
GLARE = 241
MAX_GLARE = 0.2
DARK = 16


@dataclass(frozen=True)
class Colpophotograph(MaskedPicture):
    """A colpophotograph is a still of the cervix.

    Its area is the whole lit field, since a lesion may reach beyond the cervix.
    """

    thumbnail: Pixels
    """The thumbnail has the size of the coarse masks."""
    stain: Stain | None = None
    """The networks of this stain examine the picture."""
    traits: dict[Trait, str] = field(default_factory=dict)
    colours: list[float] = field(default_factory=list)
    """The stain is told by these percentiles of the middle's colours."""

    @property
    def middle(self) -> Pixels:
        """Return the middle half of the field in each direction, from the thumbnail."""
        x, y, width, height = cv2.boundingRect(self.area)
        return self.thumbnail[
            y + height // 4 : y + height - height // 4, x + width // 4 : x + width - width // 4
        ]

    @cached_property
    def cervix(self) -> Pixels:
        """Return a coarse mask of the cervix.

        It is the ellipse across whose rim the light falls most, as it does into the fornix.
        """
        x, y, width, height = cv2.boundingRect(self.area)
        rows, columns = self.pixels.shape[:2]
        red = cv2.medianBlur(np.ascontiguousarray(self.thumbnail[..., 0]), 5)  # The median ignores glints.
        light = np.log(red + np.float32(20))
        unit = min(height, width * columns / rows) / 2 * np.array([rows / columns, 1])
        middles = [x + width / 2, y + height / 2] + ELLIPSES[:, :2] * unit
        axes = np.c_[ELLIPSES[:, 2] * ELLIPSES[:, 3], ELLIPSES[:, 2]] * unit

        def along_rim(scale: float) -> tuple[NDArray[np.float32], Mask]:
            across = middles[:, :1] + scale * axes[:, :1] * np.cos(ANGLES)
            down = middles[:, 1:] + scale * axes[:, 1:] * np.sin(ANGLES)
            inside = (across >= x) & (across < x + width) & (down >= y) & (down < y + height)
            row, column = (each.astype(np.int32).clip(0, SEARCH_SHAPE[0] - 1) for each in (down, across))
            return light.take(row * SEARCH_SHAPE[1] + column), inside

        inner, _ = along_rim(1 - RIM_WIDTH)
        outer, visible = along_rim(1 + RIM_WIDTH)
        # A rim beyond the picture counts a little, since a magnified cervix fills it.
        fall = np.where(visible, (inner - outer).clip(-CLEAR_RIM, CLEAR_RIM), CLEAR_RIM / 4)
        best = fall.mean(axis=1).argmax()
        cervix = np.zeros(SEARCH_SHAPE, np.uint8)
        cv2.ellipse(cervix, (middles[best].tolist(), (2 * axes[best]).tolist(), 0), 255, cv2.FILLED)
        return cervix & self.area if (cervix & self.area).any() else self.area

    @property
    def close_up(self) -> MaskedPicture:
        """Return the picture with the cervix alone as its area."""
        return MaskedPicture(self.pixels, self.cervix)

    @cached_property
    def os(self) -> tuple[float, float] | None:
        """Return the os as shares of the width and height, or None if it is unclear.

        It is the darkest hollow near the middle, unless that is shallow or has a rival.
        """
        x, y, width, height = cv2.boundingRect(self.cervix)
        # Red counts double, so that a hollow outweighs blood, which is dark only in green and blue.
        light = np.log(self.thumbnail @ np.array([0.67, 0.33, 0], np.float32) + 20)
        light = cv2.medianBlur(light, 3)
        hollow = cv2.morphologyEx(
            light, cv2.MORPH_BLACKHAT, np.ones((height // 4 | 1, width // 4 | 1), np.uint8)
        )
        down, across = np.indices(SEARCH_SHAPE)
        off_centre = np.hypot((across - x) / width - 0.5, (down - y) / height - 0.5)
        merit = (cv2.GaussianBlur(hollow, (0, 0), 3) + 0.01) * np.exp(-np.square(off_centre / OS_SPREAD))
        labels, blobs = cv2.connectedComponents((merit >= merit.max() / 2).astype(np.uint8))
        if merit.max() < MIN_HOLLOW or labels > 2:  # One label is the background's.
            return None
        row, column = (np.argwhere(blobs).mean(axis=0) + 0.5) / SEARCH_SHAPE
        return float(column), float(row)

    def clock(self, x: float, y: float) -> int | None:
        """Return the hour at which a point lies from the os, with the picture's top as 12."""
        if self.os is None:
            return None
        middle_x, middle_y = self.os
        rows, columns = self.pixels.shape[:2]
        return round(math.atan2((x - middle_x) * columns, (middle_y - y) * rows) * 6 / math.pi) % 12 or 12


def find_colpophotograph(picture: Picture) -> Colpophotograph | NotAssessed:
    """Find the lit field of a picture, and decline one that is grey or full of glare."""
    lit = find_field(picture.pixels, lambda pixels: cv2.inRange(pixels, (0, 0, 0), (DARK,) * 3) == 0)
    if isinstance(lit, NotAssessed):
        return lit
    found = Colpophotograph(picture.pixels, lit.area, lit.thumbnail)
    if np.mean(cv2.inRange(lit.thumbnail[30:-30, 30:-30], (GLARE,) * 3, (255,) * 3) > 0) > MAX_GLARE:
        return NotAssessed(reason="glare hides too much of the image")
    if np.mean(np.ptp(cv2.split(found.middle), axis=0) < MIN_CHROMA) > 0.9:
        return NotAssessed(reason="the image is grey, and the models need colour")
    return found
