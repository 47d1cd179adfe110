"""The path that a GPU takes is followed on any machine: batches, graphs and the hardware's JPEG decoder."""

import threading
from dataclasses import replace
from functools import cache
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from pydicom.encaps import encapsulate, get_frame

from dicom_node.imaging.frames import open_frames
from dicom_node.imaging.samples import DecodeError
from models.batch import Batch
from models.card import Bundle
from models.findings import Finding, Picture
from models.nets import cuda_graphs
from models.nvjpeg import NvJpegDecoder
from models.pipeline import load
from models.plugins import PIPELINES, reference_folder
from models.runtime import Runtime
from tests.support.studies import picture, save
from training.synthetic.wrapping import as_study

ON_GPU = torch.cuda.is_available()
needs_torchcodec = pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13."), reason="TorchCodec needs a build of torch for CUDA 13"
)


class CpuRecorder:
    """This stands in for CUDA's recorder. Its graphs too read and write the same memory every time."""

    def __init__(self):
        self.turn = threading.Lock()

    def capture(self, extract, pictures):
        outputs = extract(pictures)

        def replay():
            for output, values in zip(outputs, extract(pictures), strict=True):
                output.copy_(values)

        return cuda_graphs.Graph(replay, outputs)


def recorder():
    return cuda_graphs.Recorder() if ON_GPU else CpuRecorder()


@cache
def mixed_pictures(name):
    """Pictures of several sizes, among them a blank one and one that the screen declines."""
    diseased, healthy = (picture(name, positive).pixels for positive in (True, False))
    other = picture(next(each for each in PIPELINES if each != name), True).pixels
    pixels = [diseased, 0 * healthy, other, healthy[8:, 24:]]
    return [Picture(each, "acetic acid") for each in pixels]


@pytest.mark.parametrize("name", PIPELINES)
def test_a_batch_gives_each_picture_the_answer_that_it_gets_alone(name):
    pipeline = load(Bundle.open(reference_folder(name)), Runtime.create())
    pictures = mixed_pictures(name)
    alone = [pipeline.assess_batch([each])[0] for each in pictures]
    assert [isinstance(each, Finding) for each in alone] == [True, False, False, True]

    for found, expected in zip(pipeline.assess_batch(pictures), alone, strict=True):
        if not isinstance(expected, Finding):
            assert found == expected
            continue
        assert (found.statement, found.field_of_view) == (expected.statement, expected.field_of_view)
        assert found.measurements == pytest.approx(expected.measurements, abs=0.01)
        if expected.region:
            assert np.mean(found.region.mask(200, 200) != expected.region.mask(200, 200)) < 0.01


@pytest.mark.parametrize("name", PIPELINES)
@torch.inference_mode()
def test_scoring_a_batch_never_waits_for_the_device(name):
    """The meta device holds no values, so it refuses whatever would have to wait for one."""
    runtime = Runtime(torch.device("meta"), torch.float32, threads=1)
    pipeline = load(Bundle.open(reference_folder(name)), runtime=replace(runtime, device=torch.device("cpu")))
    admitted = [pipeline.admit(mixed_pictures(name)[index]) for index in (0, 3)]
    pipeline.weights.to(runtime.device)
    pipeline.runtime = runtime
    for encoder in pipeline.batched_encoders:
        encoder.convert_for_inference(runtime)
    batch = Batch(admitted, runtime)
    pipeline.score_batch(batch)
    with pytest.raises(NotImplementedError, match="copy out of meta"):
        batch.fetch()


def test_a_pipeline_answers_the_same_from_its_graphs():
    pipeline = load(Bundle.open(reference_folder("uc")), replace(Runtime.create(), batch_size=2))
    pictures = mixed_pictures("uc")[::3]
    expected = [each.value for each in pipeline.assess_batch(pictures)]
    pipeline.capture_graphs(recorder())
    [shared] = {encoder.converted for encoder in pipeline.batched_encoders}
    assert isinstance(shared, cuda_graphs.GraphedExtractor)
    assert [each.value for each in pipeline.assess_batch(pictures)] == pytest.approx(expected, abs=0.005)


@torch.inference_mode()
def test_a_graph_serves_every_batch_size_and_its_answers_outlast_the_next_replay():
    example = torch.rand(4, 3, 2, 2, device=Runtime.create().device)
    doubled = cuda_graphs.graphed(lambda pictures: [2 * pictures], example, recorder())
    batches = [torch.rand(size, 3, side, 2).to(example) for size in range(1, 6) for side in (2, 3)]
    answers = [doubled(batch) for batch in batches]
    assert all(torch.equal(found, 2 * batch) for [found], batch in zip(answers, batches, strict=True))
    with pytest.raises(FloatingPointError):
        doubled(example * torch.inf)


def test_a_graph_that_gives_other_features_is_not_used(caplog):
    class Stale(CpuRecorder):
        def capture(self, extract, pictures):
            return cuda_graphs.Graph(lambda: None, extract(pictures))

    def extract(pictures):
        return [pictures + 1]

    assert cuda_graphs.graphed(extract, torch.rand(2, 3, 2, 2), Stale()) is extract
    assert "without a CUDA graph" in caplog.text


@pytest.fixture
def large_still():
    return as_study([np.tile(picture("uc", True).pixels, (3, 3, 1))[:1001, :1203]], "uc")[0]


@needs_torchcodec
@pytest.mark.parametrize(("shorter_side", "orientation"), [(480, 1), (1000, 1), (480, 3), (480, 6)])
def test_the_hardware_decoder_gives_the_pixels_of_the_usual_one(
    large_still, shorter_side, orientation, tmp_path
):
    """A camera's Exif orientation must not turn them, or an outline would lie on the wrong tissue."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    with Image.open(BytesIO(get_frame(large_still.PixelData, 0, number_of_frames=1))) as image:
        image.save(stream := BytesIO(), "JPEG", quality="keep", exif=exif)
    large_still.PixelData = encapsulate([stream.getvalue()])
    [path] = save([large_still], tmp_path)
    decoder = NvJpegDecoder(Runtime.create())
    answers = []

    def watched(*frame):
        answers.append(decoder(*frame))
        return answers[-1]

    with open_frames(path, watched) as by_hardware, open_frames(path) as usual:
        found = by_hardware.decode(1, shorter_side)
        expected = usual.decode(1, shorter_side)
    assert np.array_equal(found, answers[0])
    assert found.shape == expected.shape
    assert np.abs(found.astype(int) - expected).mean() < 1


@needs_torchcodec
@pytest.mark.parametrize("share", [0.3, 0.99])
def test_the_hardware_decoder_lets_no_frame_through_that_is_cut_short(large_still, share, tmp_path):
    stream = get_frame(large_still.PixelData, 0, number_of_frames=1)
    large_still.PixelData = encapsulate([stream[: int(share * len(stream))] + b"\xff\xd9"])
    [path] = save([large_still], tmp_path)
    with (
        open_frames(path, NvJpegDecoder(Runtime.create())) as frames,
        pytest.raises(DecodeError, match="short"),
    ):
        frames.decode(1, 480)
