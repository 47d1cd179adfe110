"""This module reads a DICOM file's header, and finds its pixels without loading them."""

import hashlib
import io
import os
import tempfile
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from pydicom import Dataset, FileMetaDataset, uid
from pydicom.filereader import read_preamble
from pydicom.tag import BaseTag

from dicom_node.imaging.headers import MAX_FRAMES, HeaderError, reason_to_ignore, text
from dicom_node.imaging.parsing import ITEM, MAX_HEADER_BYTES, ComplexityError, HeaderParser, StopCondition

MAX_BYTES = 32 * 10**9
MAX_DEFLATED_BYTES = 10**9

JPEG_XL_LOSSLESS = uid.UID("1.2.840.10008.1.2.4.110")
JPEG_XL_RECOMPRESSION = uid.UID("1.2.840.10008.1.2.4.111")
JPEG_XL = uid.UID("1.2.840.10008.1.2.4.112")
TRANSFER_SYNTAXES = [
    *uid.UncompressedTransferSyntaxes,
    uid.RLELossless,
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
    JPEG_XL_LOSSLESS,
    JPEG_XL_RECOMPRESSION,
    JPEG_XL,
    *uid.MPEGTransferSyntaxes,
]
"""Pixels in these transfer syntaxes are decoded."""

CHUNK = 1 << 20
SMALL_BYTES = 2 * CHUNK
"""So small a file is read at once, which is faster than asking for its parts."""
PIXEL_DATA = 0x7FE00010
LAST_IDENTIFYING_GROUP = 0x0020
SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0"
UNDEFINED_LENGTH = 0xFFFFFFFF


class Span(NamedTuple):
    """A span is a range of bytes in a file."""

    start: int
    length: int


class Excerpt(io.RawIOBase):
    """An excerpt reads several spans of a file as if they were one file."""

    def __init__(self, file: io.BufferedIOBase, spans: Sequence[Span]) -> None:
        self.file = file
        self.spans = spans
        self.position = 0
        self.ends = list(accumulate(span.length for span in spans))
        self.size = self.ends[-1] if spans else 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        index = bisect_right(self.ends, self.position)
        span = self.spans[index]
        left = self.ends[index] - self.position
        self.file.seek(span.start + span.length - left)
        count = self.file.readinto(memoryview(buffer)[:left])
        self.position += count
        return count


