"""`scopenode doctor` runs each bundle on its device, and compares it with float32 on the CPU."""

import json
import logging
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from dicom_node.commands import doctor
from dicom_node.settings import Settings
from models.card import CARD_FILE, WEIGHTS_FILE, file_sha256
from models.findings import Box, Finding, NotAssessed, Summary
from models.model import PerPictureModel
from models.plugins import SPECS
from tests.support.programs import ROOT
from training.demo.stills import write_stills
from workers.check_bundle import Answers, check, judge


@pytest.fixture(scope="module")
def stills(tmp_path_factory):
    write_stills("uc", folder := tmp_path_factory.mktemp("stills"))
    return sorted(folder.iterdir())


def altered(folder, *changes):
    """Copy the demo's small UC bundle, with some changes to its weights."""
    shutil.copytree(ROOT / "training/demo/bundles/uc", folder)
    before = file_sha256(folder / WEIGHTS_FILE)
    weights = load_file(folder / WEIGHTS_FILE)
    for change in changes:
        change(weights)
    save_file(weights, folder / WEIGHTS_FILE)
    card = (folder / CARD_FILE).read_text()
    (folder / CARD_FILE).write_text(card.replace(before, file_sha256(folder / WEIGHTS_FILE)))
    return folder


def decline_everything(weights):
    weights["screen.max_distance"].fill_(0)


def offset_features(weights, offset=1000):
    """Add an offset that a later layer takes away. In 16 bits it drowns the features."""
    weights["classifier.encoder.trained.layer3.0.bn2.bias"] += offset
    gains = weights["classifier.uc_branch.0.weight"].sum(dim=(1, 2, 3))
    weights["classifier.uc_branch.1.running_mean"] += offset * gains


def test_doctor_reports_a_disagreement_behind_a_screen_and_runs_no_missing_bundle(
    scopenode, tmp_path, monkeypatch
):
    bundles = {"uc": altered(tmp_path / "uc", decline_everything, offset_features), "colposcopy": tmp_path}
    monkeypatch.setenv("SCOPENODE_BUNDLES", json.dumps(bundles, default=str))
    monkeypatch.setenv("SCOPENODE_PRECISION", "bfloat16")

    lines = scopenode("doctor", "--data-dir", tmp_path / "node").stdout.splitlines()

    uc, colposcopy = (line for line in lines if "Inference for" in line)
    assert uc.startswith("FAIL")
    assert "in bfloat16 (4 only with its screen set aside), and disagrees with float32 on the CPU" in uc
    assert colposcopy.startswith("note")
    assert "Not run" in colposcopy
    assert not (tmp_path / "node").exists()


def test_a_sound_bundle_agrees_although_its_screen_declines_generated_stills(stills, tmp_path):
    settings = Settings(data_dir=tmp_path, precision="bfloat16")
    verdict = check(settings, "uc", altered(tmp_path / "uc", decline_everything), stills)
    assert verdict.kind == "passed"
    assert "(4 only with its screen set aside), and agrees" in verdict.sentence


def test_an_overflow_in_float16_names_its_remedy(stills, tmp_path):
    bundle = altered(tmp_path / "uc", decline_everything, lambda weights: offset_features(weights, 1e5))
    verdict = check(Settings(data_dir=tmp_path, precision="float16"), "uc", bundle, stills)
    assert verdict.kind == "failed"
    assert verdict.sentence.endswith('Set precision = "bfloat16".')


class DecliningModel(PerPictureModel):
    """This plug-in's model has no screen that could be set aside."""

    @classmethod
    def load(cls, bundle, runtime):
        logging.getLogger("models.nvjpeg").warning("JPEG is decoded on the CPU.")
        return cls(bundle)

    def assess_picture(self, picture):
        return NotAssessed(reason="it is no stomach")

    def conclude(self, outcomes, clinical):
        return Summary("", list(outcomes))


def test_a_plug_in_that_declines_every_still_is_not_said_to_agree(stills, tmp_path, monkeypatch):
    monkeypatch.setitem(SPECS, "uc", replace(SPECS["uc"], implementation=f"{__name__}:DecliningModel"))
    verdict = check(Settings(data_dir=tmp_path), "uc", SPECS["uc"].reference_bundle, stills)
    assert verdict.kind == "inconclusive"
    assert verdict.sentence.endswith(
        "(it is no stomach), so nothing was compared. JPEG is decoded on the CPU."
    )


def answers(value=0.5, positive=True, unscreened=(), study=0.5):
    box = Box(0, 0, 1, 1)
    finding = Finding(statement="", positive=positive, field_of_view=box, measurements={"share": value})
    return Answers([finding], set(unscreened), {"lsil_probability": study})


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"value": 0.519, "study": 0.481}, "passed"),
        ({"value": 0.521}, "failed"),
        ({"study": 0.479}, "failed"),
        ({"value": float("nan")}, "failed"),
        ({"value": 0.499, "positive": False}, "passed"),
        ({"unscreened": [0]}, "failed"),
    ],
)
def test_the_bounds_hold_for_images_and_for_their_study(changes, kind):
    assert judge("here", answers(**changes), answers()).kind == kind


def test_a_call_without_a_measurement_must_be_the_same():
    def unmeasured(positive):
        [finding] = answers(positive=positive).outcomes
        return Answers([finding.with_changes(measurements={})], set(), {})

    kinds = [judge("here", unmeasured(each), unmeasured(True)).kind for each in (True, False)]
    assert kinds == ["passed", "failed"]


@pytest.mark.parametrize(("broker_url", "level"), [(None, "FAIL"), ("redis://unused", "note")])
def test_a_missing_gpu_is_a_fault_only_where_the_node_runs_its_own_worker(
    broker_url, level, stills, tmp_path, monkeypatch
):
    settings = Settings(data_dir=tmp_path, device="cuda:99", broker_url=broker_url)
    verdict = check(settings, "uc", SPECS["uc"].reference_bundle, stills)
    monkeypatch.setattr(doctor, "_output_of", lambda *_: json.dumps(verdict))
    result = doctor._inference(settings, "uc")
    assert result.level == level
    assert 'device is "cuda:99"' in result.message
    assert ("each machine that has workers" in result.message) == bool(broker_url)


def test_a_check_that_hangs_or_crashes_says_so(tmp_path, monkeypatch):
    def failure(statement):
        return doctor._run(lambda: doctor._output_of(Settings(data_dir=tmp_path), "timeit", statement))

    crash = failure(r"raise RuntimeError('CUDA error: no kernel image\nSome advice')")
    assert crash == ("FAIL", "It stopped with status 1: RuntimeError: CUDA error: no kernel image")
    monkeypatch.setattr(doctor, "INFERENCE_SECONDS", 0.1)
    assert "no answer within 0.1 s" in failure("import signal; signal.pause()").message
