"""An order's indication counts, before or after the images."""

from dicom_node.imaging.indication import other_colitis
from dicom_node.ledger.studies import actions, erasure, orders, retention
from dicom_node.ledger.tables import AppliedMessage, Order, Study
from tests.support.hl7_peers import message, orm, pid, tell
from tests.support.stepped import small_study
from tests.support.studies import report_text

COLITIS = {"when": {"RequestAttributesSequence": "colitis"}, "pipeline": "uc"}


def others(pipeline):
    return {"when": {"Modality": ["ES", "XC"]}, "pipeline": pipeline}


def colonoscopy(accession="A1001"):
    images = small_study(1, AccessionNumber=accession, StudyDescription="Colonoscopy")
    images[0].pop("RequestAttributesSequence", None)
    return images


def indication(node):
    with node.ledger.read() as session:
        return orders.indication_of(session, session.get(Study, 1))


def test_a_late_order_releases_a_study_and_its_cancellation_holds_it(node, pacs):
    node.start(pacs, rules=[COLITIS, others("hold")])
    node.run(colonoscopy())
    tell(node, orm("K51.9^^I10", patient="ID-112233"))
    tell(node, orm("^No history of colitis", at="20260301110000"))
    assert node.state() == "held"
    tell(node, orm("K51.9^^I10", control="XO"))
    node.run()
    assert (node.state(), len(pacs.kind("SR"))) == ("delivered", 1)
    tell(node, message("ORM^O01", pid(), "ORC|CA|P1", at="20260302"))
    tell(node, orm("K51.9^^I10"))
    assert (node.state(), indication(node)) == ("held", "")
    node.act(actions.route, pipeline="uc")
    tell(node, orm("^Polyps", at="20260303"))
    assert node.state() == "receiving"


def test_an_early_order_keeps_an_image_that_would_be_ignored(node, pacs):
    node.start(pacs, rules=[COLITIS, others("ignore")])
    reason = "DG1|1||K51.0^Pancolitis^I10"
    tell(node, message("OMI^O23^OMI_O23", pid(), "ORC|NW|P1", "OBR|1|P1||COL", reason, "IPC|A1001^RIS"))
    node.receive(colonoscopy() + colonoscopy("A1002"))
    assert node.rows(Study.accession_number, Study.route) == [("A1001", "uc")]


def test_another_colitis_is_read_from_an_order(node):
    node.receive(colonoscopy())
    tell(node, orm("K50.1^^I10"))
    tell(node, orm("^Follow-up", control="SC", at="20260302"))
    tell(node, orm(control="XO", at="20260302"))
    assert other_colitis([], indication(node)) == "Crohn's disease"
    tell(node, orm("^Crohn's disease excluded", control="XO", at="20260303"))
    assert other_colitis([], indication(node)) is None


def test_a_late_order_for_crohns_disease_gives_a_new_report(node, pacs):
    node.run(colonoscopy())
    tell(node, orm("K50.1^^I10"))
    node.run()
    assert "Crohn's disease" in report_text(pacs.kind("SR")[1])


def test_orders_expire_and_are_erased(node):
    node.receive(colonoscopy())
    tell(node, orm("^Colitis"))
    tell(node, orm("^Colitis", patient="ID-2"))
    node.pass_days(91)
    retention.expire_orders(node.ledger, node.settings)
    assert (node.rows(Order.patient_id), node.rows(AppliedMessage.sha256)) == ([("ID-778899",)], [])
    tell(node, orm("^Colitis", patient="ID-3"))
    for patient in "ID-778899", "ID-3":
        erasure.erase(node.ledger, node.spool, patient, None, "Asked for", "test")
    assert node.rows(Order.id) == []
