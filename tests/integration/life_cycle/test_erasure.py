"""`scopenode erase` leaves nothing of a patient in any file, and all of everybody else."""

from pathlib import Path

import pytest
from sqlalchemy import text

from dicom_node.ledger.review import pseudonyms, reviews
from dicom_node.ledger.studies import findings
from dicom_node.ledger.tables import ClinicalRecord, Pseudonym, Study
from tests.support.stepped import OTHER_PATIENT, SteppedNode, changed, small_study
from tests.support.studies import encoded

TRACES = [b"778899", b"Quux", b"Zebedee", b"Zachary", b"19700131", b"ACC-5566", b"acc-5566"]
ERASE = "erase", "--patient", "ID-778899", "--reason", "Request 12 by Zebedee Quux", "--yes"


def traces_in(*folders, traces=TRACES):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {
        (path.name, trace)
        for path in files
        for content in [path.read_bytes()]
        for trace in traces
        if trace in content
    }


@pytest.mark.parametrize("database", ["SQLite", "PostgreSQL"])
def test_no_row_file_or_free_page_keeps_the_patient(
    tmp_path, pacs, scopenode, request, database, monkeypatch
):
    url = request.getfixturevalue("postgresql_url") if database == "PostgreSQL" else None
    node = SteppedNode(tmp_path / "node", pacs, database_url=url)
    if url:
        monkeypatch.setenv("SCOPENODE_DATABASE_URL", url)

    def command(*arguments):
        outcome = scopenode(*arguments, "--data-dir", node.data_dir)
        assert outcome.exit_code == 0, outcome.output
        return outcome.stdout

    node.run(images := small_study(AccessionNumber="ACC-5566"))
    node.run(changed(images, PatientName="Quux^Zachary"))
    node.run(small_study())
    node.run(small_study(**OTHER_PATIENT))
    node.run(small_study(**OTHER_PATIENT))
    command("retract", 2, "--reason", "These are not Mr Quux's")
    command("retract", 4, "--reason", "Belongs to ID-778899", "--send-nothing")
    (tmp_path / "lab.csv").write_text("Accession,Patient ID,HPV\nACC-5566,ID-778899,pos\nA2,ID-112233,neg\n")
    command("clinical", tmp_path / "lab.csv")
    with node.ledger.write() as session:
        study = session.get_one(Study, 1)
        reviews.enter(session, study, findings.frames(session, study), {"mayo": 1}, "test")
        pseudonyms.assign(session, {pseudonyms.patient_of(study): ""}, 0)
        if url:
            session.execute(text("ANALYZE"))
    node.spool.store("images/", encoded(images[0])[:-100])  # As a crash leaves it.

    said = command(*ERASE)

    assert "Studies: 2. Clinical records: 1" in said
    assert "stay in PACS" in said
    assert "had not yet reached PACS" in said
    folders = [node.data_dir]
    if url:
        with node.ledger.read() as session:
            session.execute(text("CHECKPOINT"))
            folders.append(Path(session.scalar(text("SHOW data_directory")), "base"))
    assert traces_in(*folders) == set()
    assert traces_in(*folders, traces=[b"Xyzzy"])
    assert (node.rows(Study.id), len(node.rows(ClinicalRecord.patient_id)), node.rows(Pseudonym.patient)) == (
        [(3,), (4,)],
        1,
        [],
    )
    assert "intact" in command("audit", "verify")
    trail = command("audit", "show", "--limit", 1000)
    assert ('reason="Request 12 by […] […]"' in trail, trail.count('reason="[erased]"')) == (True, 2)
    node.ledger.engine.dispose()


def test_it_asks_first_and_names_an_unknown_patient(node, command):
    node.run(small_study())
    assert "Erase Quux^Zebedee for good?" in command(*ERASE[:-1], fails=True)
    assert "no such patient" in command("erase", "--patient", "778899", *ERASE[3:], fails=True)
    assert node.state() == "delivered"


def test_an_id_under_several_issuers_needs_one_named(node, command):
    for issuer in "NORTH", "SOUTH", "":
        node.run(small_study(1, IssuerOfPatientID=issuer))
    assert '"" (none stated), "NORTH", "SOUTH"' in command(*ERASE, fails=True)
    assert "was not erased" in command(*ERASE, "--issuer", "SOUTH")
    command(*ERASE, "--issuer", "")
    assert node.rows(Study.id) == [(1,)]


def test_a_patient_whose_id_differs_in_leading_zeros_keeps_her_laboratory_data(node, command, tmp_path):
    node.run(small_study(1, PatientID="000123", AccessionNumber="A1"))
    node.run(small_study(1, PatientID="123", AccessionNumber="A2"))
    (tmp_path / "lab.csv").write_text("Accession,Patient ID,HPV\nA1,000123,pos\nA2,123,neg\n")
    command("clinical", tmp_path / "lab.csv")
    command("erase", "--patient", "123", *ERASE[3:])
    assert (node.rows(Study.id), node.rows(ClinicalRecord.accession_number)) == ([(1,)], [("A1",)])


def test_a_former_patient_is_erased_from_a_corrected_study_which_goes_on(node, pacs, command):
    *images, late = small_study(3)
    node.run(images)
    node.run(changed(images, **OTHER_PATIENT))
    command("retract", 1, "--reason", "Not Zebedee's")
    command("route", 1, "--as", "uc", "--corrected")
    node.run()

    command(*ERASE)

    assert traces_in(node.data_dir) == set()
    node.run(changed([late], **OTHER_PATIENT))
    assert (node.state(), pacs.descriptions[-1]) == ("delivered", "AI report v4")


def test_another_patients_images_in_a_held_study_are_not_lost(node, pacs, command):
    own, other = small_study()
    node.run([own, *changed([other], **OTHER_PATIENT)])
    command(*ERASE)
    assert (traces_in(node.data_dir), node.state()) == (set(), "held")
    command("route", 1, "--as", "uc")
    node.run()
    assert {each.PatientID for each in pacs.received} == {"ID-112233"}


def test_no_number_or_version_is_used_again_after_an_erasure(node, pacs, command):
    node.run(images := small_study())
    command(*ERASE)
    node.run(images)
    assert (node.rows(Study.id), pacs.descriptions[-1]) == ([(2,)], "AI report v2")


@pytest.mark.parametrize("during", ["analysis", "delivery"])
def test_an_erasure_that_overtakes_the_work_leaves_nothing(node, pacs, command, monkeypatch, during):
    conclude = node.analyst.conclude

    def erase_meanwhile(*arguments):
        concluded = conclude(*arguments)
        command(*ERASE)
        return concluded

    if during == "analysis":
        monkeypatch.setattr(node.analyst, "conclude", erase_meanwhile)
    else:
        pacs.on_store = lambda _: command(*ERASE) and None
    node.run(small_study())
    assert (node.files(), len(pacs.received)) == ([], during == "delivery")
