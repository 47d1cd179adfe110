"""This module draws biopsy sites, in the same way on an overlay and in the console."""

from collections.abc import Iterable
from typing import Any

from PIL import Image, ImageDraw

from dicom_node.results.overlay.page import AMBER, INK, PAPER, font
from models.findings import BiopsySite


def draw_sites(picture: Image.Image, sites: Iterable[BiopsySite]) -> None:
    """Draw each site's circle, rank and box, and a cross on the os, in sizes that suit the picture's."""
    width, height = picture.size
    line_width = max(3, height // 170)
    border = line_width // 3  # A dark border keeps a mark visible on pale tissue.
    font_size = max(15, height // 26)
    lettering: dict[str, Any] = {"font": font(font_size), "stroke_width": border + 1, "stroke_fill": PAPER}
    draw = ImageDraw.Draw(picture)
    for site in sites:
        x = site.x * width
        y = site.y * height
        radius = site.radius * height
        if site.os:
            draw.text((site.os[0] * width, site.os[1] * height), "+", INK, anchor="mm", **lettering)
        if site.kind == "hsil":
            draw.rectangle(site.box.in_pixels(height, width), outline=AMBER, width=border)
        draw.circle((x, y), radius + border, outline=PAPER, width=line_width + 2 * border)
        draw.circle((x, y), radius, outline=AMBER, width=line_width)
        above = (x, max(y - radius - line_width - 1, font_size + 2))
        draw.text(above, str(site.rank), AMBER, anchor="mb", **lettering)
