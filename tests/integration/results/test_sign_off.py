"""A clinician signs a report through the console, and a PACS gets what they signed."""

import csv
import json
from contextlib import contextmanager

import highdicom as hd
import numpy as np
import pypdfium2
import pytest
from playwright.sync_api import expect
from sqlalchemy import delete

from dicom_node.ledger.studies import actions, erasure, retraction
from dicom_node.ledger.tables import Account, Report, ReportedFrame, SignOff
from models.findings import BY_REVIEW
from tests.support.consoles import Console, chromium, page_at
from tests.support.programs import validation_errors
from tests.support.stepped import PATIENT, Pacs, SteppedNode, changed, small_study
from tests.support.studies import report_text
from training.data.manifest import read_manifest
from training.data.pictures import lesions_of
from training.demo import studies as demo_studies
from training.demo.command import BUNDLES
from workers.analyst import Analyst

ALL_KINDS = ["SR", "SEG", "overlay", "PDF"]
SQUARE = [[0.1, 0.1], [0.3, 0.1], [0.3, 0.3], [0.1, 0.3]]


class Clinic:
    """A node with one PACS that takes everything, and a chart that takes signed results only."""

    def __init__(self, folder, pipeline=None):
        self.pacs = Pacs("PACS", {"results": ALL_KINDS})
        self.chart = Pacs("CHART", {"results": ALL_KINDS, "signed_only": True, "origins": ["PACS"]})
        bundles = {pipeline: BUNDLES / pipeline} if pipeline else {}
        self.node = SteppedNode(folder / "node", self.pacs, self.chart, bundles=bundles)
        if pipeline:
            self.node.analyst = Analyst(pipeline, BUNDLES / pipeline)
        self.console = Console(folder / "node")
        self.link = self.console.add_person("clinician")
        with self.node.ledger.write() as session:
            session.get(Account, "clinician").full_name = "Tëst, Clinician"
        self.client = self.console.log_in("clinician")

    def sign(self, study_id=1, **signature):
        version = self.node.study(study_id).last_version
        return self.client.post(f"/api/studies/{study_id}/sign-off", json={"version": version} | signature)

    def signed(self, study_id=1, **signature):
        answer = self.sign(study_id, **signature)
        assert answer.status_code == 200, answer.text
        self.node.run()
        return self.chart.kind("SR")[-1]

    def to_sign(self, study_id=1):
        return self.client.get(f"/api/studies/{study_id}/sign-off").json()

    def queue(self):
        return [each["id"] for each in self.client.get("/api/studies?state=unsigned").json()["studies"]]


@contextmanager
def clinic_in(folder, pipeline=None):
    clinic = Clinic(folder, pipeline)
    with clinic.console:
        yield clinic


@pytest.fixture
def clinic(tmp_path):
    with clinic_in(tmp_path) as clinic:
        yield clinic


def pdf_pages(content):
    return [" ".join(page.get_textpage().get_text_range().split()) for page in pypdfium2.PdfDocument(content)]


def coded(container):
    """The codes and numbers directly in a container, as (name, finding site, value)."""
    found = []
    for item in container.ContentSequence:
        name = item.ConceptNameCodeSequence[0].CodeMeaning
        site = (
            item.ContentSequence[0].ConceptCodeSequence[0].CodeValue
            if item.ValueType == "CODE" and "ContentSequence" in item
            else None
        )
        if item.ValueType == "CODE":
            found.append((name, site, item.ConceptCodeSequence[0].CodeMeaning))
        elif item.ValueType == "NUM":
            found.append((name, site, item.MeasuredValueSequence[0].NumericValue))
    return found


def assert_valid(results, folder):
    for result in results:
        result.save_as(folder / "result.dcm")
        assert validation_errors(folder / "result.dcm") == [], result.SeriesDescription


