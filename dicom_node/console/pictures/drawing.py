"""A frame as JPEG, and what the model drew on it as transparent layers of the same shape."""

from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dicom_node.imaging.frames import decode, read_header
from dicom_node.imaging.headers import number
from dicom_node.results import codes
from models.findings import Finding, Mask

Layer = Literal["outline", "sites"]

LAYER_ROWS = 1200  # More than a screen shows, which smooths the lines.
AMBER, DARK = (255, 196, 61, 255), (0, 0, 0, 200)


def picture(path: Path, frame: int, shorter_side: int) -> bytes:
    whole = Image.fromarray(decode(path, frame, shorter_side))
    whole.thumbnail((2 * shorter_side, 2 * shorter_side))
    return _encoded(whole, "jpeg", quality=92, subsampling=0)


def overlay(path: Path, finding: Finding, layer: Layer) -> bytes:
    header = read_header(path)
    rows, columns = number(header, "Rows"), number(header, "Columns")
    scale = min(LAYER_ROWS / rows, 2 * LAYER_ROWS / columns)
    size = round(scale * columns), round(scale * rows)
    return _encoded((_outline if layer == "outline" else _sites)(finding, size), "png", compress_level=1)


def _outline(finding: Finding, size: tuple[int, int]) -> Image.Image:
    """A line and no fill, since the colour inside is what a reader must judge."""
    if finding.region is None:
        return Image.new("LA", size)
    mask = finding.region.mask(size[1], size[0])
    edge = _grown(mask) & _grown(~mask)
    line = _grown(_grown(edge))
    layer = Image.fromarray(line.astype(np.uint8) + _grown(line))
    layer.putpalette([0, 0, 0, 0, 0, 0, 0, 110, *codes.SEGMENTS[finding.region.kind].colour, 255], "RGBA")
    return layer


def _grown(mask: Mask) -> Mask:
    grown = mask.copy()
    grown[1:] |= mask[:-1]
    grown[:-1] |= mask[1:]
    grown[:, 1:] |= mask[:, :-1]
    grown[:, :-1] |= mask[:, 1:]
    return grown


def _sites(finding: Finding, size: tuple[int, int]) -> Image.Image:
    layer, (width, height) = Image.new("RGBA", size), size
    draw, font = ImageDraw.Draw(layer), ImageFont.load_default(height // 24)
    lettering: dict[str, Any] = {"font": font, "stroke_width": 3, "stroke_fill": DARK}
    for site in finding.sites:
        x, y, radius = site.x * width, site.y * height, site.radius * height
        if site.os:
            draw.text((site.os[0] * width, site.os[1] * height), "+", "white", anchor="mm", **lettering)
        if site.kind == "hsil":
            draw.rectangle(site.box.in_pixels(height, width), outline=AMBER, width=2)
        draw.circle((x, y), radius + 2, outline=DARK, width=11)
        draw.circle((x, y), radius, outline=AMBER, width=7)
        draw.text((x, max(y - radius - 8, height // 20)), str(site.rank), AMBER, anchor="mb", **lettering)
    return layer


def _encoded(image: Image.Image, kind: str, **options: int) -> bytes:
    content = BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()
