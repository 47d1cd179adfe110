"""The one path from a DICOM image to RGB pixels."""

from io import BytesIO

import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels import apply_color_lut, get_decoder

from dicom_node.imaging.header import MAX_FRAMES, frame_count, number, text
from models.findings import WORKING_SIZE, Pixels

MAX_PIXELS = 80_000_000

LOSSLESS_JPEG = {uid.JPEGLossless, uid.JPEGLosslessSV1}
# Pillow decodes these several times faster than pydicom, and at reduced size.
JPEG = {uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, *LOSSLESS_JPEG}


class DecodeError(ValueError):
    """The message is a reason for the report."""


def decode(dataset: Dataset, frame: int = 1, shorter_side: int = WORKING_SIZE) -> Pixels:
    """One frame, counted from 1. A large one is reduced, but not below `shorter_side`."""
    rows, columns = number(dataset, "Rows"), number(dataset, "Columns")
    if "PixelData" not in dataset or not rows * columns:
        raise DecodeError("the image has no pixels")
    if rows * columns > MAX_PIXELS or number(dataset, "NumberOfFrames") > MAX_FRAMES:
        raise DecodeError(f"the image has more than {MAX_PIXELS:,} pixels or {MAX_FRAMES:,} frames")
    # Powers of two, as JPEG decoders offer, so that every encoding of a picture gives the same size.
    factor = max(step for step in (1, 2, 4, 8) if step == 1 or min(rows, columns) // step >= shorter_side)
    syntax = uid.UID(text(dataset.file_meta, "TransferSyntaxUID"))
    try:
        return (_decode_jpeg if syntax in JPEG else _decode_other)(dataset, frame - 1, factor)
    except DecodeError:
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise DecodeError(f"its pixels are damaged or in an unsupported encoding ({syntax.name})") from error


def _decode_jpeg(dataset: Dataset, index: int, factor: int) -> Pixels:
    """The stream's own markers say what its colours are; DICOM headers are often wrong about that."""
    stream = get_frame(dataset.PixelData, index, number_of_frames=frame_count(dataset))
    image = Image.open(BytesIO(stream), formats=["JPEG"])
    if image.size != (dataset.Columns, dataset.Rows):
        raise DecodeError("its header and its JPEG stream differ in size")
    if dataset.file_meta.TransferSyntaxUID in LOSSLESS_JPEG:  # Which libjpeg cannot scale.
        return _reduced(image, factor)
    image.draft(None, (image.width // factor, image.height // factor))
    return _reduced(image, 1)


def _decode_other(dataset: Dataset, index: int, factor: int) -> Pixels:
    pixels, properties = get_decoder(dataset.file_meta.TransferSyntaxUID).as_array(dataset, index=index)
    bits = int(properties["bits_stored"])
    if properties["photometric_interpretation"] == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)[..., :3]
        bits = 16 if pixels.max() > 255 else 8
    return _reduced(Image.fromarray((pixels >> max(bits - 8, 0)).astype(np.uint8, copy=False)), factor)


def _reduced(image: Image.Image, factor: int) -> Pixels:
    return np.asarray((image if factor == 1 else image.reduce(factor)).convert("RGB"))
