"""This module tells whether two encodings hold the same picture, as after a PACS has recompressed it."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import uid

from dicom_node.imaging.frames import Frames, open_frames
from dicom_node.imaging.image_file import JPEG_XL, JPEG_XL_RECOMPRESSION
from dicom_node.imaging.samples import MAX_PIXELS, DecodeError
from models.findings import WORKING_SIZE, Pixels

LOSSY_SYNTAXES = {
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
    uid.JPEGLSNearLossless,
    uid.JPEG2000,
    uid.HTJ2K,
    JPEG_XL_RECOMPRESSION,
    JPEG_XL,
}
BLOCK = 8
TOLERANCE = 4
"""A block's mean colour may differ by this many levels, since lossy streams decode a little unevenly."""
THUMBNAIL_SIDE = 8
MAX_FRAMES_COMPARED = 50


def same_picture(first: Path, second: Path) -> bool:
    """Compare two files by their decoded pixels. One that cannot be decoded equals no other."""
    with open_frames(first) as ours, open_frames(second) as theirs:
        count = ours.count
        if count != theirs.count:
            return False
        frames = np.linspace(1, count, min(count, MAX_FRAMES_COMPARED)).round()
        try:
            return all(_same_frame(ours, theirs, int(frame)) for frame in frames)
        except DecodeError:
            return False


def thumbnail(pixels: Pixels) -> str:
    """Reduce a picture to a few mean colours, by which it is recognised once its file is purged."""
    sparse = Image.fromarray(pixels[::4, ::4])
    return sparse.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX).tobytes().hex()


def matches_thumbnail(path: Path, frame: int, known: str) -> bool:
    """Tell whether a file's frame has the colours of a known thumbnail."""
    with open_frames(path) as frames, suppress(DecodeError):
        # The known thumbnail may have been made without the ICC profile, by an earlier release.
        for apply_profile in (True, False):
            own = thumbnail(frames.decode(frame, WORKING_SIZE, apply_profile))
            if _are_close(_colours(own), _colours(known)):
                return True
    return False


def _colours(encoded_thumbnail: str) -> Pixels:
    return np.frombuffer(bytes.fromhex(encoded_thumbnail), np.uint8)


def _same_frame(ours: Frames, theirs: Frames, frame: int) -> bool:
    # A PACS that transcodes an image drops a profile that was embedded in its codestream.
    pictures = [each.decode(frame, MAX_PIXELS, apply_profile=False) for each in (ours, theirs)]
    if pictures[0].shape != pictures[1].shape:
        return False
    # Converting between YBR and RGB rounds too.
    is_exact = ours.photometric.startswith("YBR_FULL") == theirs.photometric.startswith("YBR_FULL")
    if is_exact and not any(each.is_video or each.image.syntax in LOSSY_SYNTAXES for each in (ours, theirs)):
        return np.array_equal(pictures[0], pictures[1])
    return _are_close(*(np.asarray(Image.fromarray(each).reduce(BLOCK)) for each in pictures))


def _are_close(first: Pixels, second: Pixels) -> bool:
    return bool(np.abs(first.astype(np.int16) - second).max() <= TOLERANCE)
