"""`scopenode analyze`, and the results that it shares with the node."""

import json
import shutil

import highdicom as hd
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread
from pydicom.encaps import encapsulate

from models.plugins import reference_folder
from tests.support.clips import as_clip
from tests.support.programs import program, run, validation_errors
from tests.support.studies import cited, of_kind, picture, report_text, save, study, uncompressed

BLANK = np.zeros((480, 640, 3), np.uint8)


@pytest.fixture
def analyze(scopenode, tmp_path):
    """Returns the command's outcome, findings.json's studies, and the result objects."""

    def analyze(images, *flags):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        save(images, tmp_path / "in")
        outcome = scopenode("analyze", tmp_path / "in", "--out", tmp_path / "out", *flags)
        studies = json.loads((tmp_path / "out/findings.json").read_text())["studies"]
        return outcome, studies, [dcmread(path) for path in sorted((tmp_path / "out").glob("*.dcm"))]

    return analyze


def test_every_image_is_listed_and_cited_whatever_is_wrong_with_it(analyze):
    images = study(positives=[True, False, True, True])
    uncompressed(images[2], BLANK)
    images[3].PixelData = encapsulate([b"no picture"])

    outcome, [found], results = analyze(images[::-1])

    assert outcome.exit_code == 0
    assert (found["study_uid"], found["pipeline"]) == (images[0].StudyInstanceUID, "uc")
    assert [each["sop_instance_uid"] for each in found["images"]] == [
        image.SOPInstanceUID for image in images
    ]
    ill, well, blank, broken = found["images"]
    assert ill["uc_probability"] > 0.5 > well["uc_probability"]
    assert (blank["decoded"], blank["assessed"], blank["uc_probability"]) == (True, False, None)
    assert (broken["decoded"], broken["assessed"], broken["frame"]) == (False, False, 1)
    [report] = of_kind(results, "SR")
    assert cited(report) == {image.SOPInstanceUID for image in images}
    assert (report.PreliminaryFlag, report.VerificationFlag) == ("PRELIMINARY", "UNVERIFIED")
    for expected in blank["reason"], broken["reason"], "Not assessed: 2 of 4 images", "Crohn", "research use":
        assert expected in report_text(report)
    groups = hd.sr.srread(report.filename).content.get_planar_roi_measurement_groups()
    percentages = [group.get_measurements()[0].value for group in groups]
    assert percentages == pytest.approx([100 * each["uc_probability"] for each in (ill, well)], abs=0.06)


