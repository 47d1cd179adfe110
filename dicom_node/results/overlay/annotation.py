"""Draws a finding on its picture."""

import cv2
import numpy as np
from PIL import Image, ImageDraw

from dicom_node.results import codes
from dicom_node.results.overlay.page import AMBER, INK, PAPER, Colour, font
from models.findings import Finding, Mask, Pixels


def annotated(original: Image.Image | Pixels, finding: Finding) -> Image.Image:
    pixels = np.asarray(original)
    height, width = pixels.shape[:2]
    if region := finding.region:
        picture = draw_outline(pixels, region.mask(height, width), codes.SEGMENTS[region.kind].colour)
    else:
        picture = Image.fromarray(pixels)
    draw, size = ImageDraw.Draw(picture), max(15, height // 30)
    for site in finding.sites:
        x, y, radius = site.x * width, site.y * height, site.radius * height
        if site.os:
            draw.text((site.os[0] * width, site.os[1] * height), "+", INK, font(size), anchor="mm")
        if site.kind == "hsil":
            draw.rectangle(site.box.in_pixels(height, width), outline=AMBER)
        draw.circle((x, y), radius + 1, outline=PAPER, width=5)
        draw.circle((x, y), radius, outline=AMBER, width=3)
        above = (x, max(y - radius - 4, size + 2))
        draw.text(above, str(site.rank), AMBER, font(size), anchor="mb", stroke_width=2, stroke_fill=PAPER)
    return picture


def draw_outline(picture: Image.Image | Pixels, mask: Mask, colour: Colour) -> Image.Image:
    """A line and no fill, since the colour inside is what a reader must judge."""
    outlines, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_TC89_KCOS)
    pixels = np.array(picture)
    cv2.drawContours(pixels, outlines, -1, colour, 2, cv2.LINE_AA)
    return Image.fromarray(pixels)
