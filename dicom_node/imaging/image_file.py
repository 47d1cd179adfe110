"""Reads a DICOM file's header, and finds its pixels without loading them."""

import hashlib
import io
import os
import struct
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
from pydicom.filereader import read_dataset, read_preamble

from dicom_node.imaging.headers import MAX_FRAMES, HeaderError, text

MAX_BYTES = 32 * 10**9
MAX_HEADER_BYTES = 16 * 10**6
MAX_DEFLATED_BYTES = 10**9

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
    *uid.MPEGTransferSyntaxes,
]
"""Those whose pixels are decoded."""

CHUNK = 1 << 20
SMALL_BYTES = 2 * CHUNK
"""So small a file is read at once, which is faster than asking for its parts."""
PIXEL_DATA = 0x7FE00010
ITEM = b"\xfe\xff\x00\xe0"
UNDEFINED_LENGTH = 0xFFFFFFFF


class Span(NamedTuple):
    start: int
    length: int


class Excerpt(io.RawIOBase):
    """Stretches of a file, read as one."""

    def __init__(self, file: io.BufferedIOBase, spans: Sequence[Span]) -> None:
        self.file, self.spans, self.position = file, spans, 0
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
        span, left = self.spans[index], self.ends[index] - self.position
        self.file.seek(span.start + span.length - left)
        count = self.file.readinto(memoryview(buffer)[:left])
        self.position += count
        return count


class ImageFile:
    def __init__(self, file: io.BufferedIOBase, meta: FileMetaDataset) -> None:
        start = file.tell()
        self.file, self.size = file, file.seek(0, os.SEEK_END)
        self.syntax = uid.UID(text(meta, "TransferSyntaxUID") or uid.ExplicitVRLittleEndian)
        self.little_endian = self.syntax != uid.ExplicitVRBigEndian
        self.pixel_vr: str | None = None
        self.pixel_length = 0
        file.seek(start)
        head = file if self.size <= SMALL_BYTES else self.excerpt([Span(start, MAX_HEADER_BYTES)])
        first, implicit = head.tell(), self.syntax == uid.ImplicitVRLittleEndian
        self.header: Dataset = read_dataset(head, implicit, self.little_endian, stop_when=self._at_pixels)  # type: ignore[arg-type]
        if (length := head.tell() - first) >= MAX_HEADER_BYTES:
            raise HeaderError(f"header is larger than {MAX_HEADER_BYTES // 10**6} MB")
        self.pixel_start = start + length + (12 if self.pixel_vr else 8)
        self.header.file_meta = meta

    def _at_pixels(self, tag: int, vr: str | None, length: int) -> bool:
        if (tag := int(tag)) == PIXEL_DATA:  # pydicom's own tags are slow to compare.
            self.pixel_vr, self.pixel_length = vr, length
        return tag >= PIXEL_DATA

    @property
    def encapsulated(self) -> bool:
        return self.peek(self.pixel_start, 4) == ITEM and (
            self.pixel_length == UNDEFINED_LENGTH or self.syntax not in uid.UncompressedTransferSyntaxes
        )

    @cached_property
    def items(self) -> list[Span]:
        """Of encapsulated pixels: the offset table, then the fragments (PS3.5 A.4)."""
        items: list[Span] = []
        position = self.pixel_start
        while len(head := self.peek(position, 8)) == 8 and head[:4] == ITEM and len(items) <= MAX_FRAMES:
            items.append(self._clipped(position + 8, *struct.unpack("<I", head[4:])))
            position = sum(items[-1])
        return items

    @property
    def pixel_data(self) -> Span:
        length = sum(self.items[-1]) - self.pixel_start if self.encapsulated and self.items else None
        return self._clipped(self.pixel_start, length or self.pixel_length)

    def pixel_sha256(self) -> str:
        digest, (start, length) = hashlib.sha256(), self.pixel_data
        for offset in range(0, length, CHUNK):
            digest.update(self.peek(start + offset, min(CHUNK, length - offset)))
        return digest.hexdigest()

    def peek(self, start: int, length: int) -> bytes:
        self.file.seek(start)
        return self.file.read(length)

    def excerpt(self, spans: Sequence[Span]) -> io.BufferedReader:
        return io.BufferedReader(Excerpt(self.file, spans), 1 << 14)

    def _clipped(self, start: int, length: int) -> Span:
        return Span(start, max(0, min(length, self.size - start)))


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile]:
    with ExitStack() as stack:
        file: io.BufferedIOBase = stack.enter_context(path.open("rb"))
        if os.fstat(file.fileno()).st_size <= SMALL_BYTES:
            file = io.BytesIO(file.read())
        is_bare = file.read(2) == b"\x08\0"  # Old archives hold bare data sets, which start with that group.
        file.seek(0)
        read_preamble(file, force=is_bare)  # type: ignore[arg-type]
        meta = FileMetaDataset(read_dataset(file, False, True, stop_when=_after_meta))  # type: ignore[arg-type]
        if text(meta, "TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            file = _inflate(file, stack.enter_context(tempfile.TemporaryFile()))
        yield ImageFile(file, meta)


def _after_meta(tag: int, _: str | None, length: int) -> bool:
    return tag >> 16 != 2 or length > MAX_HEADER_BYTES


def _inflate(source: io.BufferedIOBase, target: io.BufferedIOBase) -> io.BufferedIOBase:
    """pydicom would do this in memory, and without a limit."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (chunk := inflater.unconsumed_tail or source.read(CHUNK)):
        target.write(inflater.decompress(chunk, CHUNK))
        if target.tell() > MAX_DEFLATED_BYTES:
            raise HeaderError(f"data set inflates to more than {MAX_DEFLATED_BYTES // 10**9} GB")
    target.write(inflater.flush())
    target.seek(0)
    return target
