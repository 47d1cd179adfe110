"""The fast path keeps the answers of timm's and torchvision's networks in eager fp32."""

import sys
from copy import deepcopy
from functools import cache
from itertools import count, islice

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import MultiScaleRoIAlign

from models.card import BACKBONES, PIPELINES, Architecture, Bundle, reference_folder
from models.colposcopy.box_sampler import BoxSampler
from models.findings import Finding, Picture
from models.kernels import hl
from models.nets.backbones import FROZEN_BACKBONES
from models.nets.encoder import Encoder, TimmReader, public_network
from models.nets.streamlining import streamlined
from models.pipeline import load
from models.runtime import DEVICE, Runtime, fastest_precision
from tests.support.plain import plain_pipeline
from tests.support.programs import SHARED, needs_real_images, run
from tests.support.studies import picture
from training.data.pictures import read_picture

on_a_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="holds only where a CPU runs the networks")

REAL_IMAGES = {"uc": ("colon", 10), "colposcopy": ("annocerv", 38)}
"""A folder, and the step between the images that are taken from it."""

FEATURE_ERRORS = {torch.float32: 1e-4, torch.bfloat16: 0.03, torch.float16: 0.004}
if hl and DEVICE.type == "cpu":
    FEATURE_ERRORS[torch.int16] = 0.004


@cache
def plain_findings(name):
    folder, step = REAL_IMAGES[name]
    pictures = [
        Picture(read_picture(path)) for path in sorted((SHARED / folder / "images").iterdir())[::step]
    ]
    pipeline = plain_pipeline(Bundle.open(reference_folder(name)))
    return pictures, [pipeline.assess_batch([each])[0] for each in pictures]


@pytest.fixture
def precision(request, monkeypatch):
    """Where the machine lacks it, products are summed in fp32 and rounded, as such instructions do."""
    linear = functional.linear

    def emulated(features, *layer):
        return linear(features.float(), *(each.float() for each in layer)).to(features.dtype)

    if request.param not in (fastest_precision(), torch.int16):
        monkeypatch.setattr(functional, "linear", emulated)
    return request.param


@needs_real_images
@pytest.mark.parametrize("precision", FEATURE_ERRORS, indirect=True, ids=str)
@pytest.mark.parametrize("name", PIPELINES)
def test_real_images_get_the_answers_of_plain_fp32(name, precision):
    pictures, expected = plain_findings(name)
    found = load(Bundle.open(reference_folder(name)), precision).assess(pictures)
    overlaps = []
    for fast, plain in zip(found, expected, strict=True):
        if not isinstance(plain, Finding):
            assert fast == plain
            continue
        assert fast.measurements == pytest.approx(plain.measurements, abs=0.02)
        assert (fast.region is None) == (plain.region is None)
        if plain.region:
            one, other = fast.region.mask(400, 600), plain.region.mask(400, 600)
            overlaps.append((2 * (one & other).sum(), one.sum() + other.sum()))
        if plain.sites:
            assert fast.sites[0].confidence == pytest.approx(plain.sites[0].confidence, abs=0.02)
    assert len(overlaps) >= 3
    shared, total = np.transpose(overlaps)
    assert min(shared / total) >= 0.98


@on_a_cpu
@pytest.mark.parametrize("name", PIPELINES)
def test_an_answer_does_not_depend_on_the_other_pictures(name):
    pipeline = load(Bundle.open(reference_folder(name)))
    first, second = (Picture(picture(name, positive).pixels) for positive in (True, False))
    alone = pipeline.assess([first])
    assert isinstance(alone[0], Finding)
    assert pipeline.assess([second, Picture(0 * first.pixels), first])[2:] == alone


@pytest.mark.parametrize("name", FROZEN_BACKBONES)
def test_a_frozen_backbone_gives_timms_features_in_any_block(name):
    blocks = (1, len(FROZEN_BACKBONES[name].widths) - 1)
    spec = Architecture(
        encoder=name, backbone=BACKBONES[name], frozen=True, blocks=blocks, input_size=(75, 101)
    )
    encoder, pictures = Encoder(spec), torch.rand(2, 3, 75, 101, generator=torch.manual_seed(0)).to(DEVICE)
    fast = encoder(pictures)
    encoder.read = TimmReader(public_network(spec.backbone, spec.input_size)).eval().to(DEVICE).forward
    torch.testing.assert_close(fast, encoder(pictures), atol=2e-3, rtol=1e-3)
    assert encoder.widths == [grid.shape[1] for grid in fast]


def test_serving_the_reference_bundles_imports_neither_timm_nor_torchvision():
    script = (
        "import sys; from models import card; from workers.analyst import Analyst\n"
        "assert all(Analyst(name, card.reference_folder(name)).model for name in card.PIPELINES)\n"
        "print({'timm', 'torchvision'} & set(sys.modules))"
    )
    assert run(sys.executable, "-c", script, check=True).stdout == "set()\n"


