"""What a decoder gives, and the one place where it becomes 8-bit RGB."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, convert_color_space

from models.findings import Pixels

MAX_PIXELS = 80_000_000

# Studio range to full range, for Y, Cb and Cr (PS3.3 C.7.6.3.1.2).
PARTIAL_ZERO, PARTIAL_GAIN, FULL_ZERO = [16, 128, 128], [255 / 219, 255 / 224, 255 / 224], [0, 128, 128]


class DecodeError(ValueError):
    """The message is a reason for the report."""


def reduction(rows: int, columns: int, shorter_side: int) -> int:
    """A power of two, as JPEG decoders offer, so that every encoding of a picture gives the same size."""
    if not rows * columns:
        raise DecodeError("the image has no pixels")
    if rows * columns > MAX_PIXELS:
        raise DecodeError(f"the image has more than {MAX_PIXELS:,} pixels")
    return max(step for step in (1, 2, 4, 8) if step == 1 or min(rows, columns) // step >= shorter_side)


@dataclass(frozen=True)
class Samples:
    values: NDArray[Any]
    photometric: str
    """What the values are now, which a decoder may have changed from what the header says."""
    bits: int

    def as_rgb(self, header: Dataset, factor: int) -> Pixels:
        if self.values.ndim == 2 and self.photometric == "PALETTE COLOR":
            return _reduced(_palette(header, self.values.dtype)[self.values], factor)
        if self.values.ndim == 2:
            grey = _reduced(self._in_8_bits(), factor)
            return np.dstack([~grey if self.photometric == "MONOCHROME1" else grey] * 3)
        if self.values.shape[2] != 3:
            raise DecodeError(f"the image has {self.values.shape[2]} samples in a pixel")
        pixels = _reduced(self._in_8_bits(), factor)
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
        values, surplus = self.values, self.bits - 8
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
