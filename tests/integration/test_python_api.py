"""The Python API gives the node's answers."""

import copy
import tempfile

import numpy as np
import pytest
from pydicom import Dataset

from scopenode import Clinical, ScopeNodeError, analyze_arrays, analyze_datasets, analyze_files
from tests.support.studies import picture, save, study
from training.demo.command import BUNDLES


def test_files_data_sets_and_arrays_give_the_same_answer(tmp_path, monkeypatch):
    images = study("uc", [True] * 4)
    before = copy.deepcopy(images)
    save(images, tmp_path / "in")
    (tmp_path / "temp").mkdir()
    [of_files] = analyze_files(tmp_path / "in")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    [of_datasets] = analyze_datasets(images[::-1])
    assert images == before
    of_arrays = analyze_arrays([image.pixel_array for image in images], "uc")

    for result in of_files, of_datasets, of_arrays:
        assert result.summary == of_files.summary
        assert (result.pipeline, result.findings["uc_active"]) == ("uc", True)
        assert [image.positive for image in result.images] == [True] * 4
        assert result.images[0].mask().shape == (images[0].Rows, images[0].Columns)
        assert result.dicom[-1].Modality == "SR"
    assert of_datasets.dicom[-1].StudyInstanceUID == images[0].StudyInstanceUID
    assert not list((tmp_path / "temp").iterdir())


def test_a_bundle_captions_and_clinical_data_are_used():
    pictures = [picture("colposcopy", True).pixels, np.zeros((200, 200, 3), np.uint8)]
    options = {"captions": ["acetic acid", ""], "bundle": BUNDLES / "colposcopy"}
    result = analyze_arrays(
        pictures, "colposcopy", generated=True, clinical=Clinical(cytology="HSIL"), **options
    )
    assert result.findings["model"] == "colposcopy-demo 1"
    assert result.findings["clinical"]["cytology"] == "HSIL"
    assert result.images[0].findings["stain"] == "acetic"
    assert result.images[1].statement.startswith("Not assessed")
    assert (result.images[1].positive, result.images[1].mask()) == (None, None)
    assert "this one is real" in analyze_arrays(pictures, "colposcopy", **options).images[0].statement


def test_a_study_of_unknown_kind_is_held():
    [result] = analyze_datasets(study(StudyDescription="", BodyPartExamined=""))
    assert (result.pipeline, result.dicom) == (None, [])
    assert result.summary.startswith("Held")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: analyze_arrays(np.zeros((64, 64, 3), np.uint8), "uc"), r"arrays\[0\] is uint8 of shape"),
        (lambda: analyze_arrays([np.zeros((64, 64, 3))], "uc"), "float64"),
        (lambda: analyze_arrays([], "uc"), "no image"),
        (lambda: analyze_datasets(study(), pipeline="lung"), "no pipeline lung"),
        (lambda: analyze_datasets([Dataset()]), r"datasets\[0\] is not a whole"),
        (lambda: analyze_datasets(study() + study(), clinical=Clinical(age=30)), "one study"),
        (lambda: analyze_files(__file__), "not a DICOM file"),
        (lambda: analyze_files("absent.dcm"), "absent.dcm"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ScopeNodeError, match=cause):
        call()
