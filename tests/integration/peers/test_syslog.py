"""The audit log reaches rsyslog, in messages with the fields that PS3.15 A.5.3 demands."""

from xml.etree import ElementTree

import pytest

from dicom_node.ledger.tables import AuditEvent
from dicom_node.network.syslog import Forwarder, message
from dicom_node.periodic import PeerError
from tests.support import servers
from tests.support.certificates import authority, certificate
from tests.support.programs import wait_for
from tests.support.stepped import SteppedNode


def test_rows_count_as_forwarded_only_once_rsyslog_takes_our_certificate(tmp_path, scopenode, monkeypatch):
    signer = authority(tmp_path)
    stranger = certificate("stranger", authority(tmp_path, "other")) | {"authority": str(signer)}
    with servers.rsyslog(tmp_path, certificate("repository", signer)) as (port, messages):
        syslog = {"host": "localhost", "port": port}
        node = SteppedNode(tmp_path / "node", syslog=syslog, tls=stranger)
        with pytest.raises(PeerError, match="trusts the node's certificate"):
            Forwarder(node.settings, node.settings.syslog, node.ledger)()
        assert not (node.data_dir / "audit-forwarded.txt").exists()
        monkeypatch.setenv("SCOPENODE_SYSLOG", node.settings.syslog.model_dump_json())
        monkeypatch.setenv("SCOPENODE_TLS", node.settings.tls.model_dump_json())
        checked = scopenode("doctor", "--no-inference", "--data-dir", node.data_dir)
        assert "FAIL  Audit repository" in checked.stdout

        node.start(syslog=syslog, tls=certificate("node", signer))
        Forwarder(node.settings, node.settings.syslog, node.ledger)()
        rows = len(node.rows(AuditEvent.id))
        wait_for(lambda: messages.read_text().count("\n") == rows)
    assert {ElementTree.fromstring(line).tag for line in messages.read_text().splitlines()} == {
        "AuditMessage"
    }


STUDY = "*/ParticipantObjectIDTypeCode[@csd-code='110180']"
PATIENT = "*[@ParticipantObjectTypeCode='1'][@ParticipantObjectTypeCodeRole='1']"
URI = "*[@ParticipantObjectTypeCodeRole='13']/ParticipantObjectIDTypeCode[@csd-code='12']"
ADDRESS = "ActiveParticipant[@NetworkAccessPointID][@NetworkAccessPointTypeCode]"


def code(name, value):
    return f"*/{name}[@csd-code='{value}']"


@pytest.mark.parametrize(
    ("action", "event_id", "fields"),
    [
        ("node.started", 110100, [code("EventTypeCode", 110120), code("RoleIDCode", 110150)]),
        ("audit.exported", 110101, [URI]),
        ("image.damaged", 110103, [STUDY, PATIENT]),
        ("image.refused", 110104, [STUDY, PATIENT, code("RoleIDCode", 110153), code("RoleIDCode", 110152)]),
        ("study.erased", 110105, [STUDY, PATIENT]),
        (
            "association.refused",
            110113,
            [code("EventTypeCode", 110126), URI, "*/*[@type='Alert Description']"],
        ),
        ("login.failed", 110114, [code("EventTypeCode", 110122), ADDRESS]),
        ("login.ended", 110114, [code("EventTypeCode", 110123), ADDRESS]),
    ],
)
def test_each_kind_of_message_has_its_mandatory_fields(action, event_id, fields):
    row = AuditEvent(id=1, at="2026-03-01T12:00:00+00:00", action=action, actor="node", detail="{}", hash="0")
    root = message(row, None, "SCOPENODE")
    assert [field for field in [code("EventID", event_id), *fields] if root.find(field) is None] == []
    assert len(root.findall("ActiveParticipant[@UserIsRequestor='true']")) == 1
