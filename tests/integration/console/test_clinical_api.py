"""Laboratory results reach the right colposcopy through the API, the command and the ledger's functions."""

import json
from dataclasses import replace
from datetime import date

import pytest
from playwright.sync_api import expect

from dicom_node.clinical.matching import LaboratoryResult, Patient
from dicom_node.clinical.records import Record
from dicom_node.ledger.review import pseudonyms
from dicom_node.ledger.studies import clinical
from dicom_node.ledger.tables import ClinicalRecord, Pseudonym, Study
from tests.support.consoles import MARKUP, Console, chromium, page_at
from tests.support.stepped import SteppedNode, changed, small_study
from tests.support.studies import encoded

HER = {"patient_id": "000123", "sample_date": "2026-02-01"}
RESULT = LaboratoryResult(Patient("000123"), Record(cytology="LSIL"), date(2026, 2, 1), result_id="LAB 1")


def colposcopy(**attributes):
    usual = {"PatientID": "000123", "AccessionNumber": "A1", "StudyDate": "20260301"}
    return small_study(1, BodyPartExamined="CERVIX", StudyDescription="Colposcopy", **usual | attributes)


class Node(SteppedNode):
    def values(self, study_id=1):
        with self.ledger.read() as session:
            return clinical.record_of(session, session.get_one(Study, study_id)).summary

    def enter(self, **changes):
        with self.ledger.write() as session:
            return clinical.enter_result(
                session, replace(RESULT, **changes), self.settings.laboratory, "test"
            )


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "node", rules=[{"when": {"BodyPartExamined": "CERVIX"}, "pipeline": "colposcopy"}])


@pytest.fixture
def served(node):
    node.receive(colposcopy())
    with Console(node.data_dir) as console:
        yield console


@pytest.fixture
def command(node, scopenode, tmp_path):
    def run(*arguments, export=None):
        if export:
            (tmp_path / "lab.csv").write_text(export)
            arguments = "clinical", tmp_path / "lab.csv"
        return scopenode(*arguments, "--data-dir", node.data_dir).output

    return run


def test_a_result_may_come_early_twice_corrected_cancelled_or_late(node):
    assert [node.enter(), node.enter()] == [True, False]
    node.receive(colposcopy())
    assert node.values() == "cytology LSIL"
    assert [node.enter(status="corrected", record=Record(cytology="HSIL")), node.enter()] == [True, False]
    assert node.values() == "cytology HSIL"
    node.enter(status="corrected", patient=Patient("999"))
    assert node.values() == ""
    assert [node.enter(status="cancelled", result_id="LAB 2"), node.enter(result_id="LAB 2")] == [True, False]
    assert (node.values(), node.actions().count("clinical.changed")) == ("", 2)


def test_a_file_corrects_and_cancels_single_tests_of_a_sample(node, command):
    node.receive(colposcopy())
    first = "MRN,Date,HPV,Cytology,Status\n000123,2026-02-01,16,,final\n000123,2026-02-01,,LSIL,final\n"
    command(export=first)
    assert node.values() == "HPV positive (16), cytology LSIL"
    command(export=f"{first}000123,2026-02-01,,HSIL,corrected\n000123,2026-02-01,16,,cancelled")
    assert node.values() == "cytology HSIL"
    command(export="MRN,Date,HPV,Status\n000123,2026-02-01,,cancelled")
    assert node.values() == ""


def test_results_follow_a_corrected_accession_number_and_a_merge(node, command):
    node.receive(images := colposcopy())
    command(export="Accession,MRN,HPV\nA1,123,pos")
    node.receive(changed(images, AccessionNumber="A2"))
    assert (node.study().accession_number, node.values()) == ("A2", "HPV positive")
    node.enter(patient=Patient("OLD", "NORTH"))
    with node.ledger.write() as session:
        merge = session, Patient("OLD", "NORTH"), Patient("000123", "NORTH"), "test"
        assert [clinical.move_patient(*merge), clinical.move_patient(*merge)] == [1, 0]
    assert node.values() == "HPV positive, cytology LSIL"


def test_an_import_gives_an_account_and_waiting_records_can_be_removed(node, command, monkeypatch):
    monkeypatch.setattr(clinical, "PATIENTS_PER_STEP", 1)
    monkeypatch.setattr(clinical, "TRANSACTION_SECONDS", 0)
    monkeypatch.setattr(clinical, "PAUSE_SECONDS", 0)
    node.receive(colposcopy())
    said = command(export="MRN,Date,HPV,Ward\n000123,2026-02-01,neg,\n123,2026-02-02,pos,\n9,2026-02-01,pos,")
    assert "match a study: 1. Waiting for one: 1. Nearly matching, and not used: 1" in said
    assert "line 3: a colposcopy's Patient ID differs only in leading zeros" in said
    assert "Columns not read: 'Ward'" in said
    assert command("audit", "show").count("clinical.imported") == 2  # One for each transaction.
    assert len(command("clinical", "--waiting").splitlines()) == 3
    assert "belong to a study" in command("clinical", "--remove", 1)
    assert "removed: 2" in command("clinical", "--remove-waiting", "--yes")
    assert (node.rows(ClinicalRecord.patient_id), node.values()) == ([("000123",)], "HPV negative")


