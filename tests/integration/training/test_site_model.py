"""A site's own classifier, on generated cases whose HPV result is strong and whose images add a little."""

import csv
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from models.card import WEIGHTS_FILE, Bundle
from models.colposcopy.outputs import AREAS, HSIL, INVASION, LSIL
from models.findings import Clinical, Picture
from models.pipeline import load
from models.plugins import reference_folder
from tests.support.sites import Site
from training.colposcopy import stacking
from training.colposcopy.generate import Lesion, photograph
from training.data.manifest import Sample, read_manifest, write_manifest
from training.fit.trainer import _without_cancer
from training.recipe import Recipe
from training.scoring import metrics

RECIPE = """
extends = "small-data"
folds = 2
generated_images = 0
generated_counter_examples = 0
screen = { blocks = [0], input_size = [42, 56], copies = 1, tolerance = 5 }
defaults = { blocks = [0], input_size = [42, 56], copies = 1 }
"""
HISTOLOGIES = ["normal"] * 4 + ["LSIL", "HSIL", "HSIL", "cancer"]


def picture(seed, histology, shows=True):
    sizes = {"LSIL": [0.13], "HSIL": [0.13], "cancer": [0.2, 0.2]}.get(histology, []) if shows else []
    grade = "LSIL" if histology == "LSIL" else "HSIL"
    lesions = [Lesion(grade, np.pi * side, radius, 1.1) for side, radius in enumerate(sizes)]
    return photograph(np.random.default_rng(seed), 96, "acetic", lesions).pixels


def write_cases(folder, numbers):
    """HPV is wrong for one patient in seven, half of the lesions show, and every cancer does."""
    folder.mkdir(exist_ok=True)
    samples = []
    for number in numbers:
        histology = HISTOLOGIES[number % 8]
        image = folder / f"{number}.png"
        Image.fromarray(picture(number, histology, histology == "cancer" or number % 16 < 8)).save(image)
        hpv = "positive" if (histology != "normal") != (number % 7 == 0) else "negative"
        samples.append(
            Sample(
                image, f"p{number}", generated=True, stain="acetic", histology=histology, hpv=hpv, zone="1"
            )
        )
    write_manifest(folder / "manifest.csv", samples)
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("cases"), range(160))


def train(scopenode, data, folder, recipe, *options):
    (folder / "recipe.toml").write_text(recipe)
    done = scopenode(
        "train", "colposcopy", "--data", data, "--recipe", folder / "recipe.toml", "--out", folder, *options
    )
    assert done.exit_code == 0, done.output
    return Bundle.open(folder)


@pytest.fixture(scope="module")
def bundle(scopenode, data, tmp_path_factory):
    return train(scopenode, data, tmp_path_factory.mktemp("bundle"), RECIPE, "--sensitivity", 0.95)


def figures_of(bundle, output):
    return {each.name: each.value for each in bundle.card.figures if each.output == output}


def summary(pipeline, histology, **clinical):
    outcomes = pipeline.assess([Picture(picture(999, histology), "acetic acid", generated=True)])
    return pipeline.summarise(outcomes, Clinical(**clinical))


def test_the_images_add_to_strong_clinical_data(bundle):
    figures = figures_of(bundle, LSIL)
    assert figures["AUC of HPV alone"] == pytest.approx(6 / 7, abs=0.02)
    assert 0.65 < figures["AUC of the images alone"] < figures["AUC of HPV alone"]
    assert figures["AUC"] > max(figures["AUC of the clinical data alone"], figures["AUC of HPV alone"]) + 0.02


@pytest.fixture(scope="module")
def trained(scopenode, data, tmp_path_factory):
    recipe = RECIPE.replace("defaults =", "#") + (
        "[networks.classifier]\n"
        'encoder = "resnet10t"\nfrozen = false\noptions = { channels = [8, 8, 8, 8], stem_width = 8 }\n'
        'blocks = [1]\ninput_size = [24, 32]\nsteps = 60\nlearning_rate = 1e-2\naugmentation = "none"'
    )
    return train(scopenode, data, tmp_path_factory.mktemp("trained"), recipe, "--from", "none")


@pytest.mark.slow
def test_a_trained_encoder_adds_to_them_too(trained):
    figures = figures_of(trained, LSIL)
    assert figures["AUC"] > figures["AUC of HPV alone"]


def test_images_of_pure_noise_cost_the_clinical_data_nothing():
    rng = np.random.default_rng(0)
    truth = np.arange(2200) % 2.0
    hpv = np.where(rng.random(2200) < 0.85, truth, 1 - truth)[:, None] - 0.5
    noise = rng.normal(size=(2200, 1, 300))
    patients = list(map(str, range(200)))
    clinical = stacking.clinical_term(hpv[:200], truth[:200], patients)
    probe = stacking.probe_term(noise[:200], truth[:200], patients)
    spread = probe.held_out.std()
    slope, [weight], _ = stacking.stack(clinical.held_out, probe.held_out / spread, truth[:200])
    whole = slope * hpv @ clinical.weight + weight * noise[:, 0] @ probe.weight / spread
    assert metrics.auc_gain(np.c_[truth, whole, hpv][200:]) > -0.01


def test_inputs_that_were_not_learnt_are_neither_used_nor_reported_as_used(bundle):
    assert bundle.card.networks["classifier"].inputs == ("acetic", "hpv")
    pipeline = load(bundle)
    plain = summary(pipeline, "normal", hpv="positive")
    told = summary(pipeline, "normal", hpv="positive", age=60, cytology="HSIL", zone="3")
    assert told.measurements == plain.measurements
    assert told.details == [
        "Inputs used: acetic image 1, HPV positive.",
        "Clinical data, which no model used: age 60, cytology HSIL, transformation zone 3.",
    ]


