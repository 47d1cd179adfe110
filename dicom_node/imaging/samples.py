"""This module is the one place where a decoder's output becomes 8-bit RGB."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, convert_color_space

from models.findings import Pixels

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535
"""Rows and Columns can state no more."""

CUT_SHORT = "its pixels are cut short"
DAMAGED = "the frame is missing or damaged"

# These take Y, Cb and Cr from studio range to full range (PS3.3 C.7.6.3.1.2).
PARTIAL_ZERO = [16, 128, 128]
PARTIAL_GAIN = [255 / 219, 255 / 224, 255 / 224]
FULL_ZERO = [0, 128, 128]


class DecodeError(ValueError):
    """A frame cannot be decoded. The message gives the reason in words for the report."""


def reduction(rows: int, columns: int, shorter_side: int) -> int:
    """Return the factor by which a frame is reduced, or raise if its size is past the limits.

    The factor is a power of two, as JPEG decoders offer, so that every encoding of a picture gives the same
    size.
    """
    if min(rows, columns) <= 0:
        raise DecodeError("the image has no pixels")
    if rows * columns > MAX_PIXELS:
        raise DecodeError(f"the image has more than {MAX_PIXELS:,} pixels")
    if max(rows, columns) > MAX_SIDE:
        raise DecodeError(f"the image has more than {MAX_SIDE:,} rows or columns")
    return max(step for step in (1, 2, 4, 8) if step == 1 or min(rows, columns) // step >= shorter_side)


@dataclass(frozen=True)
class Samples:
    """Samples are the values that a decoder gives, in any colour space and precision."""

    values: NDArray[Any]
    photometric: str
    """This says what the values are now, which a decoder may have changed from what the header says."""
    bits: int
    factor: int
    """The values have yet to be reduced by this factor."""

    def as_rgb(self, header: Dataset) -> Pixels:
        """Return the reduced picture in 8-bit RGB. The header supplies the palette, if there is one."""
        if self.values.ndim == 2 and self.photometric == "PALETTE COLOR":
            return _reduced(_palette(header, self.values.dtype)[self.values], self.factor)
        if self.values.ndim == 2:
            grey = _reduced(self._in_8_bits(), self.factor)
            return np.dstack([~grey if self.photometric == "MONOCHROME1" else grey] * 3)
        if self.values.shape[2] != 3:
            raise DecodeError(f"the image has {self.values.shape[2]} samples in a pixel")
        pixels = _reduced(self._in_8_bits(), self.factor)
        if self.photometric.startswith("YBR_PARTIAL"):
            pixels = (
                ((pixels - PARTIAL_ZERO) * PARTIAL_GAIN + FULL_ZERO).round().clip(0, 255).astype(np.uint8)
            )
        if self.photometric.startswith(("YBR_FULL", "YBR_PARTIAL")):
            return convert_color_space(pixels, "YBR_FULL", "RGB")
        if self.photometric not in ("RGB", "YBR_RCT", "YBR_ICT"):  # Decoders undo the last two.
            raise DecodeError("its header does not say whether its colours are RGB or YBR")
        return pixels

    def _in_8_bits(self) -> Pixels:
        values = self.values
        surplus = self.bits - 8
        if values.dtype.kind == "i":
            values = values.astype(np.int32) + (1 << self.bits - 1)
        if surplus:
            values = values >> surplus if surplus > 0 else values << -surplus
        return values.astype(np.uint8, copy=False)


def _palette(header: Dataset, index_type: np.dtype[Any]) -> Pixels:
    colours = apply_color_lut(np.arange(256 if index_type.itemsize == 1 else 65536, dtype=np.uint16), header)
    if header.original_encoding[1] is False and "RedPaletteColorLookupTableData" in header:
        colours = colours.byteswap()  # pydicom reads these tables as little endian.
    # Many devices put 8-bit colours in 16-bit entries.
    return np.asarray(colours[:, :3] >> (8 if colours.max() > 255 else 0), np.uint8)


def _reduced(pixels: Pixels, factor: int) -> Pixels:
    return pixels if factor == 1 else np.asarray(Image.fromarray(pixels).reduce(factor))
