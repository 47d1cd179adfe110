"""Blacks out all of a picture but its field of view, since scopes burn names and dates into the margin."""

import cv2
import numpy as np

from models.findings import Mask, Pixels

BLACK = 24
"""Above the noise that JPEG leaves around white letters."""
THICKEST_STROKE = 0.03
"""As a share of the picture's shorter side."""
COLOUR_STEP = 16
NOISE = 5
MIN_PANEL = 0.01
MIN_FIELD = 0.08
MIN_COLOURED = 0.25


def redacted(pixels: Pixels) -> Pixels | None:
    """None if it has no field of view, as a scanned letter or a title screen has not."""
    field = field_of_view(pixels)
    return None if field is None else np.asarray(cv2.copyTo(pixels, field))


def field_of_view(pixels: Pixels) -> Pixels | None:
    """The largest solid area that is no backdrop, and what it encloses.

    Letters are thin, and so never solid. That shows only at full size: shrunk, they blur into a block.
    """
    red, green, blue = cv2.split(pixels)
    brightest, darkest = cv2.max(cv2.max(red, green), blue), cv2.min(cv2.min(red, green), blue)
    lit = (brightest > BLACK) & ~_panel_coloured(pixels)
    brush = np.ones((max(int(THICKEST_STROKE * min(lit.shape)), 4) | 1,) * 2, np.uint8)
    solid = cv2.morphologyEx(
        lit.view(np.uint8), cv2.MORPH_OPEN, brush, borderType=cv2.BORDER_CONSTANT, borderValue=[0]
    )
    outlines, _ = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    field = np.zeros(lit.shape, np.uint8)
    if outlines:
        cv2.drawContours(field, [max(outlines, key=cv2.contourArea)], 0, [1], cv2.FILLED)
    some = np.s_[::4, ::4]
    inside = field[some] > 0
    coloured = (darkest[some] < 0.85 * brightest[some]) & (blue[some] < brightest[some])
    return field if inside.mean() >= MIN_FIELD and coloured[inside].mean() >= MIN_COLOURED else None


def _panel_coloured(pixels: Pixels) -> Mask:
    """Pixels of any colour that is somewhere perfectly even, as drawn areas are and tissue is not."""
    levels = 256 // COLOUR_STEP
    red, green, blue = cv2.split(pixels // COLOUR_STEP)
    colours = (red.astype(np.uint16) * levels + green) * levels + blue
    some, soft = np.s_[::2, ::2], np.asarray(cv2.blur(pixels, (5, 5)), np.uint8)
    warmth = cv2.subtract(cv2.max(soft[some][..., 0], soft[some][..., 1]), soft[some][..., 2])
    # An analogue capture adds noise, but tissue is never grey or blue.
    even = _even(pixels, 1)[some] | (_even(soft, NOISE)[some] & (warmth <= NOISE))
    counts = np.bincount(colours[some][even], minlength=levels**3)
    counts[0] = 0  # Black is known without this.
    if counts.sum() < MIN_PANEL * colours[some].size:
        return np.zeros(colours.shape, bool)
    return np.asarray((counts > counts.sum() / 50)[colours])


def _even(pixels: Pixels, tolerance: int) -> Mask:
    spread = cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, np.ones((9, 9), np.uint8))
    return np.asarray(cv2.inRange(spread, np.zeros(3), np.full(3, float(tolerance))) > 0)