def test_a_colonoscopy_is_amended_signed_and_compared_with_the_last(tmp_path):
    with clinic_in(tmp_path, "uc") as clinic:
        patient = PATIENT | {"SpecificCharacterSet": "ISO_IR 192", "InstitutionName": "Больница 1"}
        patient["PatientName"] = "Yamada^Tarou=山田^太郎"
        earlier = changed(demo_studies.colonoscopy(), StudyDate="20230102", **patient)
        clinic.node.run(earlier)
        [preliminary] = clinic.pacs.kind("SR")
        assert len({each.SeriesInstanceUID for each in clinic.pacs.received}) == 6
        assert len(clinic.pacs.kind("SEG")) == 3
        assert (clinic.chart.received, clinic.queue()) == ([], [1])
        entries = clinic.to_sign()["model_entries"]
        assert (entries["activity"], entries["mayo"], entries["extent"]) == ("active", 2, "E2")

        report = clinic.signed(entries=entries)
        assert "Tëst, Clinician accepted the model's result." in report_text(report)
        assert len(clinic.pacs.kind("SEG")) == 3, "unchanged SEGs are not sent again"

        uceis = {"uceis_vascular": 1, "uceis_bleeding": 1, "uceis_ulcers": 2}
        segments = {"mayo_right_colon": 0, "mayo_left_colon": 0, "mayo_rectum": 1}
        report = clinic.signed(entries=segments | uceis, comment="Biopsies taken.\nSee <b>histology</b>.")

        assert (report.CompletionFlag, report.VerificationFlag) == ("COMPLETE", "VERIFIED")
        assert report.PreliminaryFlag == "FINAL"
        [observer] = report.VerifyingObserverSequence
        assert (observer.VerifyingObserverName, observer.VerifyingOrganization) == (
            "Tëst^Clinician",
            "Больница 1",
        )
        assert preliminary.SOPInstanceUID in str(report.PredecessorDocumentsSequence[0])
        assert "research use" in report.SeriesDescription
        _, of_clinician, of_model = report.ContentSequence[-1].ContentSequence
        assert {
            ("Clinician's assessment of the AI result", None, "Amended"),
            ("Mayo endoscopic subscore", "71854001", "Mayo 1"),
            ("Mayo endoscopic subscore", "34402009", "Mayo 1"),
            ("Montreal extent", None, "E1, rectum"),
            ("UCEIS", None, 4),
        } <= set(coded(of_clinician))
        assert ("Mayo endoscopic subscore", "71854001", "Mayo 2") in coded(of_model)
        assert "No clinician has verified" not in report_text(report)
        assert_valid(clinic.chart.received[-3:], tmp_path)

        download = clinic.client.get("/api/studies/1/report.pdf").content
        assert clinic.chart.kind("DOC")[-1].EncapsulatedDocument.startswith(download)
        [page] = pdf_pages(download)
        for words in "山田", "Больница 1", "2023-01-02", "UCEIS: 4 of 8", "<b>histology</b>", "research use":
            assert words in page

        clinic.node.run(changed(demo_studies.colonoscopy(), StudyDate="20240102", **patient))
        clinic.node.run(changed(demo_studies.colonoscopy()[:3], **patient | {"IssuerOfPatientID": "SOUTH"}))
        assert clinic.queue() == [3, 2]
        comparison = clinic.client.get("/api/studies/2/earlier").json()
        assert (comparison["study_id"], comparison["is_signed"]) == (1, True)
        assert [list(each.values()) for each in comparison["changes"]] == [
            ["Endoscopic subscore", "Mayo 1", "Mayo 2", "worse"],
            ["Montreal extent", "E1, rectum", "E2, left-sided", "worse"],
            ["UCEIS", "4 of 8", None, None],
        ]
        assert "Worse" in clinic.client.get("/studies/2").text
        assert [clinic.client.get(f"/api/studies/{each}/earlier").json() for each in (1, 3)] == [None, None]
        [month] = clinic.client.get("/api/acceptance").json()
        assert (month["month"], month["accepted"], month["amended"]) == ("2023-01", 0, 1)
        assert "0%" in clinic.client.get("/models").text


