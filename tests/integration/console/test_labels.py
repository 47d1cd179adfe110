"""Reviews, clinical data, and what the devices page makes of them."""

from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from dicom_node.console.api.quality import DeviceMonth
from dicom_node.ledger.studies import clinical
from dicom_node.ledger.tables import Study
from models.findings import Clinical


@pytest.fixture
def reviewer(console):
    return console.program("reviewer")


@pytest.fixture
def label(console, reviewer):
    url = f"/api/studies/{console.studies['colonoscopy']}"
    frames = [{"image_id": frame["image_id"]} for frame in reviewer.get(url).json()["frames"]]
    return lambda *positions, **labels: reviewer.post(
        f"{url}/reviews", json={"frames": [frames[position - 1] for position in positions], "labels": labels}
    )


def test_the_most_uncertain_image_is_offered_until_it_has_a_verdict(reviewer, label):
    def offered():
        return [offer["frame"] for offer in reviewer.get("/api/review").json()]

    queue = offered()
    distances = [abs(frame["measurements"]["uc_probability"] - 0.5) for frame in queue if frame["assessed"]]
    assert (len(queue), distances) == (5, sorted(distances))
    first, second = queue[0]["position"], queue[1]["position"]
    label(first, location="rectum")
    assert offered() == queue
    label(first, unclear=True)
    label(second, mayo=2)
    assert offered() == queue[2:]
    label(second, uc=None, mayo=None)
    assert offered() == queue[1:]


def test_labels_never_contradict_each_other(label):
    steps = [
        {"mayo": 0},
        {"mayo": 3},
        {"uc": True},
        {"uc": False},
        {"uc": None},
        {"unclear": True},
        {"unclear": False},
    ]

    @settings(max_examples=15, suppress_health_check=[HealthCheck.too_slow])
    @given(st.lists(st.sampled_from(steps), min_size=2, max_size=4))
    def check(sequence):
        for labels in sequence:
            review = label(1, **labels).json()[0]["review"]
            assert review.items() >= labels.items()
            assert review["mayo"] is None or review["uc"] == (review["mayo"] > 0)
            assert not review["unclear"] or review["uc"] is None

    check()
    assert "Mayo 1 or more" in label(1, uc=False, mayo=2).text
    assert "no label for stain" in label(1, stain="iodine").text


def test_a_review_is_audited_keeps_the_study_and_counts_for_its_device(console, reviewer, label):
    label(1, 2, 3, 5, uc=False, location="left colon")
    study = reviewer.get(f"/api/studies/{console.studies['colonoscopy']}").json()
    assert (study["state"], study["for_training"], len(study["reports"])) == ("kept", True, 1)
    [event] = console.events("review.entered")
    assert (len(event["frames"]), event["uc"], event["actor"]) == (4, False, "account reviewer-program")
    [month] = [each for each in reviewer.get("/api/devices").json() if each["device"] == "Generated ROOM1"]
    assert [month[name] for name in ["month", "images", "not_assessed", "compared", "agreed"]] == [
        "2024-03",
        5,
        1,
        3,
        2,
    ]
    foreign = {"frames": [{"image_id": study["frames"][0]["image_id"]}], "labels": {"stain": "iodine"}}
    assert (
        reviewer.post(f"/api/studies/{console.studies['colposcopy']}/reviews", json=foreign).status_code
        == 404
    )


@pytest.mark.parametrize(("count", "bad", "marked"), [(5, 5, False), (100, 20, False), (100, 21, True)])
def test_a_device_is_marked_only_on_enough_images(count, bad, marked):
    month = DeviceMonth(
        device="",
        pipeline="uc",
        month="",
        studies=1,
        images=count,
        not_assessed=bad,
        compared=count,
        agreed=count - bad,
    )
    assert month.often_not_assessed is month.often_corrected is marked


def test_histology_reaches_no_model_and_causes_no_report(console, reviewer):
    number, lab = console.studies["colposcopy"], console.program("sender")
    url, identity = f"/api/studies/{number}", {"accession_number": "a7", "patient_id": 200}
    assert lab.post("/api/clinical", json=[identity | {"histology": "CIN 3"}]).json()["changed"] == 1
    assert reviewer.get(url).json()["state"] == "kept"
    answer = lab.post("/api/clinical", json=[identity | {"hpv": "POS", "zone": 2}])
    assert "Studies" not in answer.text
    study = reviewer.get(url).json()
    assert (study["state"], study["clinical"]["histology"]) == ("receiving", "HSIL")
    with console.ledger.read() as session:
        assert clinical.on_file(session, session.get(Study, number)) == Clinical(hpv="positive", zone="2")

    assert "report stands" in reviewer.post(f"{url}/clinical", json={"hpv": "positive", "zone": "2"}).text
    assert reviewer.get(url).json()["clinical"]["histology"] is None
    refused = lab.post("/api/clinical", json=[identity | {"hpv": "neg"}, identity | {"cytology": "odd"}])
    assert "record 2: 'odd' is not understood" in refused.json()["detail"]
    assert reviewer.get(url).json()["clinical"]["hpv"] == "positive"


def test_a_form_for_a_study_without_an_accession_number_reaches_no_other_study(console, reviewer):
    with console.ledger.write() as session:
        twins = [session.get(Study, console.studies[name]) for name in ["colposcopy", "colonoscopy"]]
        for study in twins:
            study.route, study.accession_number, study.patient_id = "colposcopy", "", "1"
    reviewer.post(f"/api/studies/{twins[0].id}/clinical", json={"cytology": "HSIL"}).raise_for_status()
    found = [reviewer.get(f"/api/studies/{study.id}").json()["clinical"]["cytology"] for study in twins]
    assert found == ["HSIL", None]


def test_an_upload_is_taken_whole_or_refused_with_its_cause(console, reviewer):
    def upload(content, name="lab.csv"):
        return reviewer.post("/api/clinical/file", files={"file": (name, content)})

    workbook, saved, swollen = Workbook(), BytesIO(), BytesIO()
    workbook.active.append(["Accession No.", "MRN", "Histology no.", "Histology result"])
    workbook.active.append(["A7", 200, "H-1", "CIN I"])
    workbook.save(saved)
    assert upload(saved.getvalue(), "lab.xlsx").json()["changed"] == 1
    assert (
        reviewer.get(f"/api/studies/{console.studies['colposcopy']}").json()["clinical"]["histology"]
        == "LSIL"
    )
    assert "anew: 1" in upload("\ufeffAccession;Patient ID;HPV\r\nA7;200;neg\r\n".encode()).text
    detail = upload(b"Accession,Patient ID,HPV\nA7,200,maybe\n").json()["detail"]
    assert detail.startswith("lab.csv has bad rows")
    assert "line 2" in detail
    assert "neither UTF-8" in upload(b"\xd0\xcf\x11\xe0", "old.xls").text
    assert upload(b"x" * 2_100_000).status_code == 413
    with ZipFile(swollen, "w", ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(31_000_000))
    assert "too large" in upload(swollen.getvalue(), "lab.xlsx").text
