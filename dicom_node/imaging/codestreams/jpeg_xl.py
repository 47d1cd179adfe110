"""This module decodes JPEG XL (ISO/IEC 18181).

It reads the size itself, since imagecodecs tells it only after allocating the picture.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import imagecodecs

from dicom_node.imaging.codestreams import jpeg
from dicom_node.imaging.codestreams.base import Codestream
from dicom_node.imaging.samples import DecodeError, Samples

SIGNATURE = b"\xff\x0a"
CONTAINER_SIGNATURE = b"\0\0\0\x0cJXL "
ASPECT_RATIOS = {1: (1, 1), 2: (12, 10), 3: (4, 3), 4: (3, 2), 5: (16, 9), 6: (5, 4), 7: (2, 1)}
HEADER_BYTES = 64


@dataclass(frozen=True, kw_only=True)
class JpegXl(Codestream):
    """A JPEG XL codestream holds a picture of its own, or a JPEG that can be restored byte for byte."""

    holds_jpeg: bool

    def _decode(self, photometric: str, factor: int) -> Samples:
        if self.holds_jpeg:
            original = jpeg.parse(bytes(imagecodecs.jpegxl_decode_jpeg(self.content, numthreads=1)))
            return original.decode(photometric, min(self.rows, self.columns) // factor)
        # DICOM viewers ignore a JPEG's Exif orientation too.
        values = imagecodecs.jpegxl_decode(self.content, keeporientation=True)
        # These two name transforms within the codec, which the decoder has undone.
        return Samples(
            values, "RGB" if photometric in ("XYB", "YBR_FULL_422") else photometric, self.bits, factor
        )


class BitReader:
    """A bit reader takes the fields of a JPEG XL header, least significant bit first."""

    def __init__(self, content: bytes) -> None:
        self.remaining = int.from_bytes(content, "little")

    def read(self, bits: int) -> int:
        """Take an unsigned number of so many bits."""
        value = self.remaining & (1 << bits) - 1
        self.remaining >>= bits
        return value

    def read_size(self) -> tuple[int, int]:
        """Take a SizeHeader, and return its rows and columns."""
        is_small = bool(self.read(1))
        rows = self._read_side(is_small)
        if ratio := ASPECT_RATIOS.get(self.read(3)):
            return rows, rows * ratio[0] // ratio[1]
        return rows, self._read_side(is_small)

    def _read_side(self, is_small: bool) -> int:
        if is_small:
            return 8 * (1 + self.read(5))
        return 1 + self.read((9, 13, 18, 30)[self.read(2)])


def parse(content: bytes) -> JpegXl:
    """Read the size and the image metadata. What DICOM has no place for is declined."""
    boxes = list(_boxes(content)) if content.startswith(CONTAINER_SIGNATURE) else [(b"jxlc", content)]
    # A codestream that is split over several boxes has an index at the start of each.
    parts = [body[4:] if kind == b"jxlp" else body for kind, body in boxes if kind in (b"jxlc", b"jxlp")]
    reader = BitReader(b"".join(part[:HEADER_BYTES] for part in parts)[len(SIGNATURE) : HEADER_BYTES])
    rows, columns = reader.read_size()
    has_default_metadata = reader.read(1)
    bits, is_xyb = (8, True) if has_default_metadata else _read_metadata(reader)
    return JpegXl(
        content=content,
        rows=rows,
        columns=columns,
        components=3,  # There are at most three, since extra channels are declined.
        bits=bits,
        photometric="RGB" if is_xyb else None,
        holds_jpeg=any(kind == b"jbrd" for kind, _ in boxes),
    )


def _read_metadata(reader: BitReader) -> tuple[int, bool]:
    """Return the bits in a sample, and whether the colours are coded as XYB."""
    unsupported = "its pixels are in an unsupported encoding (JPEG XL with {})"
    has_extra_fields = reader.read(1)
    if has_extra_fields:
        reader.read(3)  # The orientation is ignored.
        if reader.read(1):
            reader.read_size()  # So is the size that is recommended for display.
        if reader.read(2):
            raise DecodeError(unsupported.format("a preview or an animation"))
    if reader.read(1):
        raise DecodeError(unsupported.format("floating-point samples"))
    bits = {0: 8, 1: 10, 2: 12}.get(reader.read(2)) or 1 + reader.read(6)
    reader.read(1)  # This only tells a decoder whether 16-bit buffers suffice.
    if reader.read(2):
        raise DecodeError(unsupported.format("extra channels"))
    return bits, bool(reader.read(1))


def _boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the body of each box in a container."""
    position = 0
    while position + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, position)
        start = position + 8
        if length == 1:  # The real length follows, in 64 bits.
            length = int.from_bytes(content[start : start + 8])
            start += 8
        position = max(position + length, start) if length else len(content)
        yield kind, content[start:position]
