"""This module turns a detector's output into biopsy sites."""

from collections.abc import Iterator, Mapping

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from models.colposcopy.cervix import Colpophotograph
from models.findings import BiopsySite, Box, Mask
from models.view import View

RADIUS = 0.04
"""A biopsy circle's radius is this share of the field's height. A photograph has no scale in millimetres."""


def detected_sites(
    photograph: Colpophotograph, view: View, detections: Mapping[str, Tensor]
) -> Iterator[BiopsySite]:
    """Yield a site at each lesion's deepest point, since the middle of a crescent's box is healthy."""
    boxes = detections["boxes"].tolist()
    masks = (detections["masks"][:, 0] > 0.5).cpu().numpy()
    for (left, top, right, bottom), mask, confidence in zip(
        boxes, masks, detections["scores"].tolist(), strict=True
    ):
        x, y = _peak(_depth(mask)) if mask.any() else ((left + right) / 2, (top + bottom) / 2)
        box = Box(*view.locate(left, top), *view.locate(right, bottom))
        x, y = view.locate(x, y)
        radius = RADIUS * (view.box.bottom - view.box.top)
        yield BiopsySite(
            kind="hsil",
            box=box,
            x=x,
            y=y,
            radius=radius,
            confidence=confidence,
            os=photograph.os,
            clock=photograph.clock(x, y),
        )


def _depth(mask: Mask) -> NDArray[np.float32]:
    """Return each pixel's distance to the nearest one outside the mask or the picture."""
    distances = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3)
    return np.asarray(distances[1:-1, 1:-1], np.float32)


def _peak(values: NDArray[np.float32]) -> tuple[float, float]:
    row, column = np.unravel_index(values.argmax(), values.shape)
    return float(column) + 0.5, float(row) + 0.5
