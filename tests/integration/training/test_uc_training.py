"""From generated examinations to a served bundle, by the commands that a user types."""

import json
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from dicom_node.errors import UserError
from models.card import Bundle
from models.runtime import Runtime
from tests.support import servers
from tests.support.programs import BIN, background, free_port, validation_errors, wait_for
from tests.support.studies import of_kind, report_text, save, send
from training.data.manifest import examinations, read_manifest, write_manifest
from training.data.pictures import read_picture
from training.data.splits import Split, Splitter
from training.fit.loop import optimise
from training.recipe import Recipe
from training.run_folder import hashes_of
from training.synthetic.generated import write_examinations
from training.synthetic.wrapping import as_study
from training.uc.experiment import Experiment
from training.uc.losses import MISSING
from training.uc.task import UcTask


@pytest.fixture(scope="module")
def data(scopenode, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examinations")
    assert scopenode("dataset", "generate", "uc", "--out", folder, "--patients", 80).exit_code == 0
    return folder


@pytest.fixture(scope="module")
def bundle(scopenode, data, tmp_path_factory):
    """Killed at its first checkpoint, and resumed."""
    folder = tmp_path_factory.mktemp("bundle")
    (folder / "recipe.toml").write_text(
        'extends = "tiny"\nscreen.copies = 1\n[networks.classifier]\nsteps = 400\nvalidations = 4'
    )
    command = ["train", "uc", "--data", data, "--recipe", folder / "recipe.toml", "--out", folder]
    with background(BIN / "scopenode", *command, log=folder / "log") as first:
        [curves] = wait_for(lambda: [each for each in folder.rglob("curves.csv") if each.stat().st_size])
        first.kill()
    before = curves.read_text()
    assert "other data or settings" in scopenode(*command, "--seed", 1).stderr
    assert scopenode(*command).exit_code == 0
    assert curves.read_text().startswith(before)
    assert curves.with_suffix(".png").exists()
    return folder


@pytest.mark.slow
def test_the_bundle_learns_uc_grade_and_location(bundle):
    card = Bundle.open(bundle).card
    assert list(card.outputs) == ["UC probability", "Mayo grade", "Location"]
    assert card.figures[0].low > 0.8
    assert "generated images only" in card.method


@pytest.mark.slow
def test_serve_loads_it_and_reports_extent_but_only_on_generated_studies(bundle, tmp_path):
    stills = write_examinations("uc", 1, 128, seed=7, folder=tmp_path / "images")
    generated, real = (
        as_study((read_picture(each.image) for each in stills), "uc", flag) for flag in (True, False)
    )
    port, env = free_port(), {"SCOPENODE_BUNDLES": json.dumps({"uc": str(bundle)})}
    flags = ["--destination", f"PACS@127.0.0.1:{port}", "--allow-research"]
    with servers.storescp(tmp_path / "pacs", port) as stored, servers.node(tmp_path, *flags, env=env) as node:
        for images in generated, real:
            send(node.port, images[::-1])
            node.wait_for_state(images[0].StudyInstanceUID, "delivered")
    reports = {report.StudyInstanceUID: report for report in of_kind(stored(), "SR")}
    report = reports[generated[0].StudyInstanceUID]
    for place in "Right colon", "Left colon", "Rectum":
        assert f"\n{place}: " in report_text(report)
    assert "Endoscopic activity" in str(report)
    assert "answers only for those" in report_text(report)
    assert validation_errors(report.filename) == []
    assert report_text(reports[real[0].StudyInstanceUID]).count("and this one is real") == len(real)


@pytest.mark.slow
def test_evaluate_leaves_out_what_the_bundle_learnt_from(scopenode, bundle, data, tmp_path):
    evaluated = scopenode("evaluate", bundle, "--data", data, "--out", tmp_path)
    assert "Left out 48 patients" in evaluated.stderr
    assert str(Bundle.open(bundle).card.figures[0]) in evaluated.stdout
    page = (tmp_path / "index.html").read_text()
    assert page.count("data:image/png") == 5
    assert "data:image/jpeg" in page
    assert "These images are generated" in page


def test_a_model_that_learns_nothing_is_not_shipped(scopenode, data, tmp_path):
    samples = [
        replace(each, uc=row % 2 == 0, mayo=None) for row, each in enumerate(read_manifest(data)[:700:3])
    ]
    write_manifest(tmp_path / "manifest.csv", samples)
    (tmp_path / "recipe.toml").write_text(
        'extends = "tiny"\n[networks.classifier]\nsteps = 2\nvalidations = 1'
    )
    trained = scopenode(
        "train", "uc", "--data", tmp_path, "--recipe", tmp_path / "recipe.toml", "--out", tmp_path
    )
    assert "No bundle was written" in trained.stderr
    assert not (tmp_path / "card.json").exists()


@pytest.mark.slow
def test_the_probe_cross_validates_dicom_files(scopenode, data, tmp_path):
    samples = read_manifest(data)[::12]
    files = save(as_study((read_picture(each.image) for each in samples), "uc"), tmp_path / "dicom")
    write_manifest(
        tmp_path / "manifest.csv",
        [replace(each, image=file) for each, file in zip(samples, files, strict=True)],
    )
    small = "input_size = [112, 112]\nblocks = [0, 1]\ncopies = 1\n"
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        f'extends = "small-data"\nfolds = 2\ngenerated_images = 0\n'
        f"[screen]\n{small}[networks.classifier]\n{small}"
    )
    assert scopenode("train", "uc", "--data", tmp_path, "--recipe", recipe, "--out", tmp_path).exit_code == 0
    card = Bundle.open(tmp_path).card
    assert "2-fold cross-validation" in card.method
    assert {"UC probability", "Location"} <= card.outputs.keys()


