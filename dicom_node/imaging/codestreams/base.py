"""This module holds what the codecs share: the description of a codestream, and its marker segments."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dicom_node.imaging.samples import DecodeError, Samples, reduction

LARGE_PIXELS = 10_000_000
MAX_PIXELS_PER_BYTE = 1000
"""A large frame that is compressed further holds no photograph, yet decoding it can take gigabytes."""


@dataclass(frozen=True, kw_only=True)
class Codestream(ABC):
    """A codestream is one compressed frame, with the size and precision that it states itself."""

    content: bytes
    rows: int
    columns: int
    components: int
    bits: int
    photometric: str | None = None
    """The photometric interpretation is set only if the codestream leaves no doubt about it."""
    icc_profile: bytes | None = None

    def decode(self, stated_photometric: str, shorter_side: int) -> Samples:
        """Decode the frame, unless it is past a limit or incomplete."""
        factor = reduction(self.rows, self.columns, shorter_side)
        if self.components > 3:
            raise DecodeError(f"the image has {self.components} samples in a pixel")
        if self.rows * self.columns > max(LARGE_PIXELS, MAX_PIXELS_PER_BYTE * len(self.content)):
            raise DecodeError(f"the image has more than {MAX_PIXELS_PER_BYTE:,} pixels for each of its bytes")
        return self._decode(self.photometric or stated_photometric, factor)

    @abstractmethod
    def _decode(self, photometric: str, factor: int) -> Samples: ...


class Segment(NamedTuple):
    """A marker segment has the same form in JPEG, JPEG-LS and JPEG 2000."""

    marker: int
    body: bytes
    end: int


def segments(content: bytes, position: int, *last: int) -> Iterator[Segment]:
    """Yield the marker segments from a position on, up to and including one with a `last` marker."""
    while True:
        position = content.index(b"\xff", position)
        marker = content[position + 1]
        if marker == 0xFF:  # A marker may be preceded by fill bytes.
            position += 1
            continue
        end = position + 2 + int.from_bytes(content[position + 2 : position + 4])
        yield Segment(marker, content[position + 4 : end], end)
        if marker in last:
            return
        position = end
