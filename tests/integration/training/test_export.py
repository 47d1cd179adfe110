"""`scopenode dataset export`, from a node's ledger to a manifest that training reads."""

import json
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from dicom_node.clinical.records import Record
from dicom_node.ledger.review import pseudonyms
from dicom_node.ledger.studies import clinical
from dicom_node.ledger.tables import Image as ImageRow
from dicom_node.ledger.tables import Study
from tests.support.sites import Site
from tests.support.studies import picture, study, uncompressed
from training.data.manifest import PSEUDONYM, read_manifest
from training.data.pictures import lesions_of, read_picture
from training.data.redaction import redacted
from training.synthetic.wrapping import as_study

MARGIN = 330


@pytest.fixture
def site(scopenode, tmp_path):
    return Site(scopenode, tmp_path / "node")


def captioned(pixels, backdrop=(0, 0, 0), ink=(255, 255, 255), spacing=40, noise=0):
    """As a scope's processor would send it: a panel of text, 8 pixels from the picture, and JPEG."""
    rows, columns = pixels.shape[:2]
    screen = Image.new("RGB", (MARGIN + columns, rows), backdrop)
    for top in range(4, rows - 24, spacing):
        place, font = (MARGIN - 8, top), ImageFont.load_default(24)
        ImageDraw.Draw(screen).text(place, "TEST^PATIENT 1961-03-08", ink, font, anchor="ra", stroke_width=1)
    screen.paste(Image.fromarray(pixels), (MARGIN, 0))
    noisy = np.asarray(screen) + np.random.default_rng(0).normal(0, noise, (rows, screen.width, 3))
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(jpeg := BytesIO(), "JPEG", quality=80)
    return np.asarray(Image.open(jpeg))


@pytest.mark.parametrize("pipeline", ["uc", "colposcopy"])
@pytest.mark.parametrize(
    "panel",
    [
        {},
        {"backdrop": (16, 16, 16), "ink": (255, 120, 60), "noise": 3},
        {"backdrop": (0, 0, 96), "ink": (255, 220, 0), "spacing": 25},
        {"backdrop": (70, 70, 80), "spacing": 90, "noise": 3},
        {"backdrop": (120, 40, 40), "spacing": 90},
        {"backdrop": (255, 255, 255), "ink": (0, 0, 0)},
    ],
)
def test_text_beside_the_field_of_view_goes_and_the_tissue_stays(pipeline, panel):
    tissue = picture(pipeline, True).pixels
    screen = captioned(tissue, **panel)
    clean, lit = redacted(screen), tissue.max(axis=-1) > 40
    assert not clean[:, : MARGIN - 8].any()
    assert (clean == screen)[:, MARGIN:][lit].mean() > 0.98


@pytest.mark.parametrize("paper", [(0, 0, 0), (255, 255, 255), (235, 230, 215)])
def test_a_page_of_text_has_no_field_of_view(paper):
    page = np.full((540, 400, 3), paper, np.uint8)
    assert redacted(captioned(page, paper, (90, 90, 200), noise=3)) is None


def test_an_export_has_labels_and_order_but_no_identifiers(site, tmp_path):
    secrets = {"PatientName": "SECRET^NAME", "PatientID": "90210", "StationName": "SECRET-ROOM"}
    first, second, third = (picture("uc", positive, 2000 + n).pixels for n, positive in enumerate([1, 0, 1]))
    stills = as_study([captioned(first), second, np.zeros_like(first)], "uc", generated=True)
    clip = [uncompressed(study(positives=[True])[0], [second, third])]
    for image in stills + clip:
        image.update(secrets)
    site.report(stills[::-1])
    site.report(clip)
    site.receive(study(positives=[True]), close=False)
    site.review(1, 1, mayo=2, location="rectum")
    site.review(2, 2, uc=True)

    said = site.run("dataset", "export", "uc", "--out", tmp_path / "cases")

    samples = read_manifest(tmp_path / "cases")
    assert [(each.examination, each.order, each.uc, each.mayo, each.location) for each in samples] == [
        ("1", 1, True, 2, "rectum"),
        ("1", 2, None, None, None),
        ("2", 1, None, None, None),
        ("2", 2, True, None, None),
    ]
    [patient] = {each.patient for each in samples}
    assert PSEUDONYM.fullmatch(patient)
    assert not read_picture(samples[0].image)[:, :MARGIN].any()
    assert (read_picture(samples[3].image) == third).mean() > 0.99
    assert "1 studies receiving, 1 images without a field of view" in said
    identifiers = [
        "SECRET",
        "90210",
        stills[0].StudyInstanceUID,
        stills[0].AccessionNumber,
        stills[0].StudyDate,
    ]
    for path in (tmp_path / "cases").rglob("*.*"):
        content = str(path.relative_to(tmp_path)).encode() + path.read_bytes()
        assert not [each for each in identifiers if each.encode() in content]
    assert [each["pseudonym"] for each in site.events("study.exported")] == [patient] * 2
    assert "is not empty" in site.refusal("dataset", "export", "uc", "--out", tmp_path / "cases")