def test_the_experiment_writes_both_tables_and_the_strips(scopenode, data, tmp_path):
    write_manifest(tmp_path / "manifest.csv", read_manifest(data)[:700:3])
    (tmp_path / "recipe.toml").write_text(
        'extends = "tiny"\n[networks.classifier]\nsteps = 2\nvalidations = 1'
    )
    scopenode(
        "experiment",
        "--data",
        tmp_path,
        "--recipe",
        tmp_path / "recipe.toml",
        "--seeds",
        2,
        "--out",
        tmp_path,
    )
    rows = [
        line.split(" | ")
        for line in (tmp_path / "tables.md").read_text().splitlines()
        if "±" in line and "|" in line
    ]
    assert len(rows) == 9 + 5
    [always] = (row for row in rows if "Always" in row[0])
    assert (always[2], always[4]) == ("100.0 ± 0.0", "0.0 ± 0.0")
    assert (tmp_path / "strips.png").exists()


def test_the_experiment_thins_training_and_validation_labels_alike(data, tmp_path):
    experiment = Experiment(
        read_manifest(data)[:700:3], Recipe.read("uc", "tiny"), 0.1, tmp_path, Runtime.create()
    )
    given = experiment._given(seed=0)
    for rows in experiment.split.train, experiment.split.validation:
        assert set(given[rows].tolist()) == {MISSING, 0, 1}
        assert 0 <= (given[rows] != MISSING).sum() - 0.1 * len(rows) < 2


def test_hard_colitis_extends_from_the_rectum_and_neighbours_look_alike(scopenode, tmp_path):
    assert (
        "Leave out --hard"
        in scopenode("dataset", "generate", "colposcopy", "--hard", "--out", tmp_path).stderr
    )
    scopenode("dataset", "generate", "uc", "--hard", "--patients", 12, "--rows", 96, "--out", tmp_path)
    samples = read_manifest(tmp_path)
    borders = set()
    near = []
    far = []
    for rows in examinations(samples, range(len(samples))):
        grades = [samples[row].mayo for row in rows]
        assert grades == sorted(grades)
        assert samples[rows[-1]].location == "rectum"
        borders.add(next((samples[row].location for row in rows if samples[row].uc), None))
        pictures = np.array([read_picture(samples[row].image) for row in rows], float)
        near.append(np.abs(pictures[1:] - pictures[:-1]).mean())
        far.append(np.abs(pictures[4:] - pictures[:-4]).mean())
    assert borders == {None, "rectum", "left colon", "right colon"}
    assert np.mean(near) < 0.85 * np.mean(far)


