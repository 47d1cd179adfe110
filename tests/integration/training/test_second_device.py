"""Training on a simulated GPU in float16: no tensor is on the wrong device, and no step waits for it."""

import math

import pytest
import torch

from dicom_node.errors import UserError
from models.runtime import Runtime
from tests.support.programs import ROOT
from tests.support.simulated_gpu import DEVICE, SimulatedGpu, is_on_device
from training.data.augment import augment
from training.data.splits import Split
from training.fit.loop import optimise
from training.fit.task import plan_for
from training.recipe import Recipe
from training.synthetic.generated import write_examinations

RUNTIME = Runtime(DEVICE, torch.float16, threads=1)
BRIEF = {"steps": 3, "validations": 1, "batch_size": 3, "input_size": [32, 32], "width": 8}
FROZEN = {"encoder": "convnext_tiny.fb_in22k", "frozen": True, "blocks": [0], "copies": 1}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examinations")
    return {
        "uc": write_examinations("uc", 6, 96, 0, folder / "uc")[::4],
        "colposcopy": write_examinations("colposcopy", 20, 96, 0, folder / "colposcopy"),
    }


def fit(samples, folder, name, recipe):
    """Fit a network, and return the places in `training` that wait between the first step and the last."""
    kind = plan_for("colposcopy" if samples[0].stain else "uc").tasks[name]
    task = kind(name, samples, kind.adapted(name, samples, recipe), folder, RUNTIME)
    rows = list(range(len(samples)))
    with SimulatedGpu() as gpu:
        network = task.fit(Split("split", rows[:20], rows[20:], []), 0, folder)
    assert all(is_on_device(each) and each.isfinite().all() for each in network.state_dict().values())
    return {
        f"{file.name}:{line}"
        for step in gpu.waits[1:-1]
        for file, line in step
        if ROOT / "training" in file.parents
    }


def recipe_of(pipeline, name, **changes):
    return Recipe.read(pipeline, "tiny", networks={name: BRIEF | changes}).networks[name]


@pytest.mark.parametrize(
    ("pipeline", "name", "changes"),
    [
        ("uc", "classifier", {"augmentation": "colour", "balanced": True, "method": "fixmatch"}),
        ("colposcopy", "classifier", {"input_dropout": 0.15, "optimizer": "sgd"}),
        ("colposcopy", "classifier", {"additive": True, "input_dropout": 0.15, "sensitivity": 0.9}),
        ("colposcopy", "acetic_segmenter", {}),
    ],
)
def test_no_step_of_fine_tuning_waits_for_the_gpu(samples, tmp_path, pipeline, name, changes):
    assert fit(samples[pipeline], tmp_path, name, recipe_of(pipeline, name, **changes)) == set()


@pytest.mark.parametrize(
    ("pipeline", "name", "changes"),
    [
        ("uc", "classifier", FROZEN | {"method": "probe", "width": 0}),
        ("colposcopy", "acetic_segmenter", FROZEN | {"colour_features": True}),
        ("colposcopy", "acetic_detector", {"augmentation": "device"}),
    ],
)
def test_probes_frozen_encoders_and_detectors_mix_no_devices(samples, tmp_path, pipeline, name, changes):
    waits = fit(samples[pipeline], tmp_path, name, recipe_of(pipeline, name, **changes))
    assert not any(place.startswith("loop.py") for place in waits)


def test_the_simulation_refuses_and_counts_what_cuda_does():
    with SimulatedGpu() as gpu:
        there = torch.ones(2).to(DEVICE, non_blocking=True) * torch.tensor(2)
        assert gpu.waits == [[]]
        with pytest.raises(RuntimeError, match="both"):
            there + torch.ones(2)
        with pytest.raises(TypeError, match="array"):
            there.numpy()
        assert there.cpu().numpy().sum() == there.sum().item() == 4
        assert len(gpu.waits[0]) == 2


def descend(folder, losses, network, **changes):
    recipe = recipe_of("uc", "classifier", **changes)
    optimise(network, losses, lambda: 0, recipe, 48, 0, folder, Runtime.create("cpu", "float16"))


def test_sgd_survives_a_first_step_that_overflows_in_float16(tmp_path):
    network = torch.nn.Linear(4, 1)
    before = network.weight.sum().item()
    torch.use_deterministic_algorithms(True)  # Uninitialised memory is then filled with NaN.
    try:
        descend(tmp_path, lambda _: {"sum": network(torch.ones(4)).sum()}, network, optimizer="sgd")
    finally:
        torch.use_deterministic_algorithms(False)
    assert network.weight.sum().item() < before


def test_a_divergence_is_named_by_its_step_and_never_saved(tmp_path):
    network = torch.nn.Linear(4, 1)

    def losses(step):
        return {"sum": network(torch.ones(4)).sum() * (math.nan if step == 2 else 1)}

    with pytest.raises(UserError, match=r"diverged at step 2\..*bfloat16"):
        descend(tmp_path, losses, network)
    assert not (tmp_path / "checkpoint.pt").exists()


@pytest.mark.parametrize("level", ["colour", "device"])
def test_mixed_precision_does_not_reach_augmentation(level):
    layers = torch.randint(256, (4, 40, 56, 5), dtype=torch.uint8, generator=torch.manual_seed(0))
    results = []
    for enabled in True, False:
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.float16, enabled=enabled):
            results.append(augment(layers, level, upright=True))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("columns", "turns"), [(6, {0, 1, 2, 3}), (9, {0, 2})])
def test_a_batch_is_turned_as_each_picture_would_be_with_its_masks(columns, turns):
    layers = torch.randint(256, (32, 6, columns, 5), dtype=torch.uint8, generator=torch.manual_seed(0))
    pictures, planes = augment(layers, "rotation", upright=False)
    turned = torch.cat([(255 * pictures).round(), planes], dim=1).movedim(1, -1).byte()
    pairs = zip(layers, turned, strict=True)
    found = [next(turn for turn in range(4) if before.rot90(turn).equal(after)) for before, after in pairs]
    assert set(found) == turns
