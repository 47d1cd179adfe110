"""Generated studies at the sizes that scopes record."""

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
"""In a usual study of each kind. `paper` is a colposcopy with both stains, for the full-size networks."""
FRAME_RATE, SCENE_SECONDS = 25, 4


def pipeline_of(kind):
    return "uc" if kind == "uc" else "colposcopy"


@cache
def still(kind, number):
    """Every other one shows disease. The grain gives a decoder as much to do as a camera's does."""
    rng, diseased = np.random.default_rng(number), number % 2 == 0
    if kind == "paper" and number >= 4:
        small = photograph(
            np.random.default_rng(5), 600, "iodine", [Lesion("HSIL", 0, 0.13, 1)] * diseased
        ).pixels
    else:
        small = picture(pipeline_of(kind), diseased, 2000 + number).pixels
    large = cv2.resize(small, (1920, 1080) if kind == "uc" else (3000, 2000), interpolation=cv2.INTER_CUBIC)
    return cv2.add(large, rng.integers(0, 6, large.shape, np.uint8))


def study(kind, stills=None):
    return as_study((still(kind, number % 6) for number in range(stills or STILLS[kind])), pipeline_of(kind))


def clip(seconds):
    """A colonoscopy in H.264 at 1080p: one moving scene, encoded once and repeated."""
    frames = [np.roll(still("uc", 0), 2 * step, axis=1) for step in range(SCENE_SECONDS * FRAME_RATE)]
    scene, content, repeats = clips.encode(frames), BytesIO(), seconds // SCENE_SECONDS
    with av.open(content, "w", "mp4") as output:
        for repeat in range(repeats):
            with av.open(BytesIO(scene)) as source:
                if not repeat:
                    stream = output.add_stream_from_template(source.streams.video[0])
                for packet in filter(lambda each: each.size, source.demux()):
                    shift = round(repeat * SCENE_SECONDS / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    output.mux(packet)
    return clips.as_clip(study("uc", 1)[0], frames * repeats, content=content.getvalue())
