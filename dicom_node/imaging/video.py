"""This module streams MPEG-2, H.264 and HEVC clips through FFmpeg's decoders."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import dropwhile
from typing import IO, Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace, Interpolation

from dicom_node.imaging.headers import MAX_FRAMES
from dicom_node.imaging.samples import DAMAGED, MAX_PIXELS, DecodeError, reduction
from models.findings import Pixels

# FFmpeg also knows playlists, which would make it open other files and addresses.
CONTAINERS = {
    "format_whitelist": "mov,mpegts,mpeg,mpegvideo,h264,hevc",
    "codec_whitelist": "mpeg1video,mpeg2video,h264,hevc",
    "protocol_whitelist": "none",
}
DECODING = {"max_pixels": str(MAX_PIXELS)}
# FFmpeg's threads cost a quarter more work, and on few cores the models leave none idle.
THREADS = "AUTO" if (os.cpu_count() or 1) > 4 else "NONE"

# A stream names its colour matrix by number (ITU-T H.273). With none, DICOM's YBR_PARTIAL_420 means BT.601.
MATRICES = {1: Colorspace.ITU709, 7: Colorspace.SMPTE240M, 9: Colorspace.BT2020}


TRANSPORT_PACKET_BYTES = (188, 192)
MAX_REORDERED_FRAMES = 16


class Orientation(NamedTuple):
    """An orientation tells how a player turns or mirrors the coded frames, in the order of its fields."""

    transposes: bool = False
    flips_columns: bool = False
    flips_rows: bool = False


class Clip:
    """A clip is a video stream whose frames count from 1, in the order in which they are shown."""

    def __init__(self, open_file: Callable[[], IO[bytes]]) -> None:
        self.open_file = open_file
        """Each pass over the clip needs a file position of its own."""
        times: list[int | None] = []
        self.key_times: list[int] = []
        is_corrupt = False
        packets = 0
        with self._open() as container:
            stream = container.streams.video[0]
            self.coded_shape = (stream.codec_context.height, stream.codec_context.width)
            self.is_transport_stream = container.format.name == "mpegts"
            indexed_packets = stream.frames
            self.rate = float(stream.guessed_rate or 0)
            reduction(*self.coded_shape, 1)  # This raises if the size is past its limits.
            for packet in _packets(container):
                packets += bool(packet.size)
                is_corrupt |= packet.is_corrupt
                if packet.size and not packet.is_discard:
                    times.append(packet.pts)
                    if packet.is_keyframe and packet.pts is not None:
                        self.key_times.append(packet.pts)
                if len(times) > MAX_FRAMES:
                    raise DecodeError(f"the image has more than {MAX_FRAMES:,} frames")
        self.count = len(times)
        self.has_lost_packets = is_corrupt or packets < indexed_packets
        # A bare stream has no times, and a spliced one repeats them. Frames are then counted as they come.
        distinct = sorted({time for time in times if time is not None})
        self.times = distinct if len(distinct) == self.count else []

    @property
    def shape(self) -> tuple[int, int]:
        """Return the rows and columns of a frame as a player shows it."""
        rows, columns = self.coded_shape
        return (columns, rows) if self.orientation.transposes else (rows, columns)

    @cached_property
    def orientation(self) -> Orientation:
        """Read the display matrix, which FFmpeg attaches to the first frame wherever the clip states it."""
        first = next((frame for _, frame in self.frames()), None)
        matrix = first.side_data.get("DISPLAYMATRIX") if first else None
        if matrix is None:
            return Orientation()
        # A player shows the point (x, y) at (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if not (b or c):
            return Orientation(False, a < 0, d < 0)
        if not (a or d):
            return Orientation(True, c < 0, b < 0)
        raise DecodeError("the clip is to be shown at a slant")

    def breaks_off(self) -> bool:
        """Tell whether the stream shows signs of having lost its end."""
        size = self.open_file().seek(0, os.SEEK_END)
        # DICOM may have added a byte, to make the length even.
        ends_within_packet = all(size % each > 1 for each in TRANSPORT_PACKET_BYTES)
        if self.has_lost_packets or (self.is_transport_stream and ends_within_packet):
            return True
        # Frames are not sent in the order in which they are shown, so a cut leaves a hole before the last.
        intervals = np.diff(self.times)
        if len(intervals) and intervals[-MAX_REORDERED_FRAMES:].max() > 1.5 * np.median(intervals):
            return True
        last_key = self.times.index(self.key_times[-1]) + 1 if self.times and self.key_times else 1
        return sum(1 for _ in self.frames(last_key)) <= self.count - last_key

    def decode(self, number: int, shorter_side: int) -> Pixels:
        """Decode one frame, starting from the key frame before it."""
        found, frame = next(self.frames(number), (0, None))
        if frame is None or found != number:
            raise DecodeError(DAMAGED)
        return self.as_rgb(frame, shorter_side)

    def as_rgb(self, frame: av.VideoFrame, shorter_side: int) -> Pixels:
        """Return a frame reduced, in RGB, and turned as a player shows it."""
        factor = reduction(frame.height, frame.width, shorter_side)
        pixels = frame.to_ndarray(
            width=frame.width // factor,
            height=frame.height // factor,
            format="rgb24",
            src_colorspace=MATRICES.get(frame.colorspace, Colorspace.ITU601),
            interpolation=Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
        )
        if self.orientation.transposes:
            pixels = pixels.swapaxes(0, 1)
        if self.orientation.flips_columns:
            pixels = pixels[:, ::-1]
        if self.orientation.flips_rows:
            pixels = pixels[::-1]
        return np.ascontiguousarray(pixels, np.uint8)

    def frames(self, start: int = 1, quick: bool = False) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield the undamaged frames with their numbers.

        If `quick` is set, frames that no other builds on may be left out.
        """
        numbers = {time: number for number, time in enumerate(self.times, 1)}
        with self._open() as container:
            stream = container.streams.video[0]
            stream.codec_context.options = dict(DECODING)
            stream.codec_context.thread_type = THREADS
            if self.times and quick:
                stream.codec_context.skip_frame = "NONREF"
            packets = _packets(container)
            counted = 0
            # Packets are cheap to read, and FFmpeg's own seeking is inexact in most containers.
            if self.times:
                earlier = [key for key in self.key_times if numbers[key] <= start]
                packets = dropwhile(lambda packet: len(earlier) > 1 and packet.pts != earlier[-1], packets)
            for packet in packets:
                with suppress(av.InvalidDataError):
                    for frame in stream.decode(packet):
                        counted += 1
                        number = numbers.get(frame.pts or 0, 0) if self.times else counted
                        if number >= start and not frame.is_corrupt:
                            yield number, frame

    @contextmanager
    def _open(self) -> Iterator[InputContainer]:
        with av.open(self.open_file(), "r", container_options=CONTAINERS, options=DECODING) as container:
            yield container


def _packets(container: InputContainer) -> Iterator[av.Packet]:  # type: ignore[type-arg]
    with suppress(av.InvalidDataError):  # What came before the damage still counts.
        yield from container.demux(video=0)


def luma(frame: av.VideoFrame) -> Pixels:
    """Return a frame's luma, without a copy where the frame has 8 bits."""
    if frame.format.components[0].bits > 8:
        return np.asarray(frame.to_ndarray(format="gray"), np.uint8)
    plane: Any = frame.planes[0]
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: frame.height, : frame.width]
