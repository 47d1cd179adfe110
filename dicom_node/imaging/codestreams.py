"""JPEG, JPEG-LS and JPEG 2000 frames. Where a stream and its DICOM header disagree, the stream is right."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Literal

import imagecodecs
import numpy as np
from PIL import Image

from dicom_node.imaging.samples import DecodeError, Samples

JPEG, JPEG_2000, JP2_BOX = b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "
SIGNATURES = (JPEG, JPEG_2000, JP2_BOX)

# Markers, from ITU-T T.81, T.87 and T.800.
LOSSY, LOSSLESS, JPEG_LS = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA), 0xC3, 0xF7
JFIF, ADOBE, START_OF_SCAN, END_OF_IMAGE = 0xE0, 0xEE, 0xDA, b"\xff\xd9"
SIZE, CODING_STYLE, START_OF_TILE = 0x51, 0x52, 0x90
JP2_SYCC = b"colr\x01\0\0\0\0\0\x12"


@dataclass(frozen=True)
class Codestream:
    codec: Literal["lossy JPEG", "lossless JPEG", "JPEG-LS", "JPEG 2000"]
    content: bytes
    rows: int
    columns: int
    components: int
    bits: int
    colours: str | None = None
    """The photometric interpretation, if the stream leaves no doubt about it."""

    def decode(self, photometric: str, factor: int) -> tuple[Samples, int]:
        """Returns the samples, and the factor by which they have yet to be reduced."""
        photometric = self.colours or photometric
        if self.components > 3:
            raise DecodeError(f"the image has {self.components} samples in a pixel")
        if self.codec == "lossy JPEG" and self.bits == 8 and photometric != "PALETTE COLOR":
            return self._decode_reduced(photometric, factor)
        if END_OF_IMAGE not in self.content[-4096:]:  # libjpeg would fill the rest with grey.
            raise DecodeError("its pixels are cut short")
        if self.codec == "JPEG 2000":
            values = imagecodecs.jpeg2k_decode(self.content)
        elif self.codec == "JPEG-LS":
            values = imagecodecs.jpegls_decode(self.content)
        else:
            unchanged = "RGB" if self.components == 3 else "GRAYSCALE"
            values = imagecodecs.jpeg8_decode(self.content, colorspace=unchanged, outcolorspace=unchanged)
        return Samples(values, photometric, self.bits), factor

    def _decode_reduced(self, photometric: str, factor: int) -> tuple[Samples, int]:
        """Pillow can decode at a fraction of the size, which is several times faster."""
        image = Image.open(BytesIO(self.content), formats=["JPEG"])
        # libjpeg takes an unmarked stream for YBR; asked for YCbCr, it leaves the samples as they are.
        unmarked_rgb = photometric == "RGB" and not self.colours
        image.draft("YCbCr" if unmarked_rgb else None, (image.width // factor, image.height // factor))
        return Samples(np.asarray(image), "RGB" if self.components == 3 else photometric, 8), 1


def parse(content: bytes) -> Codestream:
    if content.startswith(JPEG):
        return _parse_jpeg(content)
    start = content.index(JPEG_2000)
    return _parse_jpeg_2000(content[start:], "YBR_FULL" if JP2_SYCC in content[:start] else None)


def _parse_jpeg(content: bytes) -> Codestream:
    segments = dict(_segments(content, START_OF_SCAN))
    [marker] = segments.keys() & {*LOSSY, LOSSLESS, JPEG_LS}
    bits, rows, columns, components = struct.unpack_from(">BHHB", segments[marker])
    names, sampling = segments[marker][6::3], segments[marker][7::3]
    stream = Codestream("lossy JPEG", content, rows, columns, components, bits)
    if marker not in LOSSY:  # Lossless encoders keep the samples, whatever markers they add.
        return replace(stream, codec="lossless JPEG" if marker == LOSSLESS else "JPEG-LS")
    if components != 3:
        return stream
    # In libjpeg's own order of trust.
    if segments.get(JFIF, b"").startswith(b"JFIF") and names != b"RGB":
        return replace(stream, colours="YBR_FULL")
    if segments.get(ADOBE, b"").startswith(b"Adobe"):
        return replace(stream, colours="YBR_FULL" if segments[ADOBE][11] else "RGB")
    if names == b"RGB":
        return stream if JFIF in segments else replace(stream, colours="RGB")
    return replace(stream, colours="YBR_FULL") if len(set(sampling)) > 1 else stream


def _parse_jpeg_2000(content: bytes, colours: str | None) -> Codestream:
    segments = dict(_segments(content, START_OF_TILE))
    right, bottom, left, top, components, depth = struct.unpack_from(">2x4I16xHB", segments[SIZE])
    if components == 3 and segments[CODING_STYLE][4]:  # The decoder undoes this colour transform.
        colours = "RGB"
    return Codestream(
        "JPEG 2000", content, bottom - top, right - left, components, (depth & 0x7F) + 1, colours
    )


def _segments(content: bytes, last: int) -> Iterator[tuple[int, bytes]]:
    position = 2
    while (marker := content[(position := content.index(b"\xff", position)) + 1]) != last:
        if marker == 0xFF:  # Padding.
            position += 1
            continue
        end = position + 2 + int.from_bytes(content[position + 2 : position + 4])
        if marker != JFIF or content[position + 4 : position + 8] == b"JFIF":
            yield marker, content[position + 4 : end]
        position = end
