"""This module decodes JPEG 2000 and HTJ2K (ITU-T T.800 and T.814), once a frame is known to be safe."""

import struct
from dataclasses import dataclass
from math import ceil

import imagecodecs

from dicom_node.imaging.codestreams.base import Codestream, Segment, segments
from dicom_node.imaging.samples import CUT_SHORT, DecodeError, Samples

SIGNATURE = b"\xff\x4f\xff\x51"
CONTAINER_SIGNATURE = b"\0\0\0\x0cjP  "
SYCC_BOX = b"colr\x01\0\0\0\0\0\x12"
ICC_BOX = b"colr\x02"
END_OF_CODESTREAM = b"\xff\xd9"

SIZE = 0x51
CODING_STYLE = 0x52
COMPONENT_CODING_STYLE = 0x53
START_OF_TILE = 0x90
START_OF_DATA = 0x93

# OpenJPEG allocates for every tile and code block before it reads any data, and visits every packet.
MAX_TILES = 5000
MAX_CODE_BLOCKS = 500_000
MAX_PACKETS = 5_000_000


@dataclass(frozen=True, kw_only=True)
class Jpeg2000(Codestream):
    """A JPEG 2000 codestream is a main header followed by tile-parts, each of which states its length."""

    tiles: int
    header: list[Segment]
    """The last of these segments starts the first tile-part."""

    def _decode(self, photometric: str, factor: int) -> Samples:
        if self.tiles > MAX_TILES:
            raise DecodeError(f"the image has more than {MAX_TILES:,} tiles")
        self._check_coding_styles(self.header)
        whole = self.content[: self._check_tile_parts()] + END_OF_CODESTREAM
        return Samples(imagecodecs.jpeg2k_decode(whole), photometric, self.bits, factor)

    def _check_tile_parts(self) -> int:
        """Return where the last tile-part ends. Raise if one is missing or incomplete."""
        position = self.header[-1].end - 12
        found: dict[int, int] = {}
        announced: dict[int, int] = {}
        while self.content.startswith(b"\xff\x90", position):
            tile, length, _, parts = struct.unpack_from(">HIBB", self.content, position + 4)
            *tile_header, _ = segments(self.content, position, START_OF_DATA)
            self._check_coding_styles(tile_header)
            found[tile] = found.get(tile, 0) + 1
            announced[tile] = parts or announced.get(tile, 0)
            if not length:  # The last tile-part may leave its length open.
                end = self.content.find(END_OF_CODESTREAM, position)
                position = end if end >= 0 else len(self.content)
                break
            # Coded data never hold an end marker, so one within the length was added after a cut.
            if self.content.find(END_OF_CODESTREAM, tile_header[-1].end, position + length - 2) >= 0:
                raise DecodeError(CUT_SHORT)
            position += length
        lacks_parts = any(found[tile] < parts for tile, parts in announced.items())
        if position > len(self.content) or len(found) < self.tiles or lacks_parts:
            raise DecodeError(CUT_SHORT)
        # Zeros in place of the data's end would be decoded as coefficients.
        if self.content.endswith(bytes(256), 0, position) and not self.content.startswith(b"\xff", position):
            raise DecodeError(CUT_SHORT)
        return position

    def _check_coding_styles(self, header: list[Segment]) -> None:
        for marker, body, _ in header:
            if marker == CODING_STYLE:
                self._check_partition(body[5:], layers=int.from_bytes(body[2:4]))
            elif marker == COMPONENT_CODING_STYLE:
                self._check_partition(body[2:], layers=1)

    def _check_partition(self, parameters: bytes, layers: int) -> None:
        """Raise if these coding parameters (T.800 table A.15) cut the frame into too many pieces."""
        levels, width_exponent, height_exponent = parameters[:3]
        precinct_sizes = parameters[5:] or b"\xff" * (levels + 1)
        blocks = 0
        precincts = 0
        for level, size in enumerate(reversed(precinct_sizes)):
            rows = ceil(self.rows / 2**level)
            columns = ceil(self.columns / 2**level)
            precinct_width = 2 ** (size & 0x0F)
            precinct_height = 2 ** (size >> 4)
            # A precinct bounds its code blocks, at half its size in each subband.
            block_width = min(4 << width_exponent, precinct_width / 2)
            block_height = min(4 << height_exponent, precinct_height / 2)
            blocks += ceil(columns / block_width) * ceil(rows / block_height)
            precincts += max(ceil(columns / precinct_width) * ceil(rows / precinct_height), self.tiles)
        if max(blocks, precincts) * self.components > MAX_CODE_BLOCKS:
            raise DecodeError(f"the image has more than {MAX_CODE_BLOCKS:,} code blocks")
        if precincts * self.components * layers > MAX_PACKETS:
            raise DecodeError(f"the image has more than {MAX_PACKETS:,} packets")


def parse(content: bytes) -> Jpeg2000:
    """Read the main header, and the colour box of a JP2 container."""
    start = content.index(SIGNATURE)
    boxes = content[:start]
    header = list(segments(content[start:], 2, START_OF_TILE))
    bodies = {segment.marker: segment.body for segment in header}
    right, bottom, left, top = struct.unpack_from(">4I", bodies[SIZE], 2)
    tile_width, tile_height, tiles_left, tiles_top = struct.unpack_from(">4I", bodies[SIZE], 18)
    components, depth = struct.unpack_from(">HB", bodies[SIZE], 34)
    photometric = "YBR_FULL" if SYCC_BOX in boxes else None
    if components == 3 and bodies[CODING_STYLE][4]:  # The decoder undoes this colour transform.
        photometric = "RGB"
    profile = boxes.partition(ICC_BOX)[2][2:]
    return Jpeg2000(
        content=content[start:],
        rows=bottom - top,
        columns=right - left,
        components=components,
        bits=(depth & 0x7F) + 1,
        photometric=photometric,
        icc_profile=profile[: int.from_bytes(profile[:4])],
        tiles=ceil((right - tiles_left) / tile_width) * ceil((bottom - tiles_top) / tile_height),
        header=header,
    )
