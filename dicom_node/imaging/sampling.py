"""This module chooses the frames to analyse: all of an object that has few, and the sharpest of a clip."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from math import ceil
from typing import NamedTuple

import numpy as np
lazy from av import VideoFrame

from dicom_node.imaging.frames import Frames
from dicom_node.imaging.headers import number, text
from dicom_node.imaging.samples import DecodeError
from models.findings import Pixels
lazy from dicom_node.imaging.video import luma

MAX_STILLS = 50
"""An object with more frames is a clip, if it says how fast they are shown."""
MAX_SAMPLES = 300
CANDIDATES = 4
"""In a clip of separately coded frames, this many are decoded for each one that is kept."""
USUAL_FRAME_RATE = 25


class SampledFrame(NamedTuple):
    """A sampled frame holds its pixels, or the reason why it has none."""

    number: int
    """Frames count from 1."""
    pixels: Pixels | DecodeError


class Candidate(NamedTuple):
    """A candidate competes for its interval of a clip. Only the winner is converted to RGB."""

    number: int
    sharpness: float
    pixels: Callable[[], Pixels]


def sample(frames: Frames, shorter_side: int, per_second: float) -> Iterator[SampledFrame]:
    """Yield the frames to analyse. There is always at least one, and a gap in a clip gives one too."""
    is_timed = any(text(frames.header, keyword) for keyword in ("FrameTime", "FrameTimeVector", "CineRate"))
    if frames.count <= (MAX_STILLS if is_timed else MAX_SAMPLES) and not frames.is_video:
        for frame_number in range(1, frames.count + 1):
            yield _decode_or_explain(frames, frame_number, shorter_side)
        return
    last = 0
    try:
        with frames.explaining_faults():
            for frame in _sharpest(frames, shorter_side, per_second):
                last = frame.number
                yield frame
    except DecodeError as error:
        yield SampledFrame(last + 1, error)


def _decode_or_explain(frames: Frames, frame: int, shorter_side: int) -> SampledFrame:
    try:
        return SampledFrame(frame, frames.decode(frame, shorter_side))
    except DecodeError as error:
        return SampledFrame(frame, error)


def _sharpest(frames: Frames, shorter_side: int, per_second: float) -> Iterator[SampledFrame]:
    """Yield the sharpest frame of each interval, and a reason for each run of intervals without one."""
    present = frames.clip.count if frames.is_video else frames.count
    step = max(round(_frame_rate(frames) / per_second), ceil(present / MAX_SAMPLES), 1)
    candidates = (_from_video if frames.is_video else _from_stills)(frames, step, shorter_side)
    gap = DecodeError("this part of the clip is missing or damaged")
    expected = 0
    for interval, group in groupby(candidates, lambda each: (each.number - 1) // step):
        if interval > expected:
            yield SampledFrame(expected * step + 1, gap)
        best = max(group, key=lambda each: each.sharpness)
        yield SampledFrame(best.number, best.pixels())
        expected = interval + 1
    if not expected or (expected + 1) * step <= frames.count:
        yield SampledFrame(expected * step + 1, gap)


def _from_video(frames: Frames, step: int, shorter_side: int) -> Iterator[Candidate]:
    def pixels(picture: VideoFrame) -> Pixels:
        return frames.to_srgb(frames.clip.as_rgb(picture, shorter_side))

    # Encoders seldom leave 8 frames in a row that no other builds on.
    for frame, picture in frames.clip.frames(quick=step >= 8):
        yield Candidate(frame, _sharpness(luma(picture)), partial(pixels, picture))


def _from_stills(frames: Frames, step: int, shorter_side: int) -> Iterator[Candidate]:
    for frame in range(1, frames.count + 1, max(step // CANDIDATES, 1)):
        pixels = _decode_or_explain(frames, frame, shorter_side).pixels
        if not isinstance(pixels, DecodeError):
            yield Candidate(frame, _sharpness(pixels[..., 1]), pixels.copy)


def _frame_rate(frames: Frames) -> float:
    if milliseconds := number(frames.header, "FrameTime"):
        return 1000 / milliseconds
    return number(frames.header, "CineRate") or (frames.is_video and frames.clip.rate) or USUAL_FRAME_RATE


def _sharpness(grey: Pixels) -> float:
    """Measure the fine detail in the middle. Steep steps count little, since they are glare and text."""
    rows, columns = grey.shape
    middle = grey[rows // 4 : -rows // 4 : max(rows // 120, 1), columns // 4 : -columns // 4].astype(np.int16)
    return float(np.minimum(np.abs(middle[:, 2:] - middle[:, :-2]), 24).mean())
