"""This module decodes JPEG (ITU-T T.81) and JPEG-LS (T.87), and tells whether a frame is whole.

libjpeg fills with grey whatever is missing before an end marker, and only warns. So the marker proves
nothing, and the test is whether the coded data last to the final pixel.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from math import ceil
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dicom_node.imaging.codestreams.base import Codestream, Segment, segments
from dicom_node.imaging.samples import CUT_SHORT, DecodeError, Samples
from models.findings import Pixels

SIGNATURE = b"\xff\xd8\xff"
END_OF_IMAGE = b"\xff\xd9"

# These markers start a frame header, and name its coding process.
BASELINE = 0xC0
SEQUENTIAL = (BASELINE, 0xC1)
PROGRESSIVE = 0xC2
LOSSLESS = 0xC3
ARITHMETIC = (0xC9, 0xCA, 0xCB)
JPEG_LS = 0xF7
PROCESSES = (*SEQUENTIAL, PROGRESSIVE, LOSSLESS, *ARITHMETIC, JPEG_LS)

HUFFMAN_TABLES = 0xC4
START_OF_SCAN = 0xDA
RESTART_INTERVAL = 0xDD
JFIF = 0xE0
EXIF = 0xE1
ICC = 0xE2
ADOBE = 0xEE

# Any marker but a restart marker ends a scan's coded data.
END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
END_OF_JPEG_LS_SCAN = re.compile(rb"\xff[\x80-\xcf\xd8-\xfe]")
RESTART = re.compile(rb"\xff[\xd0-\xd7]")
ZERO_FILL = bytes(512)
FILLER = bytes(range(255)) * 4
MAX_HARDWARE_PIXELS = 25_000_000
"""A GPU decodes at full size, so larger frames would take too much of its memory."""
MAX_SCANS = 100
"""Encoders write about ten, and the decoder passes over the whole frame for each."""

HardwareDecoder = Callable[[bytes, bytes, int], Pixels | None]
"""It takes a frame, the same with filler after its data, and a factor to reduce by. It may decline."""


@dataclass(frozen=True, kw_only=True)
class Jpeg(Codestream):
    """A JPEG or JPEG-LS codestream is a header of marker segments, followed by one or more scans."""

    process: int
    header: list[Segment]
    """The last of these segments starts the first scan."""
    hardware_decoder: HardwareDecoder | None = None

    def _decode(self, photometric: str, factor: int) -> Samples:
        if self.process in ARITHMETIC:  # DICOM has retired it, and half a frame cannot be told from a whole.
            raise DecodeError("its pixels are in an unsupported encoding (JPEG with arithmetic coding)")
        scans, end = self._find_scans()
        coded = memoryview(self.content)[:end]
        is_closed = self.content.startswith(END_OF_IMAGE, end)
        closed = self.content if is_closed else b"".join([coded, END_OF_IMAGE])
        if self.process == JPEG_LS:  # CharLS refuses an incomplete scan by itself.
            return Samples(imagecodecs.jpegls_decode(closed), photometric, self.bits, factor)
        if scans == 1:
            self._check_restarts(coded)

        def continued() -> bytes:
            return b"".join([coded, FILLER, END_OF_IMAGE])

        is_plain = (self.process, self.bits, self.photometric, scans) == (BASELINE, 8, "YBR_FULL", 1)
        if is_plain and self.hardware_decoder and self.rows * self.columns <= MAX_HARDWARE_PIXELS:
            pixels = self.hardware_decoder(
                self._without_exif(closed), self._without_exif(continued()), factor
            )
            if pixels is not None:
                return Samples(pixels, "RGB", 8, 1)

        is_8_bit_lossy = self.process != LOSSLESS and self.bits == 8 and photometric != "PALETTE COLOR"
        decode = self._decode_8_bit_lossy if is_8_bit_lossy else self._decode_unconverted
        samples = decode(closed, photometric, factor)
        if scans == 1 and not self._ends_in_grey(samples.values):
            return samples
        # The pixels of a whole frame do not depend on what follows its data.
        if not np.array_equal(samples.values, decode(continued(), photometric, factor).values):
            raise DecodeError(CUT_SHORT)
        return samples

    def _without_exif(self, content: bytes) -> bytes:
        """Remove the Exif data. A hardware decoder would turn the picture by them, and DICOM does not."""
        for marker, body, end in reversed(self.header):
            if marker == EXIF:
                start = end - len(body) - 4  # The marker and the length come before the body.
                content = content[:start] + content[end:]
        return content

    def _decode_8_bit_lossy(self, content: bytes, photometric: str, factor: int) -> Samples:
        if factor == 1 and self.components == 3 and photometric.startswith("YBR_FULL"):
            # This decodes straight into an array, which spares Pillow's copies.
            values = imagecodecs.jpeg8_decode(content, colorspace="YCbCr", outcolorspace="RGB")
            return Samples(values, "RGB", 8, 1)
        # Pillow can decode at a fraction of the size, which is several times faster.
        image = Image.open(BytesIO(content), formats=["JPEG"])
        # libjpeg takes an unmarked stream for YBR; asked for YCbCr, it leaves the samples as they are.
        is_unmarked_rgb = photometric == "RGB" and not self.photometric
        image.draft("YCbCr" if is_unmarked_rgb else None, (image.width // factor, image.height // factor))
        return Samples(np.asarray(image), "RGB" if self.components == 3 else photometric, 8, 1)

    def _decode_unconverted(self, content: bytes, photometric: str, factor: int) -> Samples:
        unchanged = "RGB" if self.components == 3 else "GRAYSCALE"
        values = imagecodecs.jpeg8_decode(content, colorspace=unchanged, outcolorspace=unchanged)
        return Samples(values, photometric, self.bits, factor)

    def _check_restarts(self, coded: memoryview) -> None:
        """Raise if restart intervals are lost. libjpeg would skip to the next, and leave a grey band."""
        bodies = {segment.marker: segment.body for segment in self.header}
        interval = int.from_bytes(bodies.get(RESTART_INTERVAL, b""))
        if not interval:
            return
        sampling = bodies[self.process][7::3] if self.components > 1 else b"\x11"
        block = 1 if self.process == LOSSLESS else 8
        across = ceil(self.columns / (block * max(each >> 4 for each in sampling)))
        down = ceil(self.rows / (block * max(each & 0x0F for each in sampling)))
        if len(RESTART.findall(coded, self.header[-1].end)) < ceil(across * down / interval) - 1:
            raise DecodeError(CUT_SHORT)

    def _ends_in_grey(self, values: NDArray[Any]) -> bool:
        return bool(np.all(values[-1, -1] == 1 << self.bits - 1))

    def _find_scans(self) -> tuple[int, int]:
        """Return the number of scans, and where the last one's data end. Raise if a scan is missing."""
        is_progressive = self.process == PROGRESSIVE
        needed = self.components * (64 if is_progressive else 1)
        finished: set[tuple[int, int]] = set()
        scan = self.header[-1]
        for count in range(1, MAX_SCANS + 1):
            *_, first, last, approximation = scan.body
            for component in scan.body[1:-3:2]:
                if not is_progressive:
                    finished.add((component, 0))
                elif approximation & 0x0F == 0:  # This scan brings the coefficients' lowest bit.
                    finished.update((component, coefficient) for coefficient in range(first, last + 1))
            end = self._end_of_scan(scan.end)
            if len(finished) >= needed:
                return count, end
            if self.content[end : end + 2] == END_OF_IMAGE or b"\xff\xda" not in self.content[end:]:
                raise DecodeError(CUT_SHORT)
            *_, scan = segments(self.content, end, START_OF_SCAN)
        raise DecodeError(f"the image has more than {MAX_SCANS} scans")

    def _end_of_scan(self, start: int) -> int:
        """Return where a scan's data end: at a marker, or where zeros have been filled in."""
        pattern = END_OF_JPEG_LS_SCAN if self.process == JPEG_LS else END_OF_SCAN
        marker = pattern.search(self.content, start)
        end = marker.start() if marker else len(self.content.rstrip(b"\0"))
        zeros = self.content.find(ZERO_FILL, start, end) if self.process in SEQUENTIAL else -1
        if zeros >= 0 and not self._zeros_code_flat_blocks():
            end = zeros
        return end + (self.content[end - 1 : end + 1] == b"\xff\0")  # That zero is stuffing, and no fill.

    def _zeros_code_flat_blocks(self) -> bool:
        """Tell whether a run of zeros can be a plain area, as where the Huffman tables are optimised."""
        first_symbols = []
        for marker, body, _ in self.header:
            while marker == HUFFMAN_TABLES and body:
                if body[0] >> 4:  # In a table for AC coefficients, the symbol 0 ends a block.
                    first_symbols.append(body[17])
                body = body[17 + sum(body[1:17]) :]
        return bool(first_symbols) and not any(first_symbols)


