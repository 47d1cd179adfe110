"""This module generates studies at the sizes that scopes record."""

from functools import cache
from io import BytesIO

import av
import cv2
import numpy as np

from tests.support import clips
from tests.support.studies import picture
from training.colposcopy.generate import Lesion, photograph
from training.synthetic.wrapping import as_study

STILLS = {"uc": 40, "colposcopy": 6, "paper": 6}
"""A usual study has so many stills. `paper` is a colposcopy with both stains, for the full-size networks."""
FRAME_RATE = 25
SCENE_SECONDS = 4


def pipeline_of(kind):
    return "uc" if kind == "uc" else "colposcopy"


@cache
def still(kind, number):
    """Generate a still.

    Every other one shows disease, and the grain gives a decoder as much work as a camera's.
    """
    rng = np.random.default_rng(number)
    diseased = number % 2 == 0
    if kind == "paper" and number >= 4:
        small = photograph(
            np.random.default_rng(5), 600, "iodine", [Lesion("HSIL", 0, 0.13, 1)] * diseased
        ).pixels
    else:
        small = picture(pipeline_of(kind), diseased, 2000 + number).pixels
    large = cv2.resize(small, (1920, 1080) if kind == "uc" else (3000, 2000), interpolation=cv2.INTER_CUBIC)
    return cv2.add(large, rng.integers(0, 6, large.shape, np.uint8))


def study(kind, stills=None):
    """Return a new study. Its stills repeat six pictures, each of which is compressed only once."""
    images = as_study([np.zeros((8, 8, 3), np.uint8)] * (stills or STILLS[kind]), pipeline_of(kind))
    for number, image in enumerate(images):
        compressed = _compressed(kind, number % 6)
        image.Rows = compressed.Rows
        image.Columns = compressed.Columns
        image.PixelData = compressed.PixelData
    return images


@cache
def _compressed(kind, number):
    return as_study([still(kind, number)], pipeline_of(kind))[0]


def clip(seconds):
    """Generate a colonoscopy in H.264 at 1080p: one moving scene, encoded once and repeated."""
    frames = [np.roll(still("uc", 0), 2 * step, axis=1) for step in range(SCENE_SECONDS * FRAME_RATE)]
    scene = clips.encode(frames)
    content = BytesIO()
    repeats = seconds // SCENE_SECONDS
    with av.open(content, "w", "mp4") as output:
        for repeat in range(repeats):
            with av.open(BytesIO(scene)) as source:
                if not repeat:
                    stream = output.add_stream_from_template(source.streams.video[0])
                for packet in filter(lambda each: each.size, source.demux()):
                    shift = round(repeat * SCENE_SECONDS / packet.time_base)
                    packet.pts = packet.pts + shift
                    packet.dts = packet.dts + shift
                    packet.stream = stream
                    output.mux(packet)
    return clips.as_clip(study("uc", 1)[0], frames * repeats, content=content.getvalue())