def test_a_resumed_run_gets_its_discriminators_back(data, tmp_path, monkeypatch):
    recipe = (
        Recipe.read("uc", "tiny").networks["classifier"].model_copy(update={"steps": 4, "validations": 2})
    )
    # Only a CPU promises the same weights: a GPU adds up gradients in no fixed order.
    task = UcTask("classifier", read_manifest(data)[:700:7], recipe, tmp_path, Runtime.create("cpu"))
    split = Split("split", list(range(60)), list(range(60, 100)), [])
    whole = task.fit(split, 0, tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr("training.fit.loop._write_curves", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            task.fit(split, 0, tmp_path / "broken")
    torch.testing.assert_close(task.fit(split, 0, tmp_path / "broken").state_dict(), whole.state_dict())
    assert (tmp_path / "broken/curves.csv").read_text() == (tmp_path / "whole/curves.csv").read_text()


def test_a_triplet_never_spans_two_examinations(data, tmp_path):
    samples = [replace(each, patient="one", examination=each.patient) for each in read_manifest(data)[:80]][
        ::-1
    ]
    task = UcTask(
        "classifier", samples, Recipe.read("uc", "tiny").networks["classifier"], tmp_path, Runtime.create()
    )
    triplets = [[samples[row] for row in triplet] for triplet in task.triplets(range(80))]
    assert len(triplets) > 60
    for first, second, third in triplets:
        assert first.examination == second.examination == third.examination
        assert (second.order, third.order) == (first.order + 1, first.order + 2)
    task.recipe = task.recipe.model_copy(update={"triplets_within": "segment"})
    within = [[samples[row] for row in triplet] for triplet in task.triplets(range(80))]
    assert within == [each for each in triplets if each[0].location == each[2].location] != triplets


@pytest.mark.parametrize("changes", [{}, {"folds": 4}, {"clusters": 5}])
def test_no_patient_is_divided(data, changes):
    samples = read_manifest(data)
    splits = Splitter(samples, hashes_of(samples), Recipe.read("uc", "tiny", **changes)).held_out()
    for split in splits:
        parts = [
            {samples[row].patient for row in rows} for rows in (split.train, split.validation, split.test)
        ]
        assert all(parts)
        assert sum(map(len, parts)) == len(set.union(*parts)) == 80
    assert len({row for split in splits for row in split.test}) == sum(len(split.test) for split in splits)


def test_one_image_under_two_patients_is_a_leak(data):
    samples = read_manifest(data)
    samples += [replace(each, patient=f"copy of {each.patient}") for each in samples]
    with pytest.raises(UserError, match="one image under two patients"):
        Splitter(samples, hashes_of(samples), Recipe.read("uc", "tiny")).held_out()


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("schedule", ["cosine", "plateau", "steps"])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, schedule, precision):
    runtime = Runtime.create("cpu", precision)
    changes = {"steps": 30, "validations": 5, "schedule": schedule}
    recipe = Recipe.read("uc", "tiny").networks["classifier"].model_copy(update=changes)

    def run(folder, dies_at=None):
        torch.manual_seed(0)
        network, steps = torch.nn.Linear(4, 1), []

        def losses(step):
            if step == dies_at:
                raise KeyboardInterrupt
            steps.append(step)
            output = network(torch.randn(8, 4))
            assert output.dtype == runtime.precision
            return {"square": output.square().mean()}

        optimise(network, losses, lambda: -float(network.weight.norm()), recipe, 48, 1, folder, runtime)
        return network.weight.tolist(), steps[0]

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken", dies_at=15)
    assert run(tmp_path / "broken") == (run(tmp_path / "whole")[0], 13)