def parse(content: bytes) -> Jpeg:
    """Read the marker segments up to the first scan."""
    header = list(segments(content, 2, START_OF_SCAN))
    [frame] = (segment for segment in header if segment.marker in PROCESSES)
    bits, rows, columns, components = struct.unpack_from(">BHHB", frame.body)
    # Lossless encoders keep the samples as they are, whatever markers they add.
    is_marked = components == 3 and frame.marker not in (LOSSLESS, JPEG_LS)
    profile_parts = sorted(_application_data(header, ICC, b"ICC_PROFILE\0"))  # Each starts with its number.
    return Jpeg(
        content=content,
        rows=rows,
        columns=columns,
        components=components,
        bits=bits,
        photometric=_photometric(header, frame) if is_marked else None,
        icc_profile=b"".join(part[2:] for part in profile_parts),
        process=frame.marker,
        header=header,
    )


def _photometric(header: list[Segment], frame: Segment) -> str | None:
    """Return the colour space that a lossy frame's markers show, in libjpeg's own order of trust."""
    is_named_rgb = frame.body[6::3] == b"RGB"
    is_subsampled = len(set(frame.body[7::3])) > 1
    is_jfif = bool(_application_data(header, JFIF, b"JFIF"))
    if is_jfif and not is_named_rgb:
        return "YBR_FULL"
    if adobe := _application_data(header, ADOBE, b"Adobe"):
        return "YBR_FULL" if adobe[-1][6] else "RGB"
    if is_named_rgb:
        return None if is_jfif else "RGB"
    return "YBR_FULL" if is_subsampled else None


def _application_data(header: list[Segment], marker: int, name: bytes) -> list[bytes]:
    return [each.body[len(name) :] for each in header if each.marker == marker and each.body.startswith(name)]
