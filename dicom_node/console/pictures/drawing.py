"""This module renders a frame as JPEG, and the model's marks as transparent layers of the same shape."""

from io import BytesIO
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from dicom_node.imaging.frames import decode, read_header
from dicom_node.imaging.headers import number
from dicom_node.results import terms
from dicom_node.results.overlay.sites import draw_sites
from models.findings import Box, Finding, Mask, Region

Layer = Literal["outline", "sites"]

LAYER_ROWS = 1200  # This is more than a screen shows, which smooths the lines.


def picture(path: Path, frame: int, shorter_side: int) -> bytes:
    """Return a frame as JPEG, decoded no larger than `shorter_side` needs."""
    whole = Image.fromarray(decode(path, frame, shorter_side))
    whole.thumbnail((2 * shorter_side, 2 * shorter_side))
    return _encoded(whole, "jpeg", quality=92, subsampling=0)


def overlay(path: Path, finding: Finding, layer: Layer) -> bytes:
    """Return one layer of a finding as a transparent PNG."""
    size = _layer_size(path)
    drawn = _outline(finding, size) if layer == "outline" else _sites(finding, size)
    return _encoded(drawn, "png", compress_level=1)


def marks(path: Path, finding: Finding) -> bytes:
    """Return a finding's outline and biopsy sites together, as a transparent PNG."""
    drawn = _outline(finding, _layer_size(path))
    if finding.sites:
        drawn = drawn.convert("RGBA")
        draw_sites(drawn, finding.sites)
    return _encoded(drawn, "png", compress_level=1)


def warm_up() -> None:
    """Import the libraries that the first picture would otherwise wait for."""
    Region.from_scores("", Box(0, 0, 1, 1), np.ones((1, 1), np.float32)).mask(1, 1)


def _layer_size(path: Path) -> tuple[int, int]:
    header = read_header(path)
    rows = number(header, "Rows")
    columns = number(header, "Columns")
    scale = min(LAYER_ROWS / rows, 2 * LAYER_ROWS / columns)
    return round(scale * columns), round(scale * rows)


def _outline(finding: Finding, size: tuple[int, int]) -> Image.Image:
    """Draw the region's outline. It is not filled, since a reader must judge the colour inside."""
    if finding.region is None:
        return Image.new("LA", size)
    mask = finding.region.mask(size[1], size[0])
    edge = _dilated(mask) & _dilated(~mask)
    line = _dilated(_dilated(edge))
    # The palette's entries are the transparent ground, the line's dark border and the line.
    layer = Image.fromarray(line.astype(np.uint8) + _dilated(line))
    layer.putpalette([0, 0, 0, 0, 0, 0, 0, 110, *terms.SEGMENTS[finding.region.kind].colour, 255], "RGBA")
    return layer


def _dilated(mask: Mask) -> Mask:
    dilated = mask.copy()
    dilated[1:] |= mask[:-1]
    dilated[:-1] |= mask[1:]
    dilated[:, 1:] |= mask[:, :-1]
    dilated[:, :-1] |= mask[:, 1:]
    return dilated


def _sites(finding: Finding, size: tuple[int, int]) -> Image.Image:
    layer = Image.new("RGBA", size)
    draw_sites(layer, finding.sites)
    return layer


def _encoded(image: Image.Image, file_format: str, **options: int) -> bytes:
    content = BytesIO()
    image.save(content, file_format, **options)
    return content.getvalue()
