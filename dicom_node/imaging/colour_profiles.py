"""This module converts a picture from its ICC profile to sRGB, in which the models were trained."""

from functools import lru_cache
from io import BytesIO
from itertools import product

import numpy as np
from PIL import Image, ImageCms
from pydicom import Dataset

from dicom_node.imaging.headers import items
from models.findings import Pixels

TEST_COLOURS = np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)
SRGB_TOLERANCE = 1
"""The many sRGB profiles in use differ by this many levels, which is not worth a conversion."""


def stated_profile(header: Dataset) -> bytes | None:
    """Return the ICC profile in a header, or in its first optical path."""
    for holder in (header, *items(header, "OpticalPathSequence")[:1]):
        element = holder.get_item("ICCProfile", keep_deferred=True)
        if element is not None and isinstance(element.value, bytes) and element.value:
            return element.value
    return None


def to_srgb(pixels: Pixels, profile: bytes | None) -> Pixels:
    """Return the picture in sRGB. Without a usable RGB profile it is taken as that, as viewers do."""
    transform = _transform(profile) if profile else None
    return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels


@lru_cache(maxsize=4)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Build the transform to sRGB, or return None if the profile is unusable or changes nothing."""
    try:
        transform = ImageCms.buildTransform(
            ImageCms.getOpenProfile(BytesIO(profile)), ImageCms.createProfile("sRGB"), "RGB", "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    converted = np.asarray(transform.apply(Image.fromarray(TEST_COLOURS)), np.int16)
    return transform if np.abs(converted - TEST_COLOURS).max() > SRGB_TOLERANCE else None