@pytest.mark.parametrize(("precision", "error"), FEATURE_ERRORS.items(), ids=str)
@torch.no_grad()
def test_a_streamlined_resnet_gives_the_same_features(precision, error):
    torch.manual_seed(0)
    options = {"layers": [1, 1, 1, 1], "zero_init_last": 0}
    plain = Encoder(Architecture(encoder="resnet50", options=options, blocks=(0, 2, 4), input_size=(40, 56)))
    pictures = torch.rand(4, 3, 40, 56).to(DEVICE)
    plain.to(DEVICE)(pictures)  # Gives the norms statistics to fold.
    fast = deepcopy(plain.eval())
    fast.streamline(precision)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fast.modules())
    for found, expected in zip(fast(pictures), plain(pictures), strict=True):
        assert found.dtype == torch.float32
        assert (found - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("name", ["edgenext_xx_small", "eva02_tiny_patch14_224"])
@torch.no_grad()
def test_an_encoder_that_reads_its_layers_weights_survives_streamlining(name):
    encoder = Encoder(Architecture(encoder=name, blocks=(1,), input_size=(224, 224))).eval().to(DEVICE)
    [expected] = encoder(pictures := torch.rand(1, 3, 224, 224).to(DEVICE))
    encoder.streamline(fastest_precision())
    assert (encoder(pictures)[0] - expected).norm() < 0.03 * expected.norm()


def test_without_halide_torch_does_the_work():
    script = (
        "import sys, torch; sys.modules['halide'] = None\n"
        "from models import runtime; from models.nets import streamlining\n"
        "network = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3, padding=1))\n"
        "network = streamlining.streamlined(network, torch.float32)\n"
        "print(runtime.fastest_precision() == torch.int16, *network(torch.ones(1, 64, 8, 8)).shape)"
    )
    assert run(sys.executable, "-c", script, check=True).stdout == "False 1 64 8 8\n"


@on_a_cpu
def test_a_cpu_with_bf16_fine_tunes_the_encoder_in_it(monkeypatch):
    monkeypatch.setattr("models.nets.encoder.fastest_precision", lambda: torch.bfloat16)
    public = BACKBONES["resnet50.a1_in1k"]
    encoder = Encoder(Architecture(encoder="resnet10t", backbone=public, blocks=(2,), input_size=(32, 32)))
    seen = []
    encoder.trained.layer1.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    [grid] = encoder(torch.rand(2, 3, 32, 32))
    grid.sum().backward()
    encoder.eval()(torch.rand(2, 3, 32, 32))
    assert [*seen, grid.dtype] == [torch.bfloat16, torch.float32, torch.float32]
    assert encoder.trained.conv1[0].weight.grad.any()


def test_an_overflow_in_fp16_is_an_error_and_no_answer():
    with pytest.raises(FloatingPointError):
        streamlined(nn.Linear(4, 4), torch.float16)(torch.full((1, 4), 1e9))


@pytest.mark.parametrize("boxes", [0, 300])
@pytest.mark.parametrize("strides", [(8,), (4, 8, 16, 32)])
def test_boxes_are_sampled_as_by_torchvision(strides, boxes):
    torch.manual_seed(0)
    pyramid = {str(level): torch.randn(1, 3, 608 // each, 928 // each) for level, each in enumerate(strides)}
    corners = (torch.rand(boxes, 1, 2) + torch.randn(boxes, 2, 2) * torch.rand(boxes, 1, 1) ** 3).clamp(0, 1)
    given = pyramid, [(corners.sort(dim=1).values * torch.tensor([928, 600])).flatten(1)], [(600, 928)]
    pooler = MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
    torch.testing.assert_close(BoxSampler(pooler)(*given), pooler(*given), atol=2e-4, rtol=0)


def test_lanes_keep_the_order_and_draw_only_a_few_batches_ahead():
    numbers = count()
    squares = Runtime(3, 1, batch_size=2).map(lambda batch: np.square(batch).tolist(), numbers)
    assert list(islice(squares, 100)) == [each**2 for each in range(100)]
    assert next(numbers) <= 100 + 2 * 3 * 2


def test_batches_shrink_when_memory_runs_out_and_stay_small():
    def work(batch):
        if len(batch) > 2 or "too large" in batch:
            raise torch.OutOfMemoryError
        return batch

    runtime = Runtime(2, 1, batch_size=8)
    assert list(runtime.map(work, range(40))) == list(range(40))
    assert runtime.batch_size == 2
    with pytest.raises(torch.OutOfMemoryError):
        list(runtime.map(work, ["small", "too large"]))
