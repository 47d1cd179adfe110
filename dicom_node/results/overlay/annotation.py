"""This module draws a finding on its picture."""

import cv2
import numpy as np
from PIL import Image

from dicom_node.results import terms
from dicom_node.results.overlay.page import Colour
from dicom_node.results.overlay.sites import draw_sites
from models.findings import Finding, Mask, Pixels


def annotated(original: Image.Image | Pixels, finding: Finding) -> Image.Image:
    """Return a copy of a picture with the finding's outline and biopsy sites."""
    pixels = np.asarray(original)
    height, width = pixels.shape[:2]
    if region := finding.region:
        picture = draw_outline(pixels, region.mask(height, width), terms.SEGMENTS[region.kind].colour)
    else:
        picture = Image.fromarray(pixels)
    draw_sites(picture, finding.sites)
    return picture


def draw_outline(picture: Image.Image | Pixels, mask: Mask, colour: Colour) -> Image.Image:
    """Return a copy with the mask's outline. It has no fill, since a reader judges the colour inside."""
    outlines, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_TC89_KCOS)
    pixels = np.array(picture)
    cv2.drawContours(pixels, outlines, -1, colour, 2, cv2.LINE_AA)
    return Image.fromarray(pixels)