def test_a_disputed_label_is_left_out_and_counted(site, tmp_path):
    site.report(study(positives=[True] * 3))
    for position, (first, second) in enumerate([(2, 2), (1, 3), (0, 2)], 1):
        site.review(1, position, "first", mayo=first)
        site.review(1, position, "second", mayo=second)

    said = site.run("dataset", "export", "uc", "--out", tmp_path / "cases")

    assert [(each.uc, each.mayo) for each in read_manifest(tmp_path / "cases")] == [(True, 2), (True, None)]
    assert "1 disputed labels for mayo, 1 images whose reviewers disagree" in said


def test_patients_who_are_set_aside_never_reach_a_later_training_set(site, tmp_path):
    def export(name, *options):
        said = site.run("dataset", "export", "uc", "--out", tmp_path / name, *options)
        files = (tmp_path / name / file for file in ("manifest.csv", "validation.csv"))
        return said, *({each.patient for each in read_manifest(file)} for file in files)

    assert "no uc study to export" in site.refusal("dataset", "export", "uc", "--out", tmp_path / "none")
    for patient in "1", "2", "3", "4":
        site.report(study(positives=[True], PatientID=patient))
    _, training, validation = export("first", "--set-aside", 0.5)
    assert (len(training), len(validation)) == (2, 2)
    assert site.rows(Study.for_training) == [(False,)] * 4

    for patient in "001", "5":
        site.report(study(positives=[True], PatientID=patient))
    (site.worker.spool.root / site.rows(ImageRow.path)[0][0]).unlink()
    said, later_training, later_validation = export("second", "--set-aside", 0, "--keep")
    assert (len(later_training - training), later_validation) == (1, validation)
    assert "1 images missing from the spool" in said
    assert site.rows(Study.for_training) == [(True,)] * 6


def test_each_kind_of_patient_gives_its_share_to_validation(site):
    kinds = {str(patient): "rare" if patient < 8 else "common" for patient in range(100)}
    with site.ledger.write() as session:
        aside = [
            kinds[each.patient] for each in pseudonyms.assign(session, kinds, 0.25).values() if each.set_aside
        ]
    assert (aside.count("rare"), aside.count("common")) == (2, 23)


def test_the_models_outlines_count_only_once_corrected_or_checked(site, scopenode, tmp_path):
    images = study("colposcopy", [True] * 3, PatientAge="097Y", ImageComments="acetic acid")
    site.report(images, "colposcopy")
    with site.ledger.write() as session:
        clinical.correct(session, session.get_one(Study, 1), Record(histology="HSIL"), "test")
    site.run("dataset", "export", "colposcopy", "--out", tmp_path / "first")

    samples = read_manifest(tmp_path / "first")
    assert {(each.stain, each.age, each.histology, each.region) for each in samples} == {
        ("acetic", 90, "HSIL", None)
    }
    assert "ticked as checked in labelme: 3" in scopenode("dataset", "check", tmp_path / "first").stdout

    files = [each.image.with_suffix(".json") for each in samples]
    checked, corrected, merely_saved = drafts = [json.loads(file.read_text()) for file in files]
    checked["flags"]["checked"] = True
    corrected["shapes"] = [{"label": "HSIL", "shape_type": "rectangle", "points": [[10, 10], [19, 19]]}]
    for shape in merely_saved["shapes"]:
        shape["points"] = np.array(shape["points"], float).tolist()
    for file, draft in zip(files, drafts, strict=True):
        file.write_text(json.dumps(draft, indent=2))
    site.run(
        "dataset", "export", "colposcopy", "--out", tmp_path / "second", "--outlines-from", tmp_path / "first"
    )

    for folder in "first", "second":
        models, rectangle, none = map(lesions_of, read_manifest(tmp_path / folder))
        truth = np.any([mask for _, mask in picture("colposcopy", True).lesions], axis=0)
        assert (models.mask & truth).sum() / (models.mask | truth).sum() > 0.5
        assert (rectangle.mask.sum(), rectangle.graded, none) == (100, True, None)
