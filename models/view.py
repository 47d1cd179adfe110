"""Finds the tissue in a picture, so that borders, burned-in text and insets do not reach a model."""

from dataclasses import dataclass

import cv2
import numpy as np

from models.findings import Box, Mask, NotAssessed, Pixels

SEARCH_SIZE = 160
MIN_SIDE = 96
MIN_TISSUE_SHARE = 0.08


@dataclass(frozen=True)
class View:
    """The field of view, scaled to a model's square input."""

    box: Box
    pixels: Pixels
    tissue: Mask

    def sharpness(self) -> float:
        """Fine detail as a share of coarse detail, which exposure and contrast do not change."""
        green = self.pixels[..., 1].astype(np.float32)
        soft, softer = cv2.GaussianBlur(green, (0, 0), 1.5), cv2.GaussianBlur(green, (0, 0), 5)
        # The field's own edge is sharp however blurred the picture is.
        inside = cv2.erode(self.tissue.astype(np.uint8), np.ones((21, 21), np.uint8)) > 0
        fine, coarse = np.square(green - soft)[inside].sum(), np.square(soft - softer)[inside].sum()
        return float(np.sqrt(fine / (coarse + inside.sum() + 1)))


def find_view(pixels: Pixels, size: int) -> View | NotAssessed:
    rows, columns = pixels.shape[:2]
    if min(rows, columns) < MIN_SIDE:
        return NotAssessed(reason=f"the image is under {MIN_SIDE} pixels on a side")
    small = resize(pixels, SEARCH_SIZE)
    if small.std(axis=(0, 1)).max() < 2:
        return NotAssessed(reason="the image is blank")
    tissue = _largest_tissue_area(small)
    if tissue.mean() < MIN_TISSUE_SHARE:
        return NotAssessed(reason="the image shows too little tissue in white light")
    x, y, width, height = cv2.boundingRect(tissue)
    box = Box(*(edge / SEARCH_SIZE for edge in (x, y, x + width, y + height)))
    return View(box, crop(pixels, box, size), resize(255 * tissue[y : y + height, x : x + width], size) > 127)


def crop(pixels: Pixels, box: Box, size: int) -> Pixels:
    left, top, right, bottom = box.in_pixels(*pixels.shape[:2])
    return resize(pixels[top:bottom, left:right], size)


def resize(pixels: Pixels, size: int) -> Pixels:
    method = cv2.INTER_AREA if min(pixels.shape[:2]) >= size else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (size, size), interpolation=method))


def _largest_tissue_area(pixels: Pixels) -> Pixels:
    """Mucosa is reddish; what it encloses (lumen, glare, instruments) belongs to the view too."""
    red, green, blue = pixels.astype(np.int16).transpose(2, 0, 1)
    reddish = (red > 30) & (red + 3 >= green) & (red > 0.8 * blue) & (red - np.minimum(green, blue) > 8)
    solid = cv2.morphologyEx(reddish.astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    outlines, _ = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    area = np.zeros(reddish.shape, np.uint8)
    if outlines:
        cv2.drawContours(area, [max(outlines, key=cv2.contourArea)], 0, 1, cv2.FILLED)
    return area
