"""Results reach a PACS whatever its habits, and one result's trouble holds up no other."""

import threading
from base64 import b64encode
from datetime import timedelta

import pytest
from pynetdicom import build_context, build_role, evt
from sqlalchemy import update

from dicom_node.console.metrics import Metrics
from dicom_node.imaging.headers import dataset
from dicom_node.ledger.studies import outbox, retraction
from dicom_node.ledger.studies.outbox import Refusal
from dicom_node.ledger.tables import Delivery
from dicom_node.network import commitment, delivery
from dicom_node.network.clients.association import CONNECTION_HANDLER, application_entity
from dicom_node.network.clients.connect import probe
from dicom_node.network.scp.server import Receiver
from dicom_node.settings import Settings
from tests.support.mock_peers import dimse_peer, web_peer
from tests.support.programs import free_port
from tests.support.stepped import Pacs, SteppedNode, on_network, small_study
from tests.support.studies import cited

ONLY_SR = {"results": ["SR"]}


def stow_response(sequence, **reason):
    return dataset(**{sequence: [dataset(**reason)]}).to_json_dict()


@pytest.mark.parametrize(("status", "why"), [(0xA778, "under another Patient ID"), (0xA77B, "0xA77B")])
@pytest.mark.parametrize("protocol", ["dimse", "web"])
def test_an_object_that_dcm4chee_refuses_for_good_stops_only_its_study(tmp_path, protocol, status, why):
    refusal = 409, stow_response("FailedSOPSequence", FailureReason=status)
    with (
        dimse_peer((evt.EVT_C_STORE, lambda event: status * (event.dataset.PatientID == "REFUSED"))) as port,
        web_peer(lambda request: refusal if b"REFUSED" in request.body else (200, None)) as url,
    ):
        address = {"url": url} if protocol == "web" else {"port": port}
        node = SteppedNode(tmp_path, on_network(**address, **ONLY_SR))
        node.run([*small_study(1, PatientID="REFUSED"), *small_study(1)])
    assert (node.state(1), node.state(2)) == ("incomplete", "delivered")
    assert why in node.study(1).reason


@pytest.mark.parametrize("protocol", ["dimse", "web"])
def test_results_outlast_a_pacs_that_fails_for_ten_minutes(tmp_path, protocol):
    failures = 8
    answers = [False] + [True] * failures
    with (
        dimse_peer((evt.EVT_C_STORE, lambda _: 0x0110 * answers.pop())) as port,
        web_peer(lambda _: (500 if answers.pop() else 200, None)) as url,
    ):
        address = {"url": url} if protocol == "web" else {"port": port}
        node = SteppedNode(tmp_path, on_network(**address, **ONLY_SR))
        node.run(small_study(1), rounds=failures)
        assert (node.state(), node.rows(Delivery.postponements)) == ("delivering", [(failures,)])
        node.deliver()
    assert (node.state(), node.actions().count("delivery.refused")) == ("delivered", 1)


def test_a_fault_that_lasts_shows_in_the_metrics_and_goes_to_a_person_after_a_day(tmp_path):
    pauses = [outbox.pause(each) for each in range(1, outbox.MAX_POSTPONEMENTS)]
    assert timedelta(hours=23) < sum(pauses, timedelta()) < timedelta(hours=26)
    node = SteppedNode(tmp_path, Pacs("PACS", ONLY_SR, on_store=lambda _: Refusal("no", transient=True)))
    node.run(small_study(1))
    with node.ledger.write() as session:
        session.execute(update(Delivery).values(postponements=outbox.MAX_POSTPONEMENTS - 1))
    gauges = {each.name: each for each in Metrics(node.ledger, node.settings, list).collect()}
    assert gauges["scopenode_outbox_age_seconds"].samples[0].value > 80_000
    node.deliver()
    assert node.state() == "incomplete"


def test_a_result_on_which_the_pacs_stalls_holds_up_no_other_study(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "STALL_SECONDS", 0.2)
    later_has_come = threading.Event()
    stored = []

    def store(event):
        if (patient := event.dataset.PatientID) == "STALLS":
            later_has_come.wait(20)
        stored.append(patient)
        later_has_come.set()
        return 0

    with dimse_peer((evt.EVT_C_STORE, store)) as port:
        node = SteppedNode(tmp_path, on_network(port=port, **ONLY_SR))
        node.run([*small_study(1, PatientID="STALLS"), *small_study(1, PatientID="LATER")])
    assert (stored, node.state(1), node.state(2)) == (["LATER", "STALLS"], "delivered", "delivered")


def test_a_result_on_which_the_pacs_breaks_off_holds_up_no_other_study(tmp_path):
    def store(event):
        if event.dataset.PatientID == "BREAKS":
            event.assoc.abort()
        return 0

    with dimse_peer((evt.EVT_C_STORE, store)) as port:
        node = SteppedNode(tmp_path, on_network(port=port, **ONLY_SR))
        node.run([*small_study(1, PatientID="BREAKS"), *small_study(1)])
    assert (node.state(1), node.state(2)) == ("delivering", "delivered")
    assert "did not answer a C-STORE" in node.study(1).reason


