"""This module writes a model's outlines as labelme files.

They count as labels once a person has checked them.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import cv2

from dicom_node.errors import UserError
from models.findings import BiopsySite, Region

FLAG = "checked"
BIOPSY_SITE = "biopsy site"
"""A point with this label marks where a clinician chose to take a biopsy. It is no lesion."""
STAMP = "scopenodeDraft"
"""This key holds the checksum of the shapes as the model drew them."""
TOLERANCE = 0.002
"""A polygon may stray by this share of the picture's height, which saves most of the points to drag."""


def write_outline(
    path: Path,
    image: Path,
    region: Region | None,
    size: tuple[int, int],
    is_checked: bool = False,
    sites: Sequence[BiopsySite] = (),
) -> None:
    """Write an outline as a labelme file. Unless it `is_checked`, it waits for a person to correct it."""
    rows, columns = size
    mask = region.mask(rows, columns) if region else np.zeros((rows, columns), bool)
    outlines, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygons = [cv2.approxPolyDP(each, TOLERANCE * rows, closed=True)[:, 0].tolist() for each in outlines]
    shapes = [
        {"label": "lesion", "points": points, "group_id": None, "shape_type": "polygon", "flags": {}}
        for points in polygons
        if len(points) > 2
    ]
    for site in sites:
        point = [site.x * columns, site.y * rows]
        shapes.append(
            {"label": BIOPSY_SITE, "points": [point], "group_id": None, "shape_type": "point", "flags": {}}
        )
    draft = {"version": "5.0.1", "flags": {FLAG: is_checked}, "shapes": shapes, STAMP: _stamp(shapes)}
    _write(path, draft | {"imageHeight": rows, "imageWidth": columns}, image)


def carry_over(corrected: Path, path: Path, image: Path) -> None:
    """Copy a corrected labelme file from an earlier export, and point it at `image`."""
    try:
        _write(path, json.loads(corrected.read_bytes()), image)
    except (TypeError, ValueError) as error:
        raise UserError(f"{corrected} is not a labelme file ({error}). Correct or remove it.") from error


def is_draft(path: Path) -> bool:
    """Tell whether an outline is neither corrected nor ticked as checked.

    No model may learn from its own outlines, or be scored on them.
    """
    if path.suffix.lower() != ".json":
        return False
    try:
        annotation = json.loads(path.read_bytes())
        return not annotation["flags"][FLAG] and annotation[STAMP] == _stamp(annotation["shapes"])
    except KeyError, TypeError, ValueError:  # Reading its lesions names any fault.
        return False


def _stamp(shapes: list[dict[str, Any]]) -> str:
    drawn = [(shape["label"], [[round(x), round(y)] for x, y in shape["points"]]) for shape in shapes]
    return hashlib.sha256(json.dumps(drawn).encode()).hexdigest()[:16]


def _write(path: Path, annotation: dict[str, Any], image: Path) -> None:
    path.write_text(json.dumps(annotation | {"imagePath": image.name, "imageData": None}))
