"""The hospital's corrections and merges go through the identity rules."""

import pytest

from dicom_node.errors import UserError
from dicom_node.ledger.studies import actions, erasure, retraction
from dicom_node.ledger.tables import AppliedMessage, AuditEvent, ClinicalRecord, Merge, Order, Study
from dicom_node.network.merge_confirmation import MergeConfirmation
from tests.support.hl7_peers import HER, a08, a40, message, obx, orm, oru, pid, tell
from tests.support.stepped import changed, small_study

NEW = "ID-NEW^^^NORTH^MR"


@pytest.fixture
def images(node):
    node.run(images := small_study(1))
    return images


def filed(pacs):
    return [(each.PatientID, str(each.PatientName)) for each in pacs.kind("SR")]


def test_a_correction_gives_a_new_version_once_and_in_order(node, pacs, images):
    tell(node, a08(name="QUUX^Zebedee^Middle", born="19700131083000", sex="U"))
    assert node.state() == "delivered"
    correction = a08(name=r"Müller\T\Söhne^Zebedee^^Jr^Dr", at="20260302", charset="8859/1")
    for text in correction, a08(name="Older^Zebedee"), correction:
        tell(node, text, encoding="latin-1")
        node.run(images)
    assert filed(pacs)[1:] == [("ID-778899", "Müller&Söhne^Zebedee^^Dr^Jr")]


def test_two_changes_hold_the_study_until_they_are_taken_back_or_a_person_decides(node, pacs):
    node.receive(small_study(1))
    node.analyse()
    tell(node, a08(name="Other^Person", born="19800101"))
    node.run()
    assert (node.state(), pacs.received) == ("held", [])
    tell(node, a08(name="Quux^Zebedee", born="19700131"))
    node.run()
    assert filed(pacs) == [("ID-778899", "Quux^Zebedee")]
    tell(node, a08(name="Other^Person", born="19800101"))
    with pytest.raises(UserError, match="Retract them first"):
        node.act(actions.route, pipeline="uc", keep="corrected")


@pytest.mark.parametrize("confirmation", ["query", "image", "person"])
def test_a_merged_study_waits_until_the_pacs_has_the_surviving_id(node, pacs, images, confirmation):
    tell(node, a40(name="Real^Name"))
    MergeConfirmation(node.ledger, node.clients)()
    node.run(images)
    assert (node.state(), len(filed(pacs))) == ("held", 1)
    with pytest.raises(UserError, match="Check which one the PACS has"):
        node.act(actions.route, pipeline="uc")

    merged = changed(images, PatientID="ID-NEW", PatientName="Real^Name")
    pacs.received.clear()
    if confirmation == "query":
        pacs.patients[images[0].StudyInstanceUID] = merged[0]
        MergeConfirmation(node.ledger, node.clients)()
    elif confirmation == "image":
        node.receive(merged)
    else:
        node.act(actions.route, pipeline="uc", keep="corrected")
    node.run()
    node.run(merged)
    assert (node.state(), filed(pacs)) == ("delivered", [("ID-NEW", "Real^Name")])
    node.run(images)
    assert node.state() == "held"


def test_a_withdrawal_after_a_merge_is_filed_under_the_surviving_id(node, pacs, images):
    tell(node, a40())
    node.act(actions.route, pipeline="uc", keep="corrected")
    node.act(retraction.retract, spool=node.spool, reason="Wrong")
    node.run()
    assert [patient_id for patient_id, _ in filed(pacs)] == ["ID-778899", "ID-NEW"]


def test_merges_in_a_chain_repeated_and_reversed(node, images):
    first = a40()
    tell(node, first)
    tell(node, a40(NEW, HER, at="20260101"))
    assert node.state() == "held"
    tell(node, a40(NEW, HER, at="20260302"))
    tell(node, first)
    assert (node.state(), node.rows(Merge.former_id)) == ("receiving", [("ID-NEW",)])
    tell(node, a40(HER, "ID-LAST^^^NORTH", at="20260303"))
    assert node.rows(Merge.surviving_id) == [("ID-LAST",), ("ID-LAST",)]
    assert "merged into another patient before" in tell(node, a40(HER, "ID-ELSE^^^NORTH"), "AE")


def test_unknown_patients_and_other_events_are_not_kept(node, images):
    rows = node.rows(AuditEvent.id)
    tell(node, a08("ID-778899^^^SOUTH", name="Other^Person"))
    tell(node, a08("778899", name="Other^Person"))
    tell(node, a40("X1", "X2"))
    tell(node, message("ADT^A01", pid(name="Other^Person")))
    assert (node.rows(AuditEvent.id), node.rows(Merge.id), node.rows(AppliedMessage.sha256)) == (rows, [], [])


@pytest.mark.parametrize("patient_id", ["ID-778899", "ID-NEW"])
@pytest.mark.parametrize("is_confirmed", [False, True])
def test_either_id_erases_a_merged_patient(node, images, patient_id, is_confirmed):
    for text in orm("^Colitis"), oru(obx("10524-7", "LSIL")), a40():
        tell(node, text)
    if is_confirmed:
        node.act(actions.route, pipeline="uc", keep="corrected")
    erasure.erase(node.ledger, node.spool, patient_id, None, "Asked for", "test")
    assert [node.rows(table.id) for table in (Study, Order, Merge, ClinicalRecord)] == [[]] * 4
    assert node.files() == []