def test_a_colposcopist_draws_and_signs_in_the_browser(tmp_path, scopenode):
    with clinic_in(tmp_path, "colposcopy") as clinic, chromium() as browser:
        clinic.node.run(changed(demo_studies.colposcopy(), **PATIENT))
        model_marks = {each["position"]: each for each in clinic.to_sign()["marks"]}
        assert [stroke["erases"] for stroke in model_marks[3]["outline"]] == [False]
        with page_at(browser, clinic.link) as page:
            page.goto("/studies/1/sign")
            expect(page.get_by_role("button", name="Accept and sign")).to_be_visible()
            page.locator("[data-position='3']").click()
            page.wait_for_function(
                "() => document.querySelector('canvas').getContext('2d').getImageData(9, 9, 1, 1).data[3]"
            )
            box = page.locator("canvas").bounding_box()

            def drag(tool, points):
                page.get_by_role("button", name=tool).click()
                for index, (x, y) in enumerate(points):
                    page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
                    if index == 0:
                        page.mouse.down()
                page.mouse.up()

            drag("Cut away", [[0.01, 0.01], [0.99, 0.01], [0.99, 0.99], [0.01, 0.99]])
            drag("Draw outline", SQUARE)
            drag("Biopsy site", [model_marks[3]["sites"][0], [0.2, 0.2]])
            for choice in "Adequate", "Not visible", "Type 1":
                page.get_by_role("button", name=choice, exact=True).click()
            expect(page.locator("output")).to_contain_text("not in type 3")
            for choice in "Type 3", "Grade 2 (major)", "Distinct, opaque white", "Diffuse", "Absent", "Brown":
                page.get_by_role("button", name=choice, exact=True).click()
            page.get_by_role("button", name="5 to 15 mm").click()
            expect(page.get_by_text("Total 4 of 10")).to_be_visible()
            page.get_by_role("button", name="Sign as amended").click()
            expect(page.get_by_text("You have signed study 1")).to_be_visible()
        clinic.node.run()

    words = report_text(clinic.chart.kind("SR")[0])
    assert "IFCPC grade: Grade 2 (major). Swede score: 4 of 10. Images with an outline: 3, 4." in words
    drawn, of_model = sorted(clinic.chart.kind("SEG"), key=lambda each: each.SeriesNumber)
    assert [each.SegmentSequence[0].SegmentAlgorithmType for each in (drawn, of_model)] == [
        "MANUAL",
        "AUTOMATIC",
    ]
    mask = hd.seg.Segmentation.from_dataset(drawn).pixel_array > 0
    assert np.argwhere(mask).mean(axis=0) / mask.shape == pytest.approx([0.2, 0.2], abs=0.01)
    assert mask.mean() == pytest.approx(0.04, abs=0.005)
    assert_valid(clinic.chart.received, tmp_path)

    options = "--out", tmp_path / "data", "--set-aside", 0, "--data-dir", clinic.node.data_dir
    assert scopenode("dataset", "export", "colposcopy", "--labelled-only", *options).exit_code == 0
    with (tmp_path / "data/manifest.csv").open() as file:
        row = next(csv.DictReader(file))
    assert (row["sign_off"], row["signed_grade"], row["signed_swede"]) == ("amended", "major", "4")
    [outlined] = [each for each in read_manifest(tmp_path / "data") if each.region]
    assert lesions_of(outlined).mask.mean() == pytest.approx(0.04, abs=0.005)
    assert json.loads(outlined.region.read_text())["shapes"][-1]["label"] == "biopsy site"


def test_a_rejected_result_leaves_none_of_the_models_marks(clinic):
    clinic.node.run(small_study())
    assert "say why" in clinic.sign(reject=True).text
    report = clinic.signed(reject=True, entries={"mayo": 0})
    assert [each.Modality for each in clinic.chart.received] == ["OT", "DOC", "SR"]
    assert "SCOORD" not in str(report)
    assert "The model's result, which the clinician rejected: Images: 2." in report_text(report)
    assert clinic.node.rows(Report.summary)[-1].summary.startswith(
        "Endoscopic activity: No active inflammation."
    )


def test_only_a_clinician_in_person_signs_and_only_once_what_they_saw(clinic):
    clinic.node.run(small_study())
    clinic.console.add_person("administrator")
    for other in clinic.console.program("clinician"), clinic.console.log_in("administrator"):
        assert other.post("/api/studies/1/sign-off", json={"version": 1}).status_code == 403
    assert clinic.sign(version=7).status_code == 409
    assert [clinic.sign(version=1).status_code for _ in range(2)] == [200, 409]
    clinic.node.run()
    assert "now at version 2" in clinic.sign(version=1).text
    assert len(clinic.node.rows(SignOff.id)) == 1


@pytest.mark.parametrize(
    ("signature", "cause"),
    [
        ({"entries": {"mayo": 4}}, "one of: 0, 1, 2, 3"),
        ({"entries": {"mayo": True}}, "entries"),
        ({"entries": {"swede_size": 1}}, "no item swede_size"),
        ({"entries": {"mayo": 1, "mayo_rectum": 3}}, "worst segment has 3"),
        ({"entries": {"mayo": 2, "activity": "none"}}, "Mayo 1 or more"),
        ({"entries": {"mayo_right_colon": 2, "extent": "E1"}}, "at least E3"),
        ({"entries": {"uceis_bleeding": 1}}, "needs all its items"),
        ({"drawings": [{"position": 1, "outline": [{"points": SQUARE}]}]}, "takes no drawings"),
    ],
)
def test_entries_that_cannot_be_true_are_refused(signature, cause, clinic):
    clinic.node.run(small_study(1))
    refusal = clinic.sign(**signature)
    assert refusal.is_client_error
    assert cause in refusal.text