@pytest.mark.parametrize("pipeline", ["uc", "colposcopy"])
def test_the_report_follows_tid_1500(analyze, pipeline):
    images = study(pipeline, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg")
    for keyword in "StudyID", "AccessionNumber", "PatientBirthDate", "SeriesNumber", "InstanceNumber":
        delattr(images[0], keyword)
    uncompressed(images[1], BLANK)
    [report] = of_kind(analyze(images)[2], "SR")
    limits = " ".join(f"-Djdk.xml.xpath{name}Limit=0" for name in ("ExprGrp", "ExprOp", "TotalOp"))
    checked = run(program("DicomSRValidator"), report.filename, env={"JAVA_TOOL_OPTIONS": limits})
    lines = (checked.stdout + checked.stderr).splitlines()
    assert "Found Root Template TID_1500 (MeasurementReport)" in lines
    assert [line for line in lines if line.startswith("Error")] == []
    assert validation_errors(report.filename) == []


@pytest.mark.parametrize(("rows", "columns", "border"), [(333, 501, 0), (2000, 3000, 0), (600, 900, 400)])
def test_the_mask_lies_on_the_lesion_at_any_size(analyze, rows, columns, border):
    def placed(pixels):
        scaled = np.asarray(Image.fromarray(pixels).resize((columns, rows)))
        return np.pad(scaled, [(border // 4, 0), (border, 0), (0, 0)][: scaled.ndim])

    planted = picture("colposcopy", True)
    image = uncompressed(study("colposcopy")[0], placed(planted.pixels))

    [seg] = of_kind(analyze([image])[2], "SEG")

    mask, lesion = seg.pixel_array > 0, placed(planted.lesions[0][1])
    assert 2 * (mask & lesion).sum() / (mask.sum() + lesion.sum()) > 0.75
    assert cited(seg) == {image.SOPInstanceUID}
    assert "nominal" in seg.ContentDescription
    assert validation_errors(seg.filename) == []


def test_a_mask_is_tied_to_its_frame(analyze):
    frames = [picture("colposcopy", frame == 4).pixels for frame in range(1, 6)]
    image = uncompressed(study("colposcopy")[0], frames)

    _, [found], results = analyze([image])

    assert [each["frame"] for each in found["images"]] == [1, 2, 3, 4, 5]
    [seg] = of_kind(results, "SEG")
    [source] = seg.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0].SourceImageSequence
    assert (source.ReferencedFrameNumber, source.ReferencedSOPClassUID) == (4, image.SOPClassUID)
    assert [error for result in results for error in validation_errors(result.filename)] == []


def test_a_video_clip_gets_valid_results_for_its_sampled_frames(analyze):
    frames = [picture("colposcopy", second in (1, 2)).pixels for second in range(4) for _ in range(25)]
    clip = as_clip(study("colposcopy")[0], frames)

    _, [found], results = analyze([clip])

    [seg] = of_kind(results, "SEG")
    outlined = [each.value for each in seg.iterall() if each.keyword == "ReferencedFrameNumber"]
    assert outlined == [each["frame"] for each in found["images"] if 25 < each["frame"] <= 75] != []
    assert seg.pixel_array.shape == (len(outlined), clip.Rows, clip.Columns)
    assert [error for result in results for error in validation_errors(result.filename)] == []


def test_a_study_without_a_mask_does_not_read_as_normal(analyze):
    results = analyze(study("colposcopy", [False, False]))[2]
    assert of_kind(results, "SEG") == []
    [report], [page] = of_kind(results, "SR"), of_kind(results, "OT")
    for words in report_text(report), page.ImageComments:
        assert "No acetowhite area outlined" in words
        assert "does not exclude disease" in words


def test_the_same_files_give_the_same_uids(analyze):
    first, second = analyze(study())[2], analyze([])[2]
    assert [each.SOPInstanceUID for each in first] == [each.SOPInstanceUID for each in second]
    assert len({each.SOPInstanceUID for each in first}) == len(first)


def test_a_held_study_is_listed_and_as_overrides_routing(analyze):
    _, [held], results = analyze(study(BodyPartExamined="", StudyDescription="Gastroscopy"))
    assert (held["pipeline"], results) == (None, [])
    assert [(each["decoded"], each["assessed"]) for each in held["images"]] == [(True, False)] * 2
    assert "gastroscopy" in held["images"][0]["reason"]
    assert all(each["assessed"] for each in analyze([], "--as", "uc")[1][0]["images"])


def test_two_patients_are_never_mixed_even_with_as(analyze):
    images = study()
    images[1].PatientID = "SOMEONE-ELSE"
    _, [held], results = analyze(images, "--as", "uc")
    assert "two patients" in held["summary"]
    assert results == []


def test_a_file_that_is_not_dicom_is_named_and_costs_the_others_nothing(analyze, scopenode, tmp_path):
    notes, cut_short = tmp_path / "in/notes.txt", save(study()[:1], tmp_path / "in")[0]
    notes.write_text("not DICOM")
    cut_short.write_bytes(cut_short.read_bytes()[:300])

    outcome, [found], _ = analyze(study())

    assert "notes.txt: it is not a DICOM file" in outcome.stderr
    assert cut_short.name in outcome.stderr
    assert len(found["images"]) == 2
    assert scopenode("analyze", notes, "--out", tmp_path / "out").exit_code == 1


@pytest.mark.parametrize("fault", ["changed weights", "no backbone"])
def test_an_unusable_model_gives_not_assessed(analyze, fault, tmp_path, monkeypatch):
    if fault == "no backbone":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    else:
        weights = shutil.copytree(reference_folder("uc"), tmp_path / "bundle") / "weights.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4] + b"four")
        monkeypatch.setenv("SCOPENODE_BUNDLES", json.dumps({"uc": str(weights.parent)}))

    outcome, [found], results = analyze(study())

    assert outcome.exit_code == 1
    assert ("scopenode models install" if fault == "no backbone" else "checksum") in outcome.stderr
    assert [each["reason"] for each in found["images"]] == ["no model installed"] * 2
    [report] = of_kind(results, "SR")
    assert "does not exclude disease" in report_text(report)
    assert [error for result in results for error in validation_errors(result.filename)] == []