class ImageFile:
    """An image file holds an open file's header, and knows where its Pixel Data lie."""

    def __init__(self, file: io.BufferedIOBase, meta: FileMetaDataset) -> None:
        start = file.tell()
        self.file = file
        self.size = file.seek(0, os.SEEK_END)
        self.syntax = uid.UID(text(meta, "TransferSyntaxUID") or uid.ExplicitVRLittleEndian)
        self.little_endian = self.syntax != uid.ExplicitVRBigEndian
        self.pixel_vr: str | None = None
        self.pixel_length = 0
        self.pixel_start = self.size
        self.damaged_tags: list[BaseTag] = []
        """These elements had an unknown VR, and were left out of the header."""
        try:
            self.header = self._read_header(start, self._at_pixels)
        except ComplexityError:
            # An object of another class may rightly be this complex, and need only be recognised.
            self.header = self._read_header(start, lambda tag, *_: tag.group > LAST_IDENTIFYING_GROUP)
            if not reason_to_ignore(self.header):
                raise
        self.header.file_meta = meta

    def _read_header(self, start: int, stop_when: StopCondition) -> Dataset:
        self.file.seek(start)
        source = self.file if self.size <= SMALL_BYTES else self.excerpt([Span(start, MAX_HEADER_BYTES)])
        first = source.tell()
        parser = HeaderParser(source)
        header = parser.data_set(self.syntax == uid.ImplicitVRLittleEndian, self.little_endian, stop_when)
        length = source.tell() - first
        if length >= MAX_HEADER_BYTES:
            raise HeaderError(f"header is larger than {MAX_HEADER_BYTES // 10**6} MB")
        self.pixel_start = start + length + (12 if self.pixel_vr else 8)
        self.damaged_tags = parser.damaged_tags
        return header

    def _at_pixels(self, tag: int, vr: str | None, length: int) -> bool:
        if (tag := int(tag)) == PIXEL_DATA:  # pydicom's own tags are slow to compare.
            self.pixel_vr = vr
            self.pixel_length = length
        return tag >= PIXEL_DATA

    @property
    def encapsulated(self) -> bool:
        """Tell whether the Pixel Data consist of items, whatever the transfer syntax claims."""
        return self.peek(self.pixel_start, 4) == ITEM and (
            self.pixel_length == UNDEFINED_LENGTH or self.syntax not in uid.UncompressedTransferSyntaxes
        )

    @property
    def is_cut_short(self) -> bool:
        """Tell whether the file ends within its Pixel Data."""
        if self.pixel_length != UNDEFINED_LENGTH:
            return self.pixel_start + self.pixel_length > self.size
        return self.encapsulated and self.peek(sum(self.pixel_data), 4) != SEQUENCE_DELIMITER

    @cached_property
    def items(self) -> list[Span]:
        """Return the items of encapsulated pixels: the offset table, then the fragments (PS3.5 A.4)."""
        items: list[Span] = []
        position = self.pixel_start
        while len(items) <= MAX_FRAMES:
            head = self.peek(position, 8)
            if len(head) < 8 or not head.startswith(ITEM):
                break
            items.append(self._clipped(position + 8, int.from_bytes(head[4:], "little")))
            position = sum(items[-1])
        return items

    @property
    def pixel_data(self) -> Span:
        """Return the span of the Pixel Data's value, as far as the file holds it."""
        length = sum(self.items[-1]) - self.pixel_start if self.encapsulated and self.items else None
        return self._clipped(self.pixel_start, length or self.pixel_length)

    def pixel_sha256(self) -> str:
        """Hash the Pixel Data as they are encoded."""
        start, length = self.pixel_data
        if isinstance(self.file, io.BytesIO):  # A copy would cost half as much again as the hash.
            return hashlib.sha256(self.file.getbuffer()[start : start + length]).hexdigest()
        digest = hashlib.sha256()
        for offset in range(0, length, CHUNK):
            digest.update(self.peek(start + offset, min(CHUNK, length - offset)))
        return digest.hexdigest()

    def peek(self, start: int, length: int) -> bytes:
        """Return the bytes at a position in the file."""
        self.file.seek(start)
        return self.file.read(length)

    def excerpt(self, spans: Sequence[Span]) -> io.BufferedReader:
        """Return a file that consists of these spans."""
        return io.BufferedReader(Excerpt(self.file, spans), 1 << 14)

    def _clipped(self, start: int, length: int) -> Span:
        return Span(start, max(0, min(length, self.size - start)))


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile]:
    """Open a DICOM file or a bare data set. A header that is past a limit raises HeaderError."""
    with path.open("rb") as file, read_image(file) as image:
        yield image


@contextmanager
def read_image(file: io.BufferedIOBase) -> Iterator[ImageFile]:
    """Do what `open_image` does, for a file that is open or in memory."""
    with ExitStack() as stack:
        if not isinstance(file, io.BytesIO) and os.fstat(file.fileno()).st_size <= SMALL_BYTES:
            file = io.BytesIO(file.read())
        file.seek(0)
        is_bare = file.read(2) == b"\x08\0"  # Old archives hold bare data sets, which start with that group.
        file.seek(0)
        read_preamble(file, force=is_bare)  # type: ignore[arg-type]
        meta = HeaderParser(file).file_meta()
        if text(meta, "TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            file = _inflate(file, stack.enter_context(tempfile.TemporaryFile()))
        yield ImageFile(file, meta)


def _inflate(source: io.BufferedIOBase, target: io.BufferedIOBase) -> io.BufferedIOBase:
    """Inflate a data set into a file. pydicom would do this in memory, and without a limit."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (chunk := inflater.unconsumed_tail or source.read(CHUNK)):
        target.write(inflater.decompress(chunk, CHUNK))
        if target.tell() > MAX_DEFLATED_BYTES:
            raise HeaderError(f"data set inflates to more than {MAX_DEFLATED_BYTES // 10**9} GB")
    target.write(inflater.flush())
    target.seek(0)
    return target
