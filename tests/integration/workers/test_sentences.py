"""What a report says about the patient, with the reference bundles."""

import json

import numpy as np
import pytest
from pydicom import dcmread

from dicom_node.imaging.headers import dataset
from dicom_node.ledger.review import reviews
from dicom_node.ledger.studies import findings
from dicom_node.ledger.tables import Report, Study
from models.plugins import reference_folder
from tests.support.clips import as_clip
from tests.support.stepped import Pacs, SteppedNode
from tests.support.studies import picture, report_text, save, study, uncompressed
from workers.analyst import Analyst


@pytest.fixture
def analyze(scopenode, tmp_path):
    """Returns the study's entry in findings.json, its SR, and how many SEGs it has."""

    def analyze(images):
        save(images, tmp_path / "in")
        assert scopenode("analyze", tmp_path / "in", "--out", tmp_path / "out").exit_code == 0
        [entry] = json.loads((tmp_path / "out/findings.json").read_text())["studies"]
        [report] = map(dcmread, tmp_path.glob("out/*-sr.dcm"))
        return entry, report, sum("-seg" in name for name in entry["results"])

    return analyze


def coded(report):
    items = (each for each in report.ContentSequence[-1].ContentSequence if each.ValueType == "CODE")
    return {
        each.ConceptNameCodeSequence[0].CodeValue: each.ConceptCodeSequence[0].CodeValue for each in items
    }


def stating(**values):
    concepts = {name: [dataset(CodeMeaning=name.replace("_", " "))] for name in values}
    return [
        dataset(ConceptNameCodeSequence=concepts[name], TextValue=value) for name, value in values.items()
    ]


@pytest.mark.parametrize(
    ("positives", "active", "code", "headline"),
    [
        (
            [0, 0, 0, 1, 0, 0, 0, 0],
            False,
            "NOT-ACTIVE",
            "No active inflammation seen, Mayo endoscopic subscore 0.",
        ),
        ([0, 1, 1, 1, 1, 1, 0, 0], True, "ACTIVE", "Active inflammation seen, Mayo endoscopic subscore"),
        ([0] * 14 + [1, 1], None, "INDETERMINATE", "Indeterminate for active inflammation: the last images"),
    ],
)
def test_a_colonoscopy_gets_one_call(analyze, positives, active, code, headline):
    entry, report, _ = analyze(study("uc", list(map(bool, positives))))

    assert entry["summary"].startswith(headline)
    assert entry["uc_active"] is active
    assert (None if entry["mayo"] is None else entry["mayo"] > 0) is active
    mayo = {} if active is None else {"MAYO": f"MAYO-{entry['mayo']}"}
    assert coded(report) == {"ACTIVITY": code, **mayo}


def test_a_video_is_graded_as_its_stills_would_be_however_long_it_rests_on_one(analyze):
    seconds = [(False, 1), (False, 2), (False, 3), *[(True, 4)] * 6, (False, 5), (False, 6), (False, 7)]
    frames = [
        picture("uc", positive, seed).pixels[::2, :628:2].copy()
        for positive, seed in seconds
        for _ in range(25)
    ]

    entry, *_ = analyze([as_clip(study("uc", [False])[0], frames)])

    assert sum(each["uc_probability"] > 0.6 for each in entry["images"]) == 6
    assert entry["uc_active"] is False


def test_a_study_for_crohns_disease_gets_no_claim(analyze):
    entry, report, masks = analyze(study("uc", [True] * 5, AdmittingDiagnosesDescription="K50.1"))

    assert entry["summary"].startswith("Not assessed: the indication names Crohn's disease")
    assert (entry["uc_active"], entry["mayo"], masks, coded(report)) == (None, None, 0, {})
    assert {each["uc_probability"] for each in entry["images"]} == {None}


@pytest.mark.parametrize("cytology", ["ASC-H", "HSIL", "carcinoma", "AGC", "AIS"])
def test_alarming_clinical_data_open_the_report_even_if_nothing_is_assessed(analyze, cytology):
    images = study("colposcopy", [False, False])
    images[0].AcquisitionContextSequence = stating(Cytology=cytology, Transformation_zone="3")
    images[1].AcquisitionContextSequence = stating(Cytology="NILM", Transformation_zone="1")
    for image in images:
        uncompressed(image, np.zeros((200, 300, 3), np.uint8))

    entry, report, _ = analyze(images)

    assert entry["summary"].startswith(f"ALERT: the cytology is {cytology}")
    assert "ALERT: type 3 transformation zone" in report_text(report)
    assert entry["clinical"]["zone"] == 3


def test_a_corrected_stain_leads_to_a_new_report_and_a_confirmed_one_does_not(tmp_path):
    pacs = Pacs("PACS")
    node = SteppedNode(tmp_path / "node", pacs)
    node.analyst = Analyst("colposcopy", reference_folder("colposcopy"))

    def review(position, stain):
        with node.ledger.write() as session:
            reviewed = session.get_one(Study, 1)
            frame = findings.frames(session, reviewed)[position - 1]
            reviews.enter(session, reviewed, [frame], {"stain": stain}, "reviewer")
        node.run()
        return [summary.partition(".")[0] for (summary,) in node.rows(Report.summary)]

    node.run(study("colposcopy", [True, True]))

    first = "Acetowhite area outlined in 1 of 1 acetic-acid image"
    both = "Acetowhite area outlined in 2 of 2 acetic-acid images"
    assert "Image 1 may precede the acetic acid, and was not examined." in node.rows(Report.summary)[0][0]
    assert review(2, "acetic") == [first]
    assert review(1, "acetic") == review(1, "acetic") == [first, both]
    assert review(1, None) == [first, both, first]
    assert (len(pacs.kind("SR")), node.state()) == (3, "delivered")