def test_each_target_has_an_operating_point_and_none_is_likelier_than_a_milder_one(bundle):
    assert figures_of(bundle, INVASION)["AUC"] > 0.9
    assert figures_of(bundle, HSIL)["sensitivity"] >= 0.85
    pipeline = load(bundle)
    cancer = summary(pipeline, "cancer", hpv="positive")
    lsil, hsil, invasion = cancer.measurements.values()
    assert lsil >= hsil >= invasion > 0.5
    assert cancer.statement.count("at or above the threshold of") == 3
    assert (
        "invasive cancer: <1%, below the threshold" in summary(pipeline, "normal", hpv="negative").statement
    )


def test_only_the_papers_recipe_leaves_out_cancer_and_glandular_lesions(tmp_path):
    for name in "paper", "tolerant", "robust", "small-data":
        classifier = Recipe.read("colposcopy", name).networks["classifier"]
        assert (classifier.excludes_cancer, classifier.additive) == (name == "paper", name != "paper")
    kept = Sample(tmp_path, "1", histology="HSIL")
    others = [Sample(tmp_path, "2", histology="cancer"), Sample(tmp_path, "3", cytology="AGC")]
    assert _without_cancer([kept, *others]) == [kept]


def test_the_reference_outline_is_kept_and_does_not_block_validation(scopenode, bundle, tmp_path):
    assert bundle.card.inherited["acetic_segmenter"].outputs == (AREAS["acetic"],)
    name = "acetic_segmenter.threshold"
    reference = load_file(reference_folder("colposcopy") / WEIGHTS_FILE)
    assert load_file(bundle.folder / WEIGHTS_FILE)[name] == reference[name]
    assert "lesion_share" in summary(load(bundle), "HSIL").outcomes[0].measurements

    site = Site(scopenode, tmp_path / "node")
    assert "lack" not in site.run("models", "install", bundle.folder)
    (thresholds := tmp_path / "thresholds.toml").write_text(
        f'patients = 20\n[at_least]\n"{LSIL}".AUC = 0.7\nScreening."images assessed" = 0.5'
    )
    cases = write_cases(tmp_path / "cases", range(1000, 1112))
    options = ["--data", cases, "--thresholds", thresholds, "--approver", "The lead"]
    verdict = site.run("models", "validate", "colposcopy-site", *options)
    assert "met      LSIL+ probability, AUC gain over HPV alone" in verdict
    part = re.search(r"scored as (\S+):", verdict)[1]

    activated = site.run("models", "activate", part)
    assert "approved by The lead" in activated
    assert "will lack: Acetowhite area." in activated
    served = summary(site.worker.models.active("colposcopy")[0].model, "cancer", hpv="positive")
    assert list(served.measurements) == ["lsil_probability"]
    assert not served.outcomes[0].measurements
    assert "for research use" in site.run("models", "activate", "colposcopy-site")


@pytest.mark.slow
def test_fine_tuning_starts_from_the_parent_and_is_measured_on_new_patients(
    scopenode, data, trained, tmp_path
):
    refused = scopenode("train", "colposcopy", "--data", data, "--from", trained.folder, "--out", tmp_path)
    assert "trained with all of these patients" in refused.stderr

    cases = write_cases(tmp_path / "cases", range(136, 200))
    recipe = RECIPE + "networks.classifier = { steps = 1, learning_rate = 1e-6 }"
    tuned = train(scopenode, cases, tmp_path, recipe, "--from", trained.folder)
    name = "classifier.towers.0.trained.conv1.0.weight"
    before, after = (load_file(each.folder / WEIGHTS_FILE)[name] for each in (trained, tuned))
    assert torch.allclose(before, after, atol=1e-4)
    assert tuned.card.figures[0].patients == 20
    assert list(tuned.card.networks) == ["classifier"]
    assert len((tmp_path / "patients.txt").read_text().split()) == 200


def test_patients_of_ones_own_manifest_are_set_aside_and_evaluated_by_subgroup(scopenode, bundle, tmp_path):
    cases = write_cases(tmp_path / "cases", range(2000, 2032))
    checked = scopenode("dataset", "check", cases, "--for", "colposcopy").stdout
    assert "cancer 4 (4 patients)" in checked
    assert "The classifier of small-data finds no stain iodine, no age, no cytology." in checked

    parts = tmp_path / "parts"
    assert scopenode("dataset", "set-aside", cases, "--out", parts, "--share", 0.5).exit_code == 0
    kept, reserved = (
        {each.patient for each in read_manifest(path)} for path in (parts, parts / "validation.csv")
    )
    assert (len(kept), len(reserved), len(kept | reserved)) == (16, 16, 32)

    assert scopenode("evaluate", bundle.folder, "--data", parts, "--out", tmp_path).exit_code == 0
    rows = list(csv.DictReader((tmp_path / "examinations.csv").read_text().splitlines()))
    assert {row["patient"] for row in rows} == reserved
    assert sum(row["histology"] == "cancer" for row in rows) == 2
    columns = json.loads((tmp_path / "figures.json").read_text())
    assert {"HPV positive", "HPV negative", "Histology HSIL"} <= columns.keys()
    assessed = [row for row in rows if row["lsil_probability"]]
    table = np.array([(row["histology"] != "normal", float(row["lsil_probability"])) for row in assessed])
    assert columns["All images"][0]["value"] == pytest.approx(metrics.auc(table), abs=1e-3)
