"""This module decodes native (uncompressed) and RLE frames, whose size only the header states.

A wrong size would scramble the picture, so the header is checked against the length of the data, and
against the way in which a picture's rows resemble each other.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder

from dicom_node.imaging.headers import frame_count, number, text
from dicom_node.imaging.image_file import ImageFile, Span
from dicom_node.imaging.samples import CUT_SHORT, DAMAGED, DecodeError, Samples, reduction

WRONG_SIZE = "its Rows and Columns do not fit its pixels"
CLEARLY_BETTER = 3
"""Another row length disproves the header's if neighbouring rows then differ this many times less."""
COMPARED_SAMPLES = 1024
COMPARED_BYTES = 1 << 19
MAX_RLE_PADDING = 256


@dataclass(frozen=True)
class PixelDescription:
    """A pixel description holds the Image Pixel module's values, with defaults for those that are missing."""

    rows: int
    columns: int
    photometric: str
    samples: int
    bits_allocated: int
    bits: int
    """This counts the bits up to and including the high bit."""

    @classmethod
    def of(cls, header: Dataset) -> Self:
        """Read the description from a header, or raise if it cannot be decoded."""
        rows = number(header, "Rows")
        columns = number(header, "Columns")
        reduction(rows, columns, 1)  # This raises if the size is past its limits.
        photometric = text(header, "PhotometricInterpretation").upper()
        samples = number(header, "SamplesPerPixel") or (3 if photometric.startswith(("RGB", "YBR")) else 1)
        allocated = number(header, "BitsAllocated") or 8
        if samples not in (1, 3) or allocated not in (8, 16, 32):
            raise DecodeError(f"its pixels have {samples} samples of {allocated} bits")
        stored = number(header, "BitsStored") or allocated
        bits = min(max(number(header, "HighBit") + 1, stored), allocated)
        return cls(rows, columns, photometric, samples, allocated, bits)


@dataclass(frozen=True)
class RowLayout:
    """A row layout is one way in which a device may have stored a row of pixels."""

    columns: int
    samples: int
    """This is the number for each pixel, which is 2 where a pair of pixels shares its chroma."""

    @property
    def length(self) -> int:
        """Return the number of samples in a row."""
        return self.columns * self.samples


