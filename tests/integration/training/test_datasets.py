import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from sklearn.metrics import cohen_kappa_score, f1_score, roc_auc_score

from dicom_node.errors import UserError
from training.data.manifest import Sample, read_manifest
from training.data.pictures import lesions_of
from training.recipe import Recipe
from training.scoring import metrics


def picture(path, size=(60, 40)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "pink").save(path)
    return path


@pytest.mark.parametrize(
    "text",
    [
        "image,patient,mayo,location\nx/a.png,p1,2,rectum\nx/b.png,p1,,\n",
        "\ufeffOur cases\r\n\r\nFile Name;Patient ID;Mayo;Location;Note\r\n"
        "x\\a.png;P1;Mayo 2;RECTUM;a,b\r\n;;;;\r\nx/b.png; p1 ;n/a",
        'Patient\tImage\tLocation\tMayo\n"p1"\t./x/a.png\tRectum\t2.0\np1\tx/b.png\t\t\np1\tx/b.png\t\t',
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(text, tmp_path):
    first, second = picture(tmp_path / "x/a.png"), picture(tmp_path / "x/b.png")
    (tmp_path / "manifest.csv").write_text(text, newline="")
    assert read_manifest(tmp_path) == [
        Sample(first, "p1", uc=True, mayo=2, location="rectum"),
        Sample(second, "p1"),
    ]


def test_check_names_each_bad_row(scopenode, tmp_path):
    for name in "abcdefg":
        picture(tmp_path / f"{name}.png")
    picture(tmp_path / "small.png", (6, 4))
    (tmp_path / "broken.png").write_text("not a picture")
    rows = {
        "a.png,1,1,2,train,": None,
        "gone.png,1,,,,": "'gone.png' is not a file",
        "b.png,,1,,,": "the patient is missing",
        "c.png,2,maybe,,,": "uc 'maybe' is not understood",
        "d.png,2,0,3,,": "uc 0 contradicts Mayo 3",
        "a.png,2,1,,,": "a.png is listed twice",
        "e.png,1,,,test,": "split is test, but train on line 2 for the same patient",
        "broken.png,3,,,,": "Cannot read",
        "f.png,3,,,,small.png": "differ in size",
    }
    (tmp_path / "manifest.csv").write_text("\n".join(["image,patient,uc,mayo,split,region", *rows]))
    checked = scopenode("dataset", "check", tmp_path)
    assert checked.exit_code == 1
    for number, (line, expected) in enumerate(
        zip(checked.stderr.splitlines()[1:], filter(None, rows.values()), strict=True), 3
    ):
        assert line.startswith(f"  line {number}: ")
        assert expected in line


def test_cancer_is_a_positive_label_and_no_biopsy_is_none(tmp_path):
    wordings = ["negative for CIN", "CIN 1-2", "Microinvasive squamous cell carcinoma", "not biopsied"]
    rows = [f"{picture(tmp_path / f'{n}.png').name},{n},-,{each}" for n, each in enumerate(wordings)]
    (tmp_path / "manifest.csv").write_text("\n".join(["image,patient,hpv,histology", *rows]))
    assert [
        (each.histology, each.is_lsil_or_worse, each.labelled, each.hpv) for each in read_manifest(tmp_path)
    ] == [
        ("normal", False, True, None),
        ("HSIL", True, True, None),
        ("cancer", True, True, None),
        ("not biopsied", None, False, None),
    ]


def imported(scopenode, name, folder):
    assert scopenode("dataset", "import", name, folder / "download", "--out", folder / "set").exit_code == 0
    assert scopenode("dataset", "check", folder / "set").exit_code == 0
    return read_manifest(folder / "set")


def test_limuc(scopenode, tmp_path):
    for folder in "patient_based_classified_images/7", "train_and_validation_sets":
        picture(tmp_path / "download" / folder / "Mayo 0/UC_patient_7_1.bmp")
    picture(tmp_path / "download/test_set/Mayo 3/UC_patient_12_40.bmp")
    found = {
        (each.patient, each.mayo, each.uc, each.order) for each in imported(scopenode, "limuc", tmp_path)
    }
    assert found == {("limuc-7", 0, False, None), ("limuc-12", 3, True, None)}


def test_hyperkvasir(scopenode, tmp_path):
    for name in (
        "cecum",
        "polyps",
        "pylorus",
        *(f"ulcerative-colitis-grade-{grade}" for grade in ("0-1", "1-2", "2")),
    ):
        picture(tmp_path / f"download/labeled-images/tract/findings/{name}/{name}.jpg")
    found = [(each.uc, each.mayo, each.location) for each in imported(scopenode, "hyperkvasir", tmp_path)]
    assert sorted(found, key=str) == [
        (False, None, "right colon"),
        (None, None, None),
        (True, 2, None),
        (True, None, None),
    ]


def test_annocerv(scopenode, tmp_path):
    for name in "Aceto (1)", "Iod (1)", "Green (1)":
        picture(tmp_path / f"download/dataset/Case 4/C4{name}.jpg")
    strokes = Image.new("RGBA", (60, 40))
    ImageDraw.Draw(strokes).line([(10, 10), (10, 30), (30, 30), (30, 10)], (255, 0, 255))
    ImageDraw.Draw(strokes).line([(40, 5), (55, 30), (40, 30)], (0, 0, 255))
    strokes.save(tmp_path / "download/dataset/Case 4/C4Aceto (1).png")
    acetic, green, iodine = imported(scopenode, "annocerv", tmp_path)
    assert (green.stain, iodine.stain, iodine.region) == ("green filter", "iodine", None)
    assert lesions_of(acetic).mask.sum() == 21 * 21


def test_labelme_lesions_keep_their_grades(tmp_path):
    def lesions(*shapes):
        shapes = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in shapes]
        (tmp_path / "a.json").write_text(json.dumps({"imageWidth": 60, "imageHeight": 40, "shapes": shapes}))
        return lesions_of(Sample(tmp_path / "a.png", "1", region=tmp_path / "a.json"))

    found = lesions(("CIN 3", "circle", [[20, 20], [20, 24]]), ("lsil", "rectangle", [[40, 30], [5, 5]]))
    assert (found.graded, found.numbered[20, 20] % 2, found.numbered[6, 6], found.numbered[2, 2]) == (
        True,
        0,
        1,
        0,
    )
    assert lesions(("cancer", "rectangle", [[0, 0], [9, 9]])).numbered[5, 5] == 2
    assert not lesions(("lesion", "polygon", [[0, 0], [9, 0], [9, 9]])).graded
    with pytest.raises(UserError, match="'polyp' is not understood"):
        lesions(("polyp", "polygon", [[0, 0], [9, 0], [9, 9]]))


def test_recipes_inherit_and_name_their_faults(tmp_path):
    robust = Recipe.read("colposcopy", "robust").networks["classifier"]
    assert (robust.augmentation, robust.input_dropout, robust.positive_weight) == ("device", 0.15, 10)
    (recipe := tmp_path / "mine.toml").write_text('extends = "paper"\n[networks]\niodine_detector = false')
    assert len(Recipe.read("colposcopy", str(recipe)).networks) == 4
    recipe.write_text('extends = "paper"\n[networks.classifier]\nepochs = 3')
    with pytest.raises(UserError, match="classifier epochs: no such name"):
        Recipe.read("uc", str(recipe))
    with pytest.raises(UserError, match="paper, small-data, tiny"):
        Recipe.read("uc", "large")


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=40))
def test_measures_agree_with_scikit_learn(pairs):
    first, second = np.array([(0, 1), (3, 2), *pairs]).T
    kappa = cohen_kappa_score(first, second, weights="quadratic", labels=range(4))
    assert metrics.quadratic_kappa(np.c_[first, second]) == pytest.approx(kappa)
    assert metrics.auc(np.c_[first > 1, second]) == pytest.approx(roc_auc_score(first > 1, second))
    assert metrics.ratio(metrics.binary_measures(first > 1, second > 1)["F1"]) == pytest.approx(
        f1_score(first > 1, second > 1)
    )


def test_intervals_widen_when_images_share_a_patient():
    def width(patients):
        scorer = metrics.Scorer("", patients)
        scorer.share("", [0] * 100 + [1] * 100)
        return scorer.figures[0].high - scorer.figures[0].low

    assert width([str(row // 20) for row in range(200)]) > 3 * width([str(row) for row in range(200)])
