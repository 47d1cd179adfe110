"""UC is learnt from the examination's Mayo subscore alone, on generated cases with planted answers."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from torch import tensor

from dicom_node.errors import UserError
from models.card import Bundle
from models.pipeline import load
from models.runtime import Runtime
from tests.support.sites import Site
from training.data.manifest import Sample, read_manifest, write_manifest
from training.scoring import metrics
from training.scoring.prediction import examine, findings
from training.uc.generate import SEGMENTS, still
from training.uc.losses import MISSING
from training.uc.multiple_instance import ImageLabels, inferred_labels, is_labelled_by_examination

# Every grade is plain, since in seconds the tiny network learns no milder one even from labelled images.
ACTIVITIES = {0: -2, 1: 2.0, 2: 2.7, 3: 3.5}
STILLS = 10
INFLAMED = 4
SMALL = "input_size = [64, 64]\nblocks = [0, 1]\ncopies = 1\nocclusion = false\n"
RECIPES = {
    "probe": 'extends = "small-data"\nfolds = 2\ngenerated_images = 0\ngenerated_counter_examples = 4\n'
    f"[screen]\n{SMALL}[networks.classifier]\n{SMALL}",
    "trainable": 'extends = "tiny"\nscreen.copies = 1\ngenerated_counter_examples = 4\n'
    "[networks.classifier]\nsteps = 300\nvalidations = 5\n"
    "adversarial_weight = 0\norder_weight = 0\nlocation_weight = 0",
}
THRESHOLDS = """
patients = 24
[at_least]
"UC probability" = { "balanced accuracy by examination" = 0.6 }
"Mayo grade" = { "quadratic kappa by examination" = 0.5 }
Screening = { "images assessed" = 0.8 }
"""


def planted(folder, patients, seed):
    """Write examinations of which half have a short inflamed stretch, anywhere. Most stills are healthy."""
    rng = np.random.default_rng(seed)
    samples = []
    for patient in range(patients):
        subscore = (0, 1, 0, 2, 0, 3)[patient % 6]
        start = rng.integers(STILLS - INFLAMED + 1)
        tint = rng.normal(0, 4, 3)
        for order in range(STILLS):
            mayo = subscore if start <= order < start + INFLAMED else 0
            image = folder / f"{seed}-{patient}-{order}.png"
            place = list(SEGMENTS)[3 * order // STILLS]
            Image.fromarray(still(rng, 96, place, ACTIVITIES[mayo], tint)).save(image, compress_level=0)
            labels = {"uc": mayo > 0, "examination_mayo": subscore}
            samples.append(Sample(image, f"{seed}-{patient}", order=order, generated=True, **labels))
    return samples


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subscores")
    write_manifest(folder / "manifest.csv", [replace(each, uc=None) for each in planted(folder, 60, seed=0)])
    return folder


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return planted(tmp_path_factory.mktemp("unseen"), 24, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_subscores_alone_train_a_bundle_that_passes_validation(scopenode, data, unseen, tmp_path, recipe):
    (tmp_path / "recipe.toml").write_text(RECIPES[recipe])
    out = tmp_path / "bundle"
    trained = scopenode("train", "uc", "--data", data, "--recipe", tmp_path / "recipe.toml", "--out", out)
    assert trained.exit_code == 0, trained.output
    bundle = Bundle.open(out)
    assert list(bundle.card.outputs) == ["UC probability", "Mayo grade"]
    figures = [each for each in bundle.card.figures if each.output in bundle.card.outputs]
    assert all(each.name.endswith("by examination") for each in figures)

    # Within active examinations it finds the planted stills, which no label pointed to.
    active = [each for each in unseen if each.examination_mayo]
    found = findings(examine(load(bundle, Runtime.create()), active, range(len(active))))
    assert metrics.auc(np.array([(sample.uc, finding.value) for sample, finding in found])) > 0.95
    assert np.mean([finding.value < 0.5 for sample, finding in found if not sample.uc]) > 0.9

    signed = [
        replace(
            each, uc=None, examination_mayo=None, further_labels=(("signed_mayo", each.examination_mayo),)
        )
        for each in unseen
    ]
    write_manifest(tmp_path / "validation.csv", signed)
    (tmp_path / "thresholds.toml").write_text(THRESHOLDS)
    site = Site(scopenode, tmp_path / "node")
    site.run("models", "install", out)
    options = ["--data", tmp_path, "--thresholds", tmp_path / "thresholds.toml", "--approver", "The lead"]
    verdict = site.run("models", "validate", "uc-site", *options)
    assert "is validated" in verdict
    assert "No threshold was by examination" not in verdict


def test_only_the_worst_images_take_the_subscore_and_own_labels_stand(tmp_path):
    subscores = [2] * 6 + [0] * 3 + [None]
    samples = [Sample(tmp_path, f"with {each}", examination_mayo=each) for each in subscores]
    none = MISSING
    own = ImageLabels(
        uc=tensor([0, 1, none, none, none, none, 1, none, none, none]),
        mayo=tensor([none, 3, *[none] * 8]),
    )
    first = inferred_labels(samples, own, range(10), None)
    assert first.uc.tolist() == [0, 1, 1, 1, 1, 1, 1, 0, 0, none]
    later = inferred_labels(samples, own, range(10), dict(enumerate([9, 8, 1, 7, 2, 6])))
    assert later.uc.tolist() == [0, 1, none, 1, none, 1, 1, 0, 0, none]
    assert later.mayo.tolist() == [none, 3, none, 2, none, 2, none, 0, 0, none]


def test_a_few_reviewed_images_do_not_outweigh_many_subscores(unseen):
    assert not is_labelled_by_examination(unseen)
    assert is_labelled_by_examination(unseen[:20] + [replace(each, uc=None) for each in unseen[20:]])


def test_the_subscore_belongs_to_the_examination_under_either_heading(tmp_path):
    def read(*rows):
        for name in "abc":
            (tmp_path / name).touch()
        header = "image,patient,examination,Examination Mayo,signed_mayo"
        (tmp_path / "manifest.csv").write_text("\n".join([header, *rows]))
        return [(each.examination_mayo, each.mayo, each.uc) for each in read_manifest(tmp_path)]

    assert read("a,1,x,MES 2,", "b,1,x,,", "c,1,y,,0") == [(2, None, None), (2, None, None), (0, None, None)]
    with pytest.raises(UserError, match="examination_mayo is 1, but 2"):
        read("a,1,x,2,", "b,1,x,,1")
    with pytest.raises(UserError, match="examination_mayo 0 contradicts signed_mayo 1"):
        read("a,1,x,0,1")
