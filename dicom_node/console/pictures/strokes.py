"""This module turns a model's regions into strokes, which a clinician can then correct."""

from collections.abc import Sequence

import numpy as np
lazy import cv2

from dicom_node.results.verification import Stroke
from models.findings import Region

SIZE = 512
TOLERANCE = 0.7
"""A stroke may stray from the region's edge by this many pixels."""
MAX_STROKES = 100


def strokes_of(regions: Sequence[Region | None]) -> list[list[Stroke]]:
    return [_strokes(region) if region else [] for region in regions]


def _strokes(region: Region) -> list[Stroke]:
    """Trace a region's edges. Larger ones come first, so that a hole follows the area that it lies in."""
    edges, _ = cv2.findContours(
        region.mask(SIZE, SIZE).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
    )
    strokes = []
    for edge in sorted(edges, key=cv2.contourArea, reverse=True)[:MAX_STROKES]:
        corners = (cv2.approxPolyDP(edge, TOLERANCE, closed=True)[:, 0] + 0.5) / SIZE
        if len(corners) > 2:
            # OpenCV runs around a hole in the opposite direction.
            is_hole = cv2.contourArea(edge, oriented=True) > 0
            strokes.append(Stroke(points=corners.round(4).tolist(), erases=is_hole))
    return strokes
