"""`scopenode models validate`: what it refuses, what it records, and what passing changes."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicom_node.errors import UserError
from dicom_node.ledger.review import pseudonyms
from dicom_node.ledger.tables import InstalledBundle, Report, Validation
from dicom_node.ledger.validation_minimum import minimum_checks
from models.card import Bundle, Figure
from models.plugins import reference_folder
from tests.support.sites import Site, variant
from tests.support.studies import study
from training.data.manifest import write_manifest
from training.run_folder import hashes_of
from training.scoring import metrics
from training.scoring.thresholds import Thresholds, template
from training.synthetic.generated import write_plain_cases

MODEST = (
    'patients = 20\n[at_least]\n"UC probability" = { AUC = 0.25 }\nScreening = { "images assessed" = 0.5 }'
)
STRICT = MODEST.replace("0.25", "0.9")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return write_plain_cases("uc", 20, 2000, tmp_path_factory.mktemp("cases"))


@pytest.fixture
def site(scopenode, tmp_path):
    return Site(scopenode, tmp_path / "node")


@pytest.fixture
def validate(site, cases, tmp_path):
    def run(thresholds=MODEST, samples=cases, bundle="uc-site", *more):
        (tmp_path / "thresholds.toml").write_text(thresholds)
        write_manifest(tmp_path / "validation.csv", samples)
        options = ["--data", tmp_path, "--thresholds", tmp_path / "thresholds.toml", "--approver", "The lead"]
        return site.attempt("models", "validate", bundle, *options, *more)

    return run


def test_only_a_validation_in_force_lifts_research_use(site, validate, cases, tmp_path):
    site.run("models", "install", variant(tmp_path / "bundle"))
    site.run("models", "activate", "uc-site")
    site.report(study(positives=[True]))

    passed = validate(MODEST, cases, "uc-site", "--out", tmp_path / "page")
    assert passed.exit_code == 0
    assert "No threshold was by examination" in passed.stderr
    site.run("retry", 1)
    site.report([])
    assert "approved by The lead" in site.run("models", "list")
    assert "20 images of 20 patients" in (tmp_path / "page/index.html").read_text()

    site.run("models", "withdraw", "uc", "--reason", "A new scope")
    site.report(study(positives=[True]))
    assert site.rows(Report.study_id, Report.validated) == [(1, False), (1, True), (2, False)]
    assert [each["action"].rpartition("_")[2] for each in site.events("bundle.validation")] == [
        "started",
        "passed",
        "withdrawn",
    ]


def test_a_validation_runs_in_the_precision_of_the_settings_and_records_it(
    site, validate, tmp_path, monkeypatch
):
    site.run("models", "install", variant(tmp_path / "bundle"))
    monkeypatch.setenv("SCOPENODE_DEVICE", "cuda:99")
    assert 'device is "cuda:99"' in validate().stderr
    assert site.events("bundle.validation") == []

    monkeypatch.setenv("SCOPENODE_DEVICE", "cpu")
    monkeypatch.setenv("SCOPENODE_PRECISION", "float32")
    assert validate().exit_code == 0
    assert [each["precision"] for each in site.events("bundle.validation")] == ["float32", "float32"]
    assert "The networks ran in float32." in site.run("models", "show", "uc-site")


def test_thresholds_are_on_record_before_scoring_and_cannot_then_be_lowered(
    site, validate, cases, tmp_path, monkeypatch
):
    site.run("models", "install", variant(tmp_path / "bundle"), variant(tmp_path / "twin", "renamed"))

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("training.scoring.prediction.picture_of", interrupted)
        assert validate(STRICT).exit_code == 1
    [started] = site.events("bundle.validation")
    assert started["thresholds"]["at_least"]["UC probability"] == {"AUC": 0.9}

    failed = validate(STRICT)
    assert failed.exit_code == 1
    assert "NOT MET  UC probability, AUC at least 0.9: 1.000, lower bound 0.692, from 10" in failed.stdout
    renamed = [replace(each, patient=f"new {each.patient}") for each in cases]
    for attempt in validate(), validate(bundle="renamed"), validate(samples=renamed):
        assert "scored against other thresholds on 20 of these patients" in attempt.stderr
    assert "validated" not in site.run("models", "list")


@pytest.mark.parametrize("link", ["image", "pseudonym", "name", "patient ID"])
def test_a_patient_that_the_bundle_was_trained_with_is_refused(link, site, validate, cases, tmp_path):
    with site.ledger.write() as session:
        pseudonym = pseudonyms.assign(session, {"4711": ""}, share=0)["4711"].pseudonym
    known = {"image": {"fingerprints": hashes_of(cases[:1])}, "pseudonym": {"pseudonyms": [pseudonym]}}
    folder = variant(tmp_path / "bundle", **known.get(link, {}))
    if link not in known:
        (folder / "patients.txt").write_text("4711\n")
    site.run("models", "install", folder)

    name = "004711" if link == "name" else pseudonym
    refused = validate(samples=[replace(cases[0], patient=name), *cases[1:]])
    assert "was trained with 1 of these patients" in refused.stderr
    assert site.events("bundle.validation") == []


def test_generated_or_too_few_cases_validate_nothing(site, validate, cases, tmp_path):
    site.run("models", "install", variant(tmp_path / "real", "real", real_images=1), variant(tmp_path / "b"))
    assert "Generated cases cannot validate real 1" in validate(bundle="real").stderr
    unlabelled = [replace(cases[0], uc=None), *cases[1:]]
    assert "ask for 20 labelled patients, and the cases have 19" in validate(samples=unlabelled).stderr
    positives = [replace(each, uc=True) for each in cases]
    anything = MODEST.replace("AUC = 0.25", "sensitivity = 0.0")
    failed = validate(anything, positives)
    assert failed.exit_code == 1
    assert "NOT MET  UC probability, measured on both classes" in failed.stdout


@pytest.mark.parametrize(("ill", "skill", "passes"), [(20, 3, True), (20, 0, False), (9, 9, False)])
def test_the_minimum_needs_ten_of_each_class_and_more_than_chance(ill, skill, passes):
    truth = np.arange(40) < ill
    scorer = metrics.Scorer("UC", np.arange(40))
    scorer.add("AUC", metrics.auc, np.c_[truth, np.arange(40) % 4 + skill * truth], baseline=0.5)
    assert all(check["met"] for check in minimum_checks(["UC"], scorer.figures)) == passes


def test_an_outline_needs_images_without_a_lesion_and_a_probability_must_beat_hpv():
    def unmet(*figures):
        common = {"output": "X", "value": 0.8, "high": 0.9, "patients": 30}
        named = [Figure(name=name, low=low, baseline=base, **common) for name, low, base in figures]
        return [check["requirement"] for check in minimum_checks(["X"], named) if not check["met"]]

    assert unmet(("pooled Dice", 0.7, 0.4), ("images with a lesion outlined", 0.7, None)) == [
        "X, at least 10 patients in each class"
    ]
    assert unmet(("AUC", 0.7, 0.5), ("AUC gain over HPV alone", -0.1, 0)) == [
        "X, AUC gain over HPV alone above the trivial baseline of 0"
    ]


@pytest.mark.parametrize(
    ("bounds", "patients", "counts"),
    [
        ({"specificity": 0.158}, 2, False),
        ({"AUC": 0.54}, 6, False),
        ({"AUC": 0.45}, 40, False),
        ({"sensitivity": 0.9}, 40, False),
        ({"AUC": 0.8}, 40, True),
        ({"sensitivity": 0.8, "specificity": 0.8}, 40, True),
    ],
)
def test_a_record_of_thresholds_alone_counts_only_if_it_shows_the_minimum(bounds, patients, counts):
    card = Bundle.open(reference_folder("uc")).card.model_copy(update={"outputs": {"UC probability": ""}})
    checks = [
        {
            "requirement": f"UC probability, {name} at least 0",
            "measured": f"1.000, lower bound {bound:.3f}, from {patients} patients",
            "met": True,
        }
        for name, bound in bounds.items()
    ]
    passed = Validation(state="passed", checks=checks)
    bundle = InstalledBundle(card_json=card.model_dump_json(), validations=[passed])
    assert (bundle.validation is passed) == counts


@pytest.mark.parametrize(
    ("written", "wrong", "message"),
    [
        ("AUC", "AUK", "'AUK' is not one of AUC, sensitivity"),
        ("0.25", "85", "Write 85% as 0.85"),
        ("0.25", "0,25", "not valid TOML"),
        ("0.25", "nan", "finite number"),
        ("0.25", "true", "valid number"),
        ("AUC = 0.25", "AUC = 0.2, auc = 0.3", "set twice"),
        ("AUC = 0.25", "", "nothing under .at_least. for UC probability"),
        ("Screening", "#", "nothing under .at_least. for Screening"),
        ("20", "2", "greater than or equal to 20"),
        ("patients", "#", "patients: Field required"),
    ],
)
def test_bad_thresholds_are_explained(written, wrong, message, tmp_path):
    (tmp_path / "thresholds.toml").write_text(MODEST.replace(written, wrong))
    with pytest.raises(UserError, match=message):
        Thresholds.read(tmp_path / "thresholds.toml", Bundle.open(variant(tmp_path / "bundle")).card)


@pytest.mark.parametrize("pipeline", ["uc", "colposcopy"])
def test_the_template_is_complete_once_it_is_filled_in(pipeline, tmp_path):
    card = Bundle.open(reference_folder(pipeline)).card
    filled = template(card).replace("patients = ?", "patients = 50").replace("= ?", "= 0.5")
    (tmp_path / "thresholds.toml").write_text(filled)
    assert Thresholds.read(tmp_path / "thresholds.toml", card).model_dump() == tomllib.loads(filled)


def test_a_site_can_limit_the_stain_errors_that_the_card_knows_only_from_its_colour_table():
    lines = template(Bundle.open(reference_folder("colposcopy")).card).splitlines()
    assert '"green filter passed as acetic" = ?' in lines[lines.index('[at_most."Stain"]') :]


@given(ill=st.integers(1, 60), well=st.integers(0, 60), images=st.integers(1, 5))
def test_faultless_cases_prove_only_what_their_number_allows(ill, well, images):
    truth = np.repeat(np.arange(ill + well) < ill, images)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "RESAMPLES", 20)
        scorer = metrics.Scorer("UC", np.repeat(np.arange(ill + well), images))
        scorer.share("sensitivity", truth, truth)
    [check] = Thresholds(patients=20, at_least={"UC": {"sensitivity": 0.9}}).checks(scorer.figures)
    assert check["met"] == (ill >= 36)  # Clopper and Pearson's bound for 36 of 36 is 0.903.
