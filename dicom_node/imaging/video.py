"""MPEG-2, H.264 and HEVC clips, streamed through FFmpeg's decoders."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile
from typing import IO, Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace, Interpolation

from dicom_node.imaging.headers import MAX_FRAMES
from dicom_node.imaging.samples import MAX_PIXELS, DecodeError, reduction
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

# By the matrix that a stream names (ITU-T H.273). With none, DICOM's YBR_PARTIAL_420 means BT.601.
MATRICES = {1: Colorspace.ITU709, 7: Colorspace.SMPTE240M, 9: Colorspace.BT2020}


class Clip:
    """Frames count from 1, in the order in which they are shown."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        times: list[int | None] = []
        self.keys: list[int] = []
        with self._open() as container:
            stream = container.streams.video[0]
            self.rows, self.columns = stream.height, stream.width
            self.rate = float(stream.guessed_rate or 0)
            reduction(self.rows, self.columns, 1)
            for packet in _packets(container):
                if packet.size and not packet.is_discard:
                    times.append(packet.pts)
                    if packet.is_keyframe and packet.pts is not None:
                        self.keys.append(packet.pts)
                if len(times) > MAX_FRAMES:
                    raise DecodeError(f"the image has more than {MAX_FRAMES:,} frames")
        self.count = len(times)
        # A bare stream has no times, and a spliced one repeats them. Frames are then counted as they come.
        distinct = sorted({time for time in times if time is not None})
        self.times = distinct if len(distinct) == self.count else []

    def frames(self, start: int = 1, quick: bool = False) -> Iterator[tuple[int, av.VideoFrame]]:
        """Undamaged frames. If `quick`, those that no other frame builds on may be left out."""
        numbers = {time: number for number, time in enumerate(self.times, 1)}
        with self._open() as container:
            stream = container.streams.video[0]
            stream.codec_context.options, stream.codec_context.thread_type = dict(DECODING), THREADS
            if self.times and quick:
                stream.codec_context.skip_frame = "NONREF"
            packets, counted = _packets(container), 0
            if (
                self.times
            ):  # Packets are cheap to read, and FFmpeg's own seeking is inexact in most containers.
                earlier = [key for key in self.keys if numbers[key] <= start]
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
        self.file.seek(0)
        with av.open(self.file, "r", container_options=CONTAINERS, options=DECODING) as container:
            yield container


def _packets(container: InputContainer) -> Iterator[av.Packet]:  # type: ignore[type-arg]
    with suppress(av.InvalidDataError):  # What came before the damage still counts.
        yield from container.demux(video=0)


def luma(frame: av.VideoFrame) -> Pixels:
    """Without a copy, where the frame has 8 bits."""
    if frame.format.components[0].bits > 8:
        return np.asarray(frame.to_ndarray(format="gray"), np.uint8)
    plane: Any = frame.planes[0]
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: frame.height, : frame.width]


def as_rgb(frame: av.VideoFrame, shorter_side: int) -> Pixels:
    factor = reduction(frame.height, frame.width, shorter_side)
    pixels = frame.to_ndarray(
        width=frame.width // factor,
        height=frame.height // factor,
        format="rgb24",
        src_colorspace=MATRICES.get(frame.colorspace, Colorspace.ITU601),
        interpolation=Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
    )
    return np.ascontiguousarray(pixels, np.uint8)
