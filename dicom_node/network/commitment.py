"""This module implements storage commitment (PS3.4 annex J): a destination confirms that it keeps results."""

import threading
import uuid
import zlib
from collections.abc import Sequence

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom import build_context, evt
from pynetdicom.dimse_messages import N_EVENT_REPORT_RSP
from pynetdicom.events import Event

from dicom_node.imaging.headers import dataset, items, number, text
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import outbox
from dicom_node.ledger.studies.outbox import Refusal
from dicom_node.network.clients.association import associated
from dicom_node.network.clients.base import UnavailableError
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination

PUSH_MODEL = UID("1.2.840.10008.1.20.1")
WELL_KNOWN_INSTANCE = UID("1.2.840.10008.1.20.1.1")
REQUEST_COMMITMENT = 1
CHECKSUM_BITS = 32
LINGER_SECONDS = 0.5
"""The answer may come on the same association while that is open, or later on a new one."""


def request(settings: Settings, ledger: Ledger, peer: Destination, result_ids: Sequence[int]) -> None:
    """Ask a destination to commit to these results, and wait briefly for its report."""
    answered = threading.Event()

    def on_sent(event: Event) -> None:
        if isinstance(event.message, N_EVENT_REPORT_RSP):
            answered.set()

    def on_report(event: Event) -> tuple[int, None]:
        take_report(ledger, peer, event.event_information)
        return 0, None

    handlers = [(evt.EVT_N_EVENT_REPORT, on_report), (evt.EVT_DIMSE_SENT, on_sent)]
    with associated(settings, peer, [build_context(PUSH_MODEL)], handlers) as association:
        if not association.is_established:
            raise UnavailableError("it refuses storage commitment; enable that, or set commitment = false")
        with ledger.write() as session:
            cited = [
                dataset(
                    ReferencedSOPClassUID=each.sop_class_uid, ReferencedSOPInstanceUID=each.sop_instance_uid
                )
                for each in outbox.await_commitment(session, peer, result_ids)
            ]
        if cited:
            action = dataset(TransactionUID=_transaction_uid(peer), ReferencedSOPSequence=cited)
            answer, _ = association.send_n_action(action, REQUEST_COMMITMENT, PUSH_MODEL, WELL_KNOWN_INSTANCE)
            if status := answer.get("Status"):
                reason = f"it refuses the request for storage commitment (status 0x{status:04X})"
                with ledger.write() as session:
                    outbox.note_refused_request(session, peer, result_ids, reason)
            else:
                answered.wait(LINGER_SECONDS)


def reporting_for(destinations: Sequence[Destination], calling: str, report: Dataset) -> Destination | None:
    """Return the destination that a report speaks for. Any machine of its cluster may have sent it."""
    digits = text(report, "TransactionUID").removeprefix("2.25.")
    if len(digits) < 64 and digits.isdecimal():
        for destination in destinations:
            if int(digits) % (1 << CHECKSUM_BITS) == _checksum(destination):
                return destination
    return next((each for each in destinations if each.ae_title == calling), None)


def _transaction_uid(peer: Destination) -> str:
    """Return a random UID whose last bits tell which destination was asked."""
    return f"2.25.{uuid.uuid4().int >> CHECKSUM_BITS << CHECKSUM_BITS | _checksum(peer)}"


def _checksum(peer: Destination) -> int:
    return zlib.crc32(peer.ae_title.encode())


def take_report(ledger: Ledger, peer: Destination, report: Dataset) -> None:
    """Record which results a destination has committed to, and which it has refused."""
    answers: dict[str, Refusal | None] = {}
    for item in items(report, "ReferencedSOPSequence"):
        answers[text(item, "ReferencedSOPInstanceUID")] = None
    for item in items(report, "FailedSOPSequence"):
        reason = f"it does not commit to keeping it (reason 0x{number(item, 'FailureReason'):04X})"
        answers[text(item, "ReferencedSOPInstanceUID")] = Refusal(reason)
    with ledger.write() as session:
        outbox.commit(session, peer, answers)