@pytest.mark.parametrize("before_it_is_written", [False, True])
@pytest.mark.parametrize("change", ["image", "name", "retraction"])
def test_any_later_change_asks_for_a_new_signature(change, before_it_is_written, clinic):
    *images, late = small_study(3)
    clinic.node.run(images)
    clinic.sign().raise_for_status()
    if not before_it_is_written:
        clinic.node.run()
    if change == "retraction":
        clinic.node.act(retraction.retract, spool=clinic.node.spool, reason="wrong")
        clinic.node.run()
        clinic.node.act(actions.route, pipeline="uc")
    elif change == "name":
        clinic.node.run(changed(images, PatientName="Quux^Zebedia"))
        clinic.node.receive(images)  # Not even the return to the signed name revives the signature.
    else:
        clinic.node.receive([late])
    clinic.node.run()

    assert clinic.pacs.kind("SR")[-1].VerificationFlag == "UNVERIFIED"
    verified = [each for each in clinic.chart.kind("SR") if each.VerificationFlag == "VERIFIED"]
    assert len(verified) == (0 if before_it_is_written else 1)
    assert clinic.queue() == [1]


def test_the_signed_version_says_what_was_shown_whichever_model_serves_by_then(clinic):
    clinic.node.run(small_study())
    clinic.node.analyst = Analyst("uc", BUNDLES / "uc")
    report = clinic.signed()
    assert "Images: 2." in report_text(report)
    assert report.ManufacturerModelName == "uc-reference"
    clinic.node.act(actions.retry)
    clinic.node.run()
    assert clinic.node.study().last_version == 2


def test_erasure_removes_a_clinicians_comment(clinic):
    clinic.node.run(small_study())
    clinic.signed(comment="An unmistakable remark")
    erasure.erase(clinic.node.ledger, clinic.node.spool, PATIENT["PatientID"], None, "asked", "test")
    files = [path for path in clinic.node.data_dir.rglob("*") if path.is_file()]
    assert not any(b"unmistakable" in path.read_bytes() for path in files)


def test_new_inputs_that_change_nothing_in_the_report_give_no_new_version(clinic):
    images = small_study()
    clinic.node.run(images)
    clinic.node.image_files()[0].write_bytes(b"damaged")
    clinic.node.act(actions.retry)
    clinic.node.run()
    clinic.node.run(changed(images, DerivationDescription="Sent again by the archive"))
    assert (clinic.node.state(), clinic.node.study().last_version) == ("delivered", 1)


@pytest.mark.parametrize(
    "name", ["Müller^Jörg", "Παπαδόπουλος^Νίκος", "สมชาย", "홍^길동", "قباني^نزار", "முருகன்"]
)
def test_a_pdf_is_one_page_with_the_patient_in_any_script(name, tmp_path):
    pacs = Pacs("PACS", {"results": ["PDF"]})
    node = SteppedNode(tmp_path, pacs)
    node.run(
        small_study(1, SpecificCharacterSet="ISO_IR 192", PatientName=name, TimezoneOffsetFromUTC="+0930")
    )
    [document] = pacs.received
    [page] = pdf_pages(document.EncapsulatedDocument)
    expected = "murukn" if name == "முருகன்" else name.replace("^", "")  # No font here has Tamil.
    assert set(expected) <= set(page)
    assert document.TimezoneOffsetFromUTC == "+0930"


def test_a_long_comment_still_fits_the_page(clinic):
    clinic.node.run(small_study())
    clinic.signed(comment="\n".join(["A line."] * 60))
    [page] = pdf_pages(clinic.chart.kind("DOC")[0].EncapsulatedDocument)
    assert page.count("A line.") == 60


def test_a_report_that_lacks_an_image_cannot_be_signed(clinic):
    clinic.node.run(small_study(2))
    with clinic.node.ledger.write() as session:
        session.execute(delete(ReportedFrame).filter_by(position=2))

    answer = clinic.sign(entries={"mayo": 1})

    assert answer.status_code == 409
    assert "does not cover all its images" in answer.text


def test_a_signature_lapses_if_it_rests_on_a_stain_that_no_reviewer_states(clinic, monkeypatch):
    model = clinic.node.analyst.model
    finding = model.finding
    traits = {"stain": "acetic", "stain_basis": BY_REVIEW}
    monkeypatch.setattr(model, "finding", lambda picture: finding(picture).with_changes(traits=traits))
    clinic.node.run(small_study(1))

    clinic.sign(entries={"mayo": 1}).raise_for_status()
    clinic.node.run()

    assert clinic.chart.received == []
