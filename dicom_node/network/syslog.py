"""This module forwards audit rows as DICOM audit messages (PS3.15 A.5).

They go by syslog over TLS (RFC 5424 and 5425).
"""

import json
import os
import socket
import ssl
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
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
VERDICT_SECONDS = 0.5
"""A repository has this long to turn down the node's certificate before anything is sent."""
UNKNOWN = "unknown"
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
APPLICATION_ROLE = "110150", "DCM", "Application"
LOGIN = "110122", "DCM", "Login"
LOGOUT = "110123", "DCM", "Logout"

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
            send(self.settings, self.repository, b"".join(self._framed(*each) for each in events))
            progress_file.write_text(str(events[-1][0].id))
            report_progress()

    def _framed(self, event: AuditEvent, patient_id: str | None) -> bytes:
        """Return a row as one syslog message, with its length before it."""
        head = f"<{PRIORITY}>1 {event.at} {socket.gethostname()} scopenode - DICOM+RFC3881 - "
        line = head.encode() + tostring(message(event, patient_id, self.settings.ae_title), "utf-8")
        return b"%d %b" % (len(line), line)


def send(settings: Settings, repository: Syslog, messages: bytes) -> None:
    """Send framed messages, or raise PeerError unless the repository has read them all.

    Syslog has no receipts, and a TLS 1.3 client finishes its handshake before the server has judged its
    certificate. So the repository must stay until the node closes, and then close with nothing unread.
    """
    address = f"{repository.host}:{repository.port}"
    remedy = "its host and port"
    try:
        with socket.create_connection((repository.host, repository.port), 10) as plain:
            remedy = "tls.authority, and that it uses TLS"
            with tls.context(settings.tls).wrap_socket(plain, server_hostname=repository.host) as connection:
                remedy = "that it trusts the node's certificate"
                _check_open(connection)
                connection.sendall(messages)
                _close(connection)
    except OSError as error:
        raise PeerError(f"Cannot send to {address} ({cause(error)}). Check {remedy}.") from error


def _check_open(connection: ssl.SSLSocket) -> None:
    connection.settimeout(VERDICT_SECONDS)
    with suppress(TimeoutError):
        if not connection.recv(1):
            raise ConnectionAbortedError(0, "it hangs up after the TLS handshake")
    connection.settimeout(10)


def _close(connection: ssl.SSLSocket) -> None:
    """End a connection. A peer that closes with data unread resets it, which raises an OSError here."""
    with suppress(ssl.SSLEOFError):
        connection.unwrap()
    with suppress(TimeoutError):
        socket.socket.recv(connection, 1)
    if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))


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
    if kind == AUTHENTICATION:
        _code(identification, "EventTypeCode", LOGOUT if event.action == "login.ended" else LOGIN)
    own_type = event.action, "99SCOPENODE", event.action
    _code(identification, "EventTypeCode", TYPES.get(event.action, own_type))

    detail = json.loads(event.detail)
    _add_participants(root, kind, node if event.actor in ("node", "worker") else event.actor, node, detail)
    SubElement(root, "AuditSourceIdentification", AuditSourceID=node)

    # These events must name a study and a patient, even one whom the node never knew or has erased.
    is_of_study = kind in (ACCESSED, TRANSFERRED, DELETED)
    if event.study_uid or is_of_study:
        _object(root, event.study_uid or UNKNOWN, "2", "3", ("110180", "DCM", "Study Instance UID"))
    if patient_id or is_of_study:
        _object(root, patient_id or UNKNOWN, "1", "1", ("2", "RFC-3881", "Patient Number"))
    details = {"detail": event.detail, "hash": event.hash}
    if kind == ALERT:
        details["Alert Description"] = detail.get("reason", event.action)
    if kind in (ALERT, LOG_USED):
        uri = f"scopenode://{socket.gethostname()}/audit#{event.id}"
        row = _object(root, uri, "2", "13", ("12", "RFC-3881", "URI"), "Security Audit Log")
    else:
        row = _object(root, str(event.id), "2", "13", ("row", "99SCOPENODE", "Audit row"))
    for name, value in details.items():
        SubElement(row, "ParticipantObjectDetail", type=name, value=b64encode(value.encode()).decode())
    return root


def _add_participants(root: Element, kind: Code, actor: str, node: str, detail: dict[str, Any]) -> None:
    """Add who acted and who else took part, with the roles and addresses that PS3.15 A.5.3 demands."""
    other = node if kind == APPLICATION else detail.get("destination", node)
    requestor = SubElement(root, "ActiveParticipant", UserID=actor, UserIsRequestor="true")
    responder = requestor
    if other != actor or kind == TRANSFERRED:
        responder = SubElement(root, "ActiveParticipant", UserID=other, UserIsRequestor="false")
    if kind == TRANSFERRED:
        _code(requestor, "RoleIDCode", SOURCE)
        _code(responder, "RoleIDCode", DESTINATION)
    elif kind == APPLICATION:
        _code(responder, "RoleIDCode", APPLICATION_ROLE)
    address = detail.get("address")
    if address or kind == AUTHENTICATION:
        requestor.set("NetworkAccessPointID", address or socket.gethostname())
        requestor.set("NetworkAccessPointTypeCode", "2" if address else "1")  # An IP address, or a name.


def _event_and_action_code(event: AuditEvent) -> tuple[Code, str]:
    for start, codes in EVENTS.items():
        if event.action.startswith(start):
            return codes
    if event.study_uid:
        return ACCESSED, "R" if "viewed" in event.action else "U"
    return APPLICATION, "E"


def _object(
    root: Element, identifier: str, kind: str, role: str, identified_by: Code, name: str = ""
) -> Element:
    element = SubElement(
        root,
        "ParticipantObjectIdentification",
        ParticipantObjectID=identifier,
        ParticipantObjectTypeCode=kind,
        ParticipantObjectTypeCodeRole=role,
    )
    _code(element, "ParticipantObjectIDTypeCode", identified_by)
    SubElement(element, "ParticipantObjectName").text = name or identifier
    return element


def _code(parent: Element, name: str, code: Code) -> None:
    SubElement(parent, name, dict(zip(("csd-code", "codeSystemName", "originalText"), code, strict=True)))
