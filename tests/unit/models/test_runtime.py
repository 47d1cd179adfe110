"""A runtime follows its settings, and a network that is converted for it keeps its features."""

import sys
from copy import deepcopy

import pytest
import torch
from torch import nn

from dicom_node.ledger.database import Ledger
from dicom_node.server.embedded_worker import EmbeddedWorker
from dicom_node.settings import Settings
from models.card import BACKBONES, Architecture, Bundle
from models.findings import Finding, Picture
from models.nets.backbones import FeatureExtractor, frozen_extractor, public_network
from models.nets.encoder import Encoder
from models.nets.inference import for_inference
from models.pipeline import load
from models.plugins import PIPELINES, reference_folder
from models.runtime import Runtime, RuntimeChoiceError
from tests.support.programs import run
from tests.support.studies import picture, save, study
from training.data.manifest import write_manifest
from training.synthetic.generated import write_plain_cases
from workers.model_cache import ModelCache

CPU = torch.device("cpu")
FEATURE_ERRORS = {"float32": 1e-4, "bfloat16": 0.03, "float16": 0.004}


@pytest.fixture
def gpus(monkeypatch):
    """Make torch report some GPUs. This tests the choice of a device, and computes nothing on one."""

    def report(number):
        selected = []
        monkeypatch.setattr(torch.cuda, "is_available", lambda: number > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: number)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: selected.append(str(device)))
        return selected

    return report


@pytest.mark.parametrize(("asked", "chosen"), [("auto", "cuda:0"), ("cuda", "cuda:0"), ("cuda:1", "cuda:1")])
def test_every_thread_selects_the_gpu_that_was_asked_for(gpus, asked, chosen):
    selected = gpus(2)
    runtime = Runtime.create(asked)
    assert list(runtime.map(list, [1])) == [1]
    assert (str(runtime.device), runtime.precision_name, runtime.batch_size) == (chosen, "float16", 16)
    assert selected == [chosen, chosen]


@pytest.mark.parametrize(("number", "asked"), [(0, "auto"), (2, "cpu")])
def test_the_cpu_serves_only_where_no_gpu_was_demanded(gpus, number, asked):
    gpus(number)
    assert Runtime.create(asked).device == CPU


@pytest.mark.parametrize(
    ("number", "choice", "message"),
    [
        (0, {"device": "cuda"}, 'or set device = "cpu"'),
        (1, {"device": "cuda:1"}, "Choose one of auto, cpu, cuda:0"),
        (0, {"device": "gpu"}, "Choose one of auto, cpu"),
        (0, {"precision": "int8"}, "Choose one of auto, float32"),
        (0, {"threads": 0}, "at least 1"),
    ],
)
def test_an_impossible_choice_is_an_error(gpus, number, choice, message):
    gpus(number)
    with pytest.raises(RuntimeChoiceError, match=message):
        Runtime.create(**choice)


def test_commands_stop_at_a_missing_gpu(scopenode, gpus, tmp_path):
    gpus(0)
    config = tmp_path / "scopenode.toml"
    config.write_text('device = "cuda"')
    write_manifest(tmp_path / "manifest.csv", write_plain_cases("uc", 1, 0, tmp_path))
    [image] = save(study(positives=[True]), tmp_path / "dicom")
    for command in (
        ["analyze", image],
        ["train", "uc", "--data", tmp_path],
        ["evaluate", "uc", "--data", tmp_path],
    ):
        stopped = scopenode(*command, "--out", tmp_path / "out", "--config", config)
        assert stopped.exit_code == 1
        assert 'device is "cuda", but' in stopped.stderr
    assert not (tmp_path / "out").exists()


def test_a_celery_worker_stops_at_a_missing_gpu(tmp_path):
    env = {"SCOPENODE_DEVICE": "cuda:99", "SCOPENODE_DATA_DIR": str(tmp_path)}
    worker = run(sys.executable, "-m", "celery", "-A", "workers", "worker", env=env)
    assert worker.returncode == 1
    assert 'Error: device is "cuda:99"' in worker.stderr
    assert "Traceback" not in worker.stderr


