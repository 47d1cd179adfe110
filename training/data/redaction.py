"""This module blacks out all of a picture but its field of view, since scopes burn names into the margin."""

import cv2
import numpy as np

from models.findings import Mask, Pixels

BLACK = 24
NOISE = 5
"""An analogue capture leaves this much noise in an even area, after smoothing."""
LETTER_CONTRAST = 90
THICKEST_STROKE = 0.03
"""No letter has a stroke thicker than this share of the picture's shorter side."""
COLOUR_STEP = 16
MIN_PANEL = 0.01
MIN_FIELD = 0.08
MIN_COLOURED = 0.25
SOME = np.s_[::2, ::2]


def redacted(pixels: Pixels) -> Pixels | None:
    """Black out all but the field of view. Return None if there is none, as in a scanned letter."""
    field = field_of_view(pixels)
    return None if field is None else np.asarray(cv2.copyTo(pixels, field))


def field_of_view(pixels: Pixels) -> Pixels | None:
    """Return a mask of the largest solid area that is no backdrop, and of what it encloses.

    Letters are thin and hard-edged, so never solid. That shows only at full size: shrunk, they blur together.
    """
    red, green, blue = cv2.split(pixels)
    brightest = cv2.max(cv2.max(red, green), blue)
    darkest = cv2.min(cv2.min(red, green), blue)
    lit = (brightest > BLACK) & ~_panel_coloured(pixels)
    field = _largest_solid(lit & _even(pixels, 3, LETTER_CONTRAST))
    if not field.any():
        return None
    # Glints and the rim are hard-edged too. A field of view is convex, which gives them back.
    cv2.fillConvexPoly(field, cv2.convexHull(cv2.findNonZero(field)), [1])
    field = _largest_solid(lit & (cv2.dilate(field, _square(3)) > 0))
    inside = field[SOME] > 0
    coloured = (darkest[SOME] < 0.85 * brightest[SOME]) & (blue[SOME] < brightest[SOME])
    return field if inside.mean() >= MIN_FIELD and coloured[inside].mean() >= MIN_COLOURED else None


def _largest_solid(mask: Mask) -> Pixels:
    brush = _square(max(int(THICKEST_STROKE * min(mask.shape)), 4) | 1)
    solid = cv2.morphologyEx(
        mask.view(np.uint8), cv2.MORPH_OPEN, brush, borderType=cv2.BORDER_CONSTANT, borderValue=[0]
    )
    outlines, _ = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    filled = np.zeros(mask.shape, np.uint8)
    if outlines:
        cv2.drawContours(filled, [max(outlines, key=cv2.contourArea)], 0, [1], cv2.FILLED)
    return filled


def _panel_coloured(pixels: Pixels) -> Mask:
    """Mark the colours of drawn panels: one exact colour over a wide area, or an even grey or blue."""
    enough = MIN_PANEL * pixels[SOME].size / 3
    exact = pixels[SOME] @ np.array([1 << 16, 1 << 8, 1], np.int32)
    values, counts = np.unique(exact[_even(pixels, 5, 0)[SOME]], return_counts=True)
    smooth = np.asarray(cv2.blur(pixels, (5, 5)), np.uint8)
    red, green, blue = smooth[SOME].astype(np.int16).transpose(2, 0, 1)
    cold = _even(smooth, 9, NOISE)[SOME] & (red <= blue + NOISE) & (green <= blue + 3 * NOISE)
    cold &= blue > BLACK
    drawn = np.isin(exact, values[counts > enough]) | (cold & (cold.sum() > enough))

    levels = 256 // COLOUR_STEP
    red, green, blue = (pixels // COLOUR_STEP).transpose(2, 0, 1)
    colours = (red.astype(np.uint16) * levels + green) * levels + blue
    return np.asarray((np.bincount(colours[SOME][drawn], minlength=levels**3) > enough / 10)[colours])


def _even(pixels: Pixels, size: int, tolerance: int) -> Mask:
    """Mark where no channel varies by more than `tolerance` within a square."""
    spread = cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, _square(size))
    return np.asarray(cv2.inRange(spread, np.zeros(3), np.full(3, float(tolerance))) > 0)


def _square(side: int) -> Pixels:
    return np.ones((side, side), np.uint8)