def test_two_issuers_patients_keep_their_own_pseudonyms_and_records(node, command):
    for issuer in "NORTH", "SOUTH":
        node.receive(colposcopy(IssuerOfPatientID=issuer, AccessionNumber=issuer))
        node.enter(patient=Patient("000123", issuer), result_id=issuer)

    def names(*study_ids):
        with node.ledger.write() as session:
            patients = [pseudonyms.patient_of(session.get_one(Study, each)) for each in study_ids]
            given = pseudonyms.assign(session, dict.fromkeys(patients, ""), 0)
            return [(given[each].pseudonym, given[each].set_aside) for each in patients]

    with node.ledger.write() as session:
        session.add(Pseudonym(patient="123", pseudonym="sn-released", set_aside=True))
    north, south = names(1, 2)
    assert (north, south[0] != north[0], south[1]) == (("sn-released", True), True, True)
    assert names(2, 1) == [south, north]
    command("erase", "--patient", "000123", "--issuer", "NORTH", "--reason", "Asked", "--yes")
    assert (node.rows(Pseudonym.pseudonym), node.rows(ClinicalRecord.issuer)) == ([(south[0],)], [("SOUTH",)])
    assert (names(2), node.values(2)) == ([south], "cytology LSIL")


def test_a_sender_learns_nothing_of_who_has_had_a_colposcopy(served):
    lab = served.program("sender")
    answers = [
        lab.post("/api/clinical", json=[HER | {"patient_id": each, "hpv": "pos"}]).json()
        for each in ["000123", "123", "9"]
    ]
    assert answers[0] == answers[1] == answers[2]
    assert lab.get("/api/clinical/waiting").status_code == 403
    waiting = served.program("administrator").get("/api/clinical/waiting").json()["records"]
    assert {each["patient_id"]: each["nearly_matches"] for each in waiting} == {"123": True, "9": False}


def test_a_form_saves_only_what_was_changed_and_the_page_lists_what_waits(served, node):
    lab = served.program("sender")
    with chromium() as browser, page_at(browser, served.add_person("administrator")) as page:
        page.goto("/studies/1")
        page.get_by_label("Transformation zone").select_option("2")
        lab.post("/api/clinical", json=[HER | {"hpv": "HPV 16", "cytology": "HSIL"}]).raise_for_status()
        page.locator("#clinical").get_by_role("button", name="Save").click()
        expect(page.get_by_text("HPV genotypes: 16")).to_be_visible(timeout=30_000)
        assert node.values() == "HPV positive (16), cytology HSIL, zone 2"

        page.goto("/clinical")
        content = f"MRN,Date,HPV\n{MARKUP},2026-02-01,pos".encode()
        page.get_by_label("File").set_input_files(
            {"name": "a.csv", "mimeType": "text/csv", "buffer": content}
        )
        page.get_by_role("button", name="Import").click()
        expect(page.locator("#account")).to_contain_text("Waiting for one: 1", timeout=30_000)
        expect(page.locator("#waiting tbody")).to_contain_text(MARKUP, timeout=30_000)
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Remove").click()
        expect(page.get_by_text("No record waits.")).to_be_visible(timeout=30_000)


def test_a_persons_entry_stands_until_the_laboratory_says_something_new(node):
    node.receive(colposcopy())
    node.enter()
    node.act(clinical.correct, record=Record(zone="1"))
    node.enter()
    assert node.values() == "zone 1"
    node.enter(status="corrected", record=Record(cytology="HSIL"))
    assert node.values() == "cytology HSIL, zone 1"


def test_analyze_matches_as_the_node_does(scopenode, tmp_path):
    (tmp_path / "a.dcm").write_bytes(encoded(colposcopy()[0]))
    (tmp_path / "lab.csv").write_text("MRN,Accession,Collected,HPV,Pap\n000123,LAB-7,2026-02-01,HPV 31,ascus")
    options = "--as", "colposcopy", "--clinical", tmp_path / "lab.csv", "--out", tmp_path / "out"
    assert "match a study: 1" in scopenode("analyze", tmp_path / "a.dcm", *options).output
    [study] = json.loads((tmp_path / "out/findings.json").read_text())["studies"]
    assert study["clinical"] == {"hpv": "positive", "cytology": "ASC-US", "zone": None}
    assert study["hpv_genotypes"] == ["31"]
