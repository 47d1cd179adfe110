"""An HL7 destination gets each version of a report from the outbox."""

import base64
from dataclasses import replace

import pytest

from dicom_node.ledger.studies import actions, retraction, sign_offs
from dicom_node.ledger.tables import Account, AuditEvent, Result, Study
from dicom_node.network import tls
from dicom_node.network.clients.connect import probe
from dicom_node.network.reconciliation import reconcile
from dicom_node.settings.peers import Destination, Tls
from models.findings import Grade, Inflammation
from tests.support.certificates import authority, certificate
from tests.support.hl7_peers import chart_server, parsed
from tests.support.programs import free_port
from tests.support.stepped import Pacs, small_study


@pytest.fixture
def chart():
    with chart_server() as chart:
        yield chart


def destination(port, **options):
    return Pacs("CHART", {"hl7": True, "port": port, "origins": ["PACS"]} | options, is_on_network=True)


def sign(node, **entries):
    with node.ledger.write() as session:
        study = session.get(Study, 1)
        account = Account(name="clinician", full_name="Test, Clinician")
        sign_offs.sign(session, study, account, study.last_version, False, entries, "a|b\nMSH|c", [])
    node.run()


def test_a_report_from_preliminary_to_withdrawn(node, pacs, chart):
    node.start(pacs, destination(chart.port))
    summarise = node.analyst.model.summarise
    graded = Inflammation(Grade("active", mayo=2), segments={}, extent=None)
    node.analyst.model.summarise = lambda *given: replace(summarise(*given), inflammation=graded)
    name = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Mü|ler^Z&b^^Dr"}
    node.run(images := small_study(1, AccessionNumber="A1001", **name))
    assert node.state() == "delivered"
    assert parsed(chart.received[0], strict=True).validate()
    assert chart.fields("PID") == [
        ["PID", "1", "", "ID-778899^^^NORTH", "", r"Mü\F\ler^Z\T\b^^^Dr", "", "19700131", "M"]
    ]
    values = [each[5] for each in chart.fields("OBX")]
    assert ("Images: 1." in values[0], values[1].split("^")[1]) == (True, "research use")
    assert images[0].StudyInstanceUID in values
    assert any(each[2] == "CWE" and "Mayo" in each[3] and "2" in each[5] for each in chart.fields("OBX"))

    sign(node)
    assert any(each[5] == r"a\F\b\.br\MSH\F\c" and "Clinician" in each[17] for each in chart.fields("OBX"))
    sign(node, mayo=3)
    node.act(retraction.retract, spool=node.spool, reason="Wrong side")
    node.run()
    requests = [chart.fields("OBR", position)[0] for position in range(len(chart.received))]
    assert [each[25] for each in requests] == ["P", "F", "C", "X"]
    assert len({(each[2], each[3], each[18]) for each in requests}) == 1
    assert ("Wrong side" in chart.fields("OBX")[0][5], chart.fields("OBX")[0][11]) == (True, "W")
    assert node.state() == "retracted"


def test_refusals_are_tried_again_with_the_same_message(node, pacs, chart):
    node.start(pacs, destination(chart.port))
    chart.codes = ["another's", "AR", "AE", "AE", "AE", "AE"]
    node.run(small_study(1), rounds=7)
    assert (node.state(), node.study().reason) == ("incomplete", "SR for CHART: acknowledgement AE")
    assert "Quux" not in str(node.rows(AuditEvent.detail))
    node.act(actions.retry)
    node.run()
    assert (node.state(), len(chart.received), len(set(chart.received))) == ("delivered", 7, 1)


def test_the_pdf_is_enclosed_and_written_again_if_it_is_lost(node, pacs, chart):
    node.start(pacs, destination(chart.port, results=["SR", "PDF"]))
    node.receive(small_study(1))
    node.analyse()
    [path] = (path for kind, path in node.rows(Result.kind, Result.path) if kind == "PDF")
    (node.spool.root / path).unlink()
    node.run(rounds=2)
    [document] = (each[5].split("^") for each in chart.fields("OBX") if each[2] == "ED")
    pdf = base64.b64decode(document[4], validate=True)
    assert (len(chart.received), pdf[:5], pdf.rstrip()[-5:]) == (1, b"%PDF-", b"%%EOF")


@pytest.mark.parametrize("options", [{"allow_research": False}, {"signed_only": True}, {"origins": []}])
def test_the_rules_of_any_destination_hold(node, pacs, chart, options):
    node.start(pacs, destination(chart.port, **({"origins": ["SCOPE"]} | options)))
    node.run(small_study(1), origin="SCOPE")
    assert (node.state(), len(pacs.kind("SR")), chart.received) == ("delivered", 1, [])


def test_it_waits_out_an_outage_and_a_restore_and_speaks_tls(node, pacs, tmp_path):
    node.start(pacs, destination(free_port()))
    node.run(small_study(1), rounds=6)
    assert node.state() == "delivering"
    assert "cannot be reached" in probe(node.settings, node.settings.destinations[1])
    with node.ledger.write() as session:
        session.get(Study, 1).reconciled = False
    assert reconcile(node.ledger, node.clients, 1) is None
    files = certificate("node", authority(tmp_path))
    with chart_server(tls.context(Tls(**files), server=True)) as chart:
        node.start(pacs, destination(chart.port, tls=True), tls=files)
        assert probe(node.settings, node.settings.destinations[1]) is None
        node.run()
    assert (node.state(), len(chart.received)) == ("delivered", 1)


@pytest.mark.parametrize("options", [{"catch_up_days": 1}, {"commitment": True}, {"results": ["SEG"]}])
def test_settings_of_dicom_are_refused(options):
    with pytest.raises(ValueError, match="with hl7"):
        Destination(ae_title="CHART", host="chart", port=2575, hl7=True, **options)