@pytest.mark.parametrize(
    ("answer", "warning"),
    [
        (None, "status 0xB000"),
        ((202, stow_response("ReferencedSOPSequence", WarningReason=0xB006)), "status 0xB006"),
        ((409, stow_response("FailedSOPSequence", FailureReason=45070)), "it had the result already"),
    ],
)
def test_a_warning_counts_as_stored_and_is_audited(tmp_path, answer, warning):
    with dimse_peer((evt.EVT_C_STORE, lambda _: 0xB000)) as port, web_peer(lambda _: answer) as url:
        node = SteppedNode(tmp_path, on_network(**({"url": url} if answer else {"port": port}), **ONLY_SR))
        node.run(small_study(1))
    assert (node.state(), [each["warning"] for each in node.details("delivery.stored")]) == (
        "delivered",
        [warning],
    )


@pytest.mark.parametrize("stores_before_it_breaks_off", [False, True])
def test_rejection_notes_reject_all_that_dcm4chee_got_and_nothing_else(tmp_path, stores_before_it_breaks_off):
    visible = set()

    def store(event):
        result = event.dataset
        if result.Modality == "KO":
            if not cited(result) <= visible:
                return 0xA772
            visible.difference_update(cited(result))
        elif result.Modality != "SEG" or stores_before_it_breaks_off:
            visible.add(result.SOPInstanceUID)
        if result.Modality == "SEG":
            event.assoc.abort()
        return 0

    with dimse_peer((evt.EVT_C_STORE, store)) as port:
        node = SteppedNode(tmp_path, on_network(port=port, iocm=True))
        node.run(small_study(1))
        assert len(visible) == 2 + stores_before_it_breaks_off
        node.act(retraction.retract, spool=node.spool, reason="Wrong")
        node.deliver()
    assert (visible, node.state()) == (set(), "retracted")


@pytest.mark.parametrize(("calling", "status"), [("PACS", 0), ("PACS2", 0x0213)])
def test_a_commitment_report_is_taken_late_and_from_another_machine(tmp_path, monkeypatch, calling, status):
    monkeypatch.setattr(commitment, "LINGER_SECONDS", 0)
    monkeypatch.setattr(outbox, "MAX_REFUSALS", 1)
    requests = []

    def act(event):
        requests.append(event.action_information)
        return status, None

    with dimse_peer((evt.EVT_C_STORE, lambda _: 0), (evt.EVT_N_ACTION, act)) as port:
        pacs = on_network(port=port, commitment=True, **ONLY_SR)
        node = SteppedNode(
            tmp_path, pacs, port=free_port(), senders=[{"ae_title": calling, "host": "127.0.0.2"}]
        )
        node.run(small_study(1))
        assert ("refuses the request for storage commitment" in (node.study().reason or "")) == bool(status)
        node.deliver()
    assert node.state() == "incomplete"
    assert ("status 0x0213" if status else "did not confirm") in node.study().reason

    receiver = Receiver(node.ingest)
    receiver.start()
    association = application_entity(calling).associate(
        *receiver.server_address,
        [build_context(commitment.PUSH_MODEL)],
        "SCOPENODE",
        ext_neg=[build_role(commitment.PUSH_MODEL, scp_role=True)],
        bind_address=("127.0.0.2", 0),
        evt_handlers=[CONNECTION_HANDLER],
    )
    answer, _ = association.send_n_event_report(
        requests[0], 1, commitment.PUSH_MODEL, commitment.WELL_KNOWN_INSTANCE
    )
    association.release()
    receiver.stop()
    assert (answer.Status, node.state()) == (0, "delivered")


def test_client_credentials_renew_a_token_behind_a_proxy(tmp_path):
    tokens = []
    lifetimes = [3600, 3600, 1]

    def proxy(request):
        """It answers in place of the servers, whose ports are closed."""
        if request.target == f"{closed}/token":
            if request.headers["Authorization"] != f"Basic {b64encode(b'node:secret').decode()}":
                return 401, {"error": "invalid_client"}
            assert request.body == b"grant_type=client_credentials&scope=dicom"
            tokens.append(f"token{len(tokens)}")
            return 200, {"access_token": tokens[-1], "token_type": "Bearer", "expires_in": lifetimes.pop()}
        return 200 if request.headers["Authorization"] == f"Bearer {tokens[-1]}" else 401, None

    closed = f"http://127.0.0.1:{free_port()}"
    oauth = {"token_url": f"{closed}/token", "client_id": "node", "client_secret": "secret", "scope": "dicom"}
    with web_peer(proxy) as url:
        pacs = on_network(url=closed, proxy=url, **oauth, **ONLY_SR)
        node = SteppedNode(tmp_path, pacs)
        for _ in range(3):
            node.run(small_study(1))
        assert len(tokens) == 2, "the first expired, and the second was kept"
        tokens[-1] = "revoked"
        node.run(small_study(1))
        wrong = Settings(destinations=[pacs.settings | {"client_secret": "wrong"}])
        assert "'invalid_client'); check client_id" in probe(wrong, wrong.destinations[0])
    assert {node.state(each) for each in range(1, 5)} == {"delivered"}