class NativeFrames:
    """Native frames follow each other in the Pixel Data, with nothing between them."""

    def __init__(self, image: ImageFile) -> None:
        self.image = image
        self.description = PixelDescription.of(image.header)
        self.stated_count = frame_count(image.header)
        self.sample_bytes = self.description.bits_allocated // 8
        # A file that is cut short still states how long its pixels were.
        self.length = image.pixel_length if image.is_cut_short else image.pixel_data.length
        columns = self.description.columns
        self.layouts = [RowLayout(columns, self.description.samples)]
        # Software that decompresses an image often leaves "422" as it was, so whole pixels stay possible.
        if self.description.photometric.endswith("_422") and self.description.samples == 3:
            self.layouts[:0] = [RowLayout(columns + columns % 2, 2), RowLayout(columns, 2)]

    @cached_property
    def layout(self) -> RowLayout:
        """Return the layout that gives the stated number of frames, or else leaves the least over."""

        def misfit(layout: RowLayout) -> tuple[bool, int]:
            count, surplus = divmod(self.length, self._frame_bytes(layout))
            return count != self.stated_count, surplus // 2

        exact = [layout for layout in self.layouts if misfit(layout)[1] == 0]
        return min(exact or self.layouts, key=misfit)

    @property
    def count(self) -> int:
        """Return how many frames the Pixel Data has room for."""
        return self.length // self._frame_bytes(self.layout)

    def decode(self, index: int, shorter_side: int) -> Samples:
        """Decode a frame, counted from 0, unless the header's size does not fit the data."""
        image = self.image
        description = self.description
        frame_bytes = self._frame_bytes(self.layout)
        if image.pixel_data.length < (index + 1) * frame_bytes:
            raise DecodeError(CUT_SHORT)
        self._check_size(Span(image.pixel_start + index * frame_bytes, frame_bytes))
        options: dict[str, Any] = {
            "rows": description.rows,
            "columns": self.layout.columns,
            "number_of_frames": self.count,
            "samples_per_pixel": description.samples,
            "photometric_interpretation": {1: "MONOCHROME2", 2: "YBR_FULL_422", 3: "RGB"}[
                self.layout.samples
            ],
            "planar_configuration": int(self._is_planar),
            "bits_allocated": description.bits_allocated,
            "bits_stored": description.bits,
            "pixel_representation": number(image.header, "PixelRepresentation"),
            "pixel_keyword": "PixelData",
            "pixel_vr": image.pixel_vr or "OW",
        }
        decoder = get_decoder(uid.ExplicitVRLittleEndian if image.little_endian else uid.ExplicitVRBigEndian)
        values, _ = decoder.as_array(image.excerpt([image.pixel_data]), index=index, raw=True, **options)
        factor = reduction(description.rows, description.columns, shorter_side)
        return Samples(values[:, : description.columns], description.photometric, description.bits, factor)

    @cached_property
    def _is_planar(self) -> bool:
        return self.layout.samples == 3 and number(self.image.header, "PlanarConfiguration") == 1

    def _frame_bytes(self, layout: RowLayout) -> int:
        return self.description.rows * layout.length * self.sample_bytes

    def _check_size(self, frame: Span) -> None:
        rows = self.description.rows
        surplus = self.length % frame.length
        is_padded = surplus > 1  # One byte only makes the length even.
        if surplus >= max(rows, 2) and any(
            self.image.peek(self.image.pixel_start + self.length - surplus, surplus)
        ):
            raise DecodeError(WRONG_SIZE)

        samples = 1 if self._is_planar else self.layout.samples
        row_length = self.layout.columns * samples
        others = {rows * samples}
        if not self._is_planar:
            others.update(layout.length for layout in self.layouts)
        if is_padded or self.count != self.stated_count:  # The true length of a row divides the whole.
            lengths = np.arange(1, 8 * row_length + 1)
            for total in {self.length, self.length - 1}:
                others.update(lengths[total // self.sample_bytes % lengths == 0].tolist())

        margin = max(frame.length - COMPARED_BYTES, 0) // 8 * 4
        middle = self.image.peek(frame.start + margin, frame.length - 2 * margin)
        values = np.frombuffer(middle, f"{'<' if self.image.little_endian else '>'}u{self.sample_bytes}")
        _check_rows(values, row_length, others, 1 if is_padded else CLEARLY_BETTER)


def is_rle_frame(start: bytes) -> bool:
    """Tell whether a fragment starts with an RLE header: a count of segments, and the first one's offset."""
    return start[1:8] == b"\0\0\0\x40\0\0\0" and 0 < start[0] < 16


def decode_rle(content: bytes, header: Dataset, shorter_side: int) -> Samples:
    """Decode an RLE frame, which has a PackBits segment for each byte of each sample (PS3.5 annex G).

    pydicom's own decoder unpacks the segments in Python, which is slow.
    """
    description = PixelDescription.of(header)
    rows = description.rows
    columns = description.columns
    sample_bytes = description.bits_allocated // 8
    if not is_rle_frame(content):
        raise DecodeError(DAMAGED)
    count, *starts = struct.unpack_from("<16I", content)
    planes = np.empty((rows * columns, description.samples * sample_bytes), np.uint8)
    ends = [*starts[1:count], len(content)]
    for plane, start, end in zip(planes.T, starts[:count], ends, strict=True):
        unpacked = imagecodecs.packbits_decode(content[start:end], out=len(plane) + MAX_RLE_PADDING)
        if not 0 <= len(unpacked) - len(plane) < max(rows, 2):  # Padding is less than a byte for each row.
            raise DecodeError(WRONG_SIZE)
        plane[:] = np.frombuffer(unpacked, np.uint8, len(plane))
    values = planes.view(f">u{sample_bytes}")
    _check_rows(values[:, 0], columns, [rows], CLEARLY_BETTER)
    shape = (rows, columns) if description.samples == 1 else (rows, columns, 3)
    factor = reduction(rows, columns, shorter_side)
    return Samples(values.reshape(shape), description.photometric, description.bits, factor)


def _check_rows(values: NDArray[Any], row_length: int, others: Iterable[int], margin: float) -> None:
    """Raise if the samples line up `margin` times better in rows of one of the other lengths."""
    # A much shorter length would compare neighbours within a row, which are alike in any picture.
    lengths = [each for each in others if row_length / 3 < each < len(values) / 2 and each != row_length]
    room = len(values) - max([row_length, *lengths])
    if not lengths or room < COMPARED_SAMPLES:
        return
    # A step that is a large prime spreads the positions over all columns and channels.
    positions = np.arange(COMPARED_SAMPLES) * 1_000_003 % room
    below = values[positions + np.array([[row_length, *lengths]]).T]
    differences = np.abs(below.astype(np.int64) - values[positions]).sum(axis=1)
    if margin * differences[1:].min() < differences[0]:
        raise DecodeError(WRONG_SIZE)
