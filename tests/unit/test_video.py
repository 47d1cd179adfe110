import socket

import cv2
import numpy as np
import pytest
from pydicom.encaps import encapsulate, get_frame

from dicom_node.imaging import sampling
from dicom_node.imaging.frames import decode, open_frames
from dicom_node.imaging.samples import DecodeError
from tests.support.clips import as_clip, encode
from tests.support.studies import picture, save, study, uncompressed

SHARP = [range(9, 15), range(34, 40), range(66, 72)]


@pytest.fixture(scope="module")
def film():
    """Three seconds, blurred but for a moment in each. Every frame shows its number as a grey corner."""
    sharp = np.ascontiguousarray(picture("uc", True).pixels[120:360, 160:480])
    blurred = cv2.GaussianBlur(sharp, (0, 0), 4)
    frames = np.stack([sharp if any(n in moment for moment in SHARP) else blurred for n in range(1, 76)])
    frames[:, :32, :32] = 3 * np.arange(1, 76)[:, None, None, None]
    return frames


def shown_number(pixels):
    return round(np.median(pixels[8:24, 8:24, 1]) / 3)


def sampled(image, folder, per_second=1):
    [path] = save([image], folder)
    with open_frames(path) as frames:
        return path, list(sampling.sample(frames, 240, per_second))


@pytest.mark.parametrize(
    "options",
    [
        {"codec": "libx264", "container": "mp4"},
        {"codec": "libx264", "container": "mp4", "bt709": True},
        {"codec": "libx264", "container": "mpegts"},
        {"codec": "libx264", "container": "h264"},
        {"codec": "libx265", "container": "mp4", "pixel_format": "yuv420p10le"},
        {"codec": "libx265", "container": "mpegts", "bt709": True},
        {"codec": "mpeg2video", "container": "mpeg2video"},
        {"codec": "mpeg2video", "container": "vob"},
        {"codec": "mpeg2video", "container": "mpegts"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_the_sharpest_frame_of_each_second_is_kept_under_its_own_number(film, options, tmp_path):
    path, frames = sampled(as_clip(study()[0], film, **options), tmp_path)
    assert [number in moment for (number, _), moment in zip(frames, SHARP, strict=True)] == [True] * 3
    for number, pixels in frames:
        assert np.abs((pixels.astype(int) - film[number - 1]).mean(axis=(0, 1))).max() < 2.5
        assert np.array_equal(decode(path, number), pixels)
    for number in 1, 2, 20, 21, 22, 59, 75:
        assert shown_number(decode(path, number)) == number
    with pytest.raises(DecodeError, match="missing"):
        decode(path, 76)


def test_a_clip_may_be_split_into_fragments(film, tmp_path):
    clip = as_clip(study()[0], film)
    clip.PixelData = encapsulate([get_frame(clip.PixelData, 0)], fragments_per_frame=7)
    assert [shown_number(pixels) - number for number, pixels in sampled(clip, tmp_path, 5)[1]] == [0] * 15


def test_a_long_run_of_stills_is_sampled_if_it_has_a_frame_rate(film, tmp_path, monkeypatch):
    stills = uncompressed(study()[0], film)
    assert len(sampled(stills, tmp_path)[1]) == len(film)
    stills.CineRate = 25
    assert [number for number, _ in sampled(stills, tmp_path)[1]] == [13, 37, 67]
    monkeypatch.setattr(sampling, "MAX_SAMPLES", 2)
    assert len(sampled(stills, tmp_path)[1]) == 2


def test_a_clip_that_breaks_off_gives_its_start_and_names_the_gap(film, tmp_path):
    content = encode(film, container="mpegts")
    clip = as_clip(study()[0], film, content=content[: len(content) // 3])
    first, *_, last = sampled(clip, tmp_path)[1]
    assert first.number in SHARP[0]
    assert "missing or damaged" in str(last.pixels)


def test_a_playlist_is_not_followed(film, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n"
        [frame] = sampled(as_clip(study()[0], film, content=playlist.encode()), tmp_path)[1]
        assert "damaged" in str(frame.pixels)
        with pytest.raises(BlockingIOError):
            server.accept()