def test_the_nodes_settings_reach_its_workers_networks(tmp_path, monkeypatch):
    settings = Settings(data_dir=tmp_path, device="cpu", precision="float32", threads=torch.get_num_threads())
    ledger = Ledger(settings, create=True)
    ledger.open_spool()
    for name, value in EmbeddedWorker(settings, ledger).environment.items():
        monkeypatch.setenv(name, value)
    assert Settings.load().threads == settings.threads
    analyst, _ = ModelCache(Settings.load(), ledger).active("uc")
    assert (analyst.precision, analyst.model.runtime.precision) == ("float32", torch.float32)


@pytest.mark.parametrize("name", PIPELINES)
def test_on_a_cpu_an_answer_does_not_depend_on_the_other_pictures(name):
    pipeline = load(Bundle.open(reference_folder(name)), Runtime.create("cpu"))
    first, second = (Picture(picture(name, positive).pixels) for positive in (True, False))
    alone = pipeline.assess([first])
    assert isinstance(alone[0], Finding)
    assert pipeline.assess([second, Picture(0 * first.pixels), first])[2:] == alone


@pytest.mark.parametrize("name", ["convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"])
@torch.no_grad()
def test_a_pruned_backbone_gives_the_features_of_the_whole_one(name):
    backbone = BACKBONES[name]
    pictures = torch.rand(2, 3, 75, 101, generator=torch.manual_seed(0))
    whole = FeatureExtractor(public_network(backbone, (75, 101)).eval(), (0, 1))
    pruned = frozen_extractor(backbone, (75, 101), (0, 1), CPU, torch.float32)
    torch.testing.assert_close(pruned(pictures), whole(pictures))
    assert len(pruned.state_dict()) < len(whole.state_dict()) / 2


@pytest.mark.parametrize(("precision", "error"), FEATURE_ERRORS.items())
@torch.no_grad()
def test_a_converted_resnet_gives_the_same_features(precision, error):
    torch.manual_seed(0)
    runtime = Runtime.create(precision=precision)
    options = {"layers": [1, 1, 1, 1], "zero_init_last": 0}
    plain = Encoder(Architecture(encoder="resnet50", options=options, blocks=(0, 2, 4), input_size=(40, 56)))
    pictures = torch.rand(4, 3, 40, 56).to(runtime.device)
    plain.to(runtime.device)(pictures)  # This gives the norms statistics to fold.
    converted = deepcopy(plain.eval())
    converted.convert_for_inference(runtime)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in converted.modules())
    for found, expected in zip(converted(pictures), plain(pictures), strict=True):
        assert found.dtype == torch.float32
        assert (found - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("name", ["edgenext_xx_small", "eva02_tiny_patch14_224"])
@torch.no_grad()
def test_an_encoder_that_reads_its_layers_weights_survives_conversion(name):
    encoder = Encoder(Architecture(encoder=name, blocks=(1,), input_size=(224, 224))).eval()
    pictures = torch.rand(1, 3, 224, 224)
    [expected] = encoder(pictures)
    encoder.convert_for_inference(Runtime.create("cpu"))
    assert (encoder(pictures)[0] - expected).norm() < 0.03 * expected.norm()


def test_a_cpu_with_bfloat16_fine_tunes_the_encoder_in_it():
    public = BACKBONES["resnet50.a1_in1k"]
    encoder = Encoder(Architecture(encoder="resnet10t", backbone=public, blocks=(2,), input_size=(32, 32)))
    with pytest.MonkeyPatch.context() as patch:  # The public weights need not be installed.
        patch.setattr("models.nets.backbones.public_weights", lambda *_: encoder.trained.state_dict())
        encoder.start_training(Runtime.create("cpu", "bfloat16"))
    seen = []
    encoder.trained.layer1.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    [feature_map] = encoder(torch.rand(2, 3, 32, 32))
    feature_map.sum().backward()
    encoder.eval()(torch.rand(2, 3, 32, 32))
    assert [*seen, feature_map.dtype] == [torch.bfloat16, torch.float32, torch.float32]
    assert encoder.trained.conv1[0].weight.grad.any()


def test_an_overflow_in_float16_is_an_error_and_no_answer():
    with pytest.raises(FloatingPointError):
        for_inference(nn.Linear(4, 4), CPU, torch.float16)(torch.full((1, 4), 1e9))
