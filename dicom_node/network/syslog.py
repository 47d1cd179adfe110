"""This module forwards audit rows as DICOM audit messages (PS3.15 A.5).

They go by syslog over TLS (RFC 5424 and 5425).
"""

import json
import socket
import ssl
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from sqlalchemy import select

from dicom_node.errors import cause
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import AuditEvent, Study
from dicom_node.network import tls
from dicom_node.periodic import PeerError, report_progress
from dicom_node.settings import Settings
from dicom_node.settings.peers import Syslog

ROWS_PER_BATCH = 1000
PRIORITY = 85
"""PS3.15 A.6 asks for facility 10 (security) at severity 5 (notice)."""

Code = tuple[str, str, str]
APPLICATION = "110100", "DCM", "Application Activity"
LOG_USED = "110101", "DCM", "Audit Log Used"
ACCESSED = "110103", "DCM", "DICOM Instances Accessed"
TRANSFERRED = "110104", "DCM", "DICOM Instances Transferred"
DELETED = "110105", "DCM", "DICOM Study Deleted"
ALERT = "110113", "DCM", "Security Alert"
AUTHENTICATION = "110114", "DCM", "User Authentication"
SOURCE = "110153", "DCM", "Source Role ID"
DESTINATION = "110152", "DCM", "Destination Role ID"

# The start of a row's action decides its event and action code. Any other row is an access or an activity.
EVENTS = {
    "image.damaged": (ACCESSED, "R"),
    "image.": (TRANSFERRED, "C"),
    "object.": (TRANSFERRED, "C"),
    "delivery.stored": (TRANSFERRED, "R"),
    "delivery.refused": (TRANSFERRED, "R"),
    "study.purged": (DELETED, "D"),
    "study.erased": (DELETED, "D"),
    "association.refused": (ALERT, "E"),
    "login.": (AUTHENTICATION, "E"),
    "audit.": (LOG_USED, "R"),
}
TYPES = {
    "node.started": ("110120", "DCM", "Application Start"),
    "node.stopped": ("110121", "DCM", "Application Stop"),
    "association.refused": ("110126", "DCM", "Node Authentication"),
}


@dataclass(frozen=True)
class Forwarder:
    """A forwarder sends the audit rows that are new since its last run to an audit record repository."""

    settings: Settings
    repository: Syslog
    ledger: Ledger

    def __call__(self) -> None:
        progress_file = self.settings.data_dir / "audit-forwarded.txt"
        while True:
            sent = int(progress_file.read_text() or 0) if progress_file.exists() else 0
            rows = select(AuditEvent, Study.patient_id).outerjoin(
                Study, Study.study_uid == AuditEvent.study_uid
            )
            with self.ledger.read() as session:
                events = session.execute(
                    rows.where(AuditEvent.id > sent).order_by(AuditEvent.id).limit(ROWS_PER_BATCH)
                ).all()
            if not events:
                return
            self._send(b"".join(self._framed(*each) for each in events))
            progress_file.write_text(str(events[-1][0].id))
            report_progress()

    def _send(self, messages: bytes) -> None:
        host = self.repository.host
        port = self.repository.port
        try:
            with (
                socket.create_connection((host, port), 10) as plain,
                tls.context(self.settings.tls).wrap_socket(plain, server_hostname=host) as connection,
            ):
                connection.sendall(messages)
                # Syslog has no receipts. The other side closes in turn once it has read to the end.
                with suppress(ssl.SSLEOFError):
                    connection.unwrap()
        except OSError as error:
            raise PeerError(
                f"Cannot send to {host}:{port} ({cause(error)}). Check syslog and tls."
            ) from error

    def _framed(self, event: AuditEvent, patient_id: str | None) -> bytes:
        """Return a row as one syslog message, with its length before it."""
        head = f"<{PRIORITY}>1 {event.at} {socket.gethostname()} scopenode - DICOM+RFC3881 - "
        line = head.encode() + tostring(message(event, patient_id, self.settings.ae_title), "utf-8")
        return b"%d %b" % (len(line), line)


def message(event: AuditEvent, patient_id: str | None, node: str) -> Element:
    """Build the XML audit message for one row."""
    kind, action = _event_and_action_code(event)
    outcome = "4" if event.action.endswith(("refused", "failed")) else "0"
    root = Element("AuditMessage")
    identification = SubElement(
        root,
        "EventIdentification",
        EventActionCode=action,
        EventDateTime=event.at,
        EventOutcomeIndicator=outcome,
    )
    _code(identification, "EventID", kind)
    _code(
        identification, "EventTypeCode", TYPES.get(event.action, (event.action, "99SCOPENODE", event.action))
    )

    actor = node if event.actor in ("node", "worker") else event.actor
    participants = {actor: SOURCE, json.loads(event.detail).get("destination", node): DESTINATION}
    for user, role in participants.items():
        participant = SubElement(
            root, "ActiveParticipant", UserID=user, UserIsRequestor=str(user == actor).lower()
        )
        if kind == TRANSFERRED:
            _code(participant, "RoleIDCode", role)
    SubElement(root, "AuditSourceIdentification", AuditSourceID=node)

    if event.study_uid:
        _object(root, event.study_uid, "2", "3", ("110180", "DCM", "Study Instance UID"))
    if patient_id:
        _object(root, patient_id, "1", "1", ("2", "RFC-3881", "Patient Number"))
    row = _object(root, str(event.id), "2", "13", ("row", "99SCOPENODE", "Audit row"))
    for name, value in ("detail", event.detail), ("hash", event.hash):
        SubElement(row, "ParticipantObjectDetail", type=name, value=b64encode(value.encode()).decode())
    return root


def _event_and_action_code(event: AuditEvent) -> tuple[Code, str]:
    for start, codes in EVENTS.items():
        if event.action.startswith(start):
            return codes
    if event.study_uid:
        return ACCESSED, "R" if "viewed" in event.action else "U"
    return APPLICATION, "E"


def _object(root: Element, identifier: str, kind: str, role: str, identified_by: Code) -> Element:
    element = SubElement(
        root,
        "ParticipantObjectIdentification",
        ParticipantObjectID=identifier,
        ParticipantObjectTypeCode=kind,
        ParticipantObjectTypeCodeRole=role,
    )
    _code(element, "ParticipantObjectIDTypeCode", identified_by)
    SubElement(element, "ParticipantObjectName").text = identifier
    return element


def _code(parent: Element, name: str, code: Code) -> None:
    SubElement(parent, name, dict(zip(("csd-code", "codeSystemName", "originalText"), code, strict=True)))
