"""This module enters one HL7 message in the ledger, whole or not at all, and then answers it."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from dicom_node.errors import UserError, cause, is_outage, log_bug
from dicom_node.ledger import audit, node_status
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import orders, patients
from dicom_node.ledger.tables import AppliedMessage
from dicom_node.network.hl7 import adt, laboratory
from dicom_node.network.hl7.acknowledgement import acknowledgements
from dicom_node.network.hl7.message import (
    Condition,
    Message,
    MessageError,
    RejectedError,
    read,
    read_header,
    standard,
)
from dicom_node.network.hl7.orders import read_orders

TYPES = ("ORU", "ORM", "OMI", "ADT")
MAX_CHANGES = 200
"""A message may hold so many results, orders or patients, since intake waits while they are entered."""

Change = Callable[[Session], bool]
"""A change enters one result, order or patient, and tells whether that was news."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inbox:
    """The inbox takes the messages of all connections."""

    ledger: Ledger
    spool: Spool

    def receive(self, block: bytes, actor: str) -> list[bytes]:
        """Enter a message, and return its acknowledgements once that is committed."""
        try:
            self._enter(block, actor)
        except Exception as error:
            return self.refuse(block, actor, _as_refusal(error))
        return acknowledgements(read_header(block), self.ledger.settings.ae_title, None)

    def refuse(self, block: bytes, actor: str, error: MessageError) -> list[bytes]:
        """Audit the refusal of a message that starts with these bytes, and return its acknowledgements."""
        log.warning("Refused a message from %s: %s.", actor, error)
        with suppress(SQLAlchemyError), self.ledger.write() as session:
            audit.record(session, "hl7.refused", actor=actor, reason=str(error))
        header = standard()
        with suppress(MessageError):
            header = read_header(block)
        return acknowledgements(header, self.ledger.settings.ae_title, error)

    def _enter(self, block: bytes, actor: str) -> None:
        message = read(block, self.ledger.settings.laboratory.encoding or "utf-8")
        _check_header(message)
        changes = list(islice(self._changes(message, actor), MAX_CHANGES + 1))
        if len(changes) > MAX_CHANGES:
            raise MessageError(
                Condition.DATA_TYPE_ERROR, f"it has over {MAX_CHANGES} results, orders or patients"
            )
        if not changes:
            return
        sha256 = hashlib.sha256(block.strip()).hexdigest()
        with self.ledger.write() as session:
            if session.get(AppliedMessage, sha256):
                return
            if changed := sum(change(session) for change in changes):
                session.add(AppliedMessage(sha256=sha256, received=node_status.running_seconds(session)))
                kind = message.header.text(9)
                audit.record(session, "hl7.stored", actor=actor, type=kind, sha256=sha256, changed=changed)

    def _changes(self, message: Message, actor: str) -> Iterable[Change]:
        """Read the changes that a message asks for, one at a time."""
        settings = self.ledger.settings
        issuer = settings.laboratory.issuer
        kind = message.header.text(9)
        event = message.header.text(9, 2) or next((each.text(1) for each in message.named("EVN")), "")
        if kind == "ORU":
            return (
                partial(laboratory.enter, stated=each, laboratory=settings.laboratory, actor=actor)
                for each in laboratory.read_results(message, settings.laboratory)
            )
        if kind in ("ORM", "OMI"):
            return (
                partial(orders.enter, spool=self.spool, settings=settings, update=each, actor=actor)
                for each in read_orders(message, issuer)
            )
        if event in adt.UPDATES:
            return (
                partial(patients.update, change=each, own_issuer=issuer, actor=actor)
                for each in adt.read_updates(message, issuer)
            )
        if event in adt.MERGES:
            return (
                partial(patients.merge, former=former, change=each, own_issuer=issuer, actor=actor)
                for former, each in adt.read_merges(message, issuer)
            )
        return []


def _check_header(message: Message) -> None:
    header = message.header
    if header.text(9) not in TYPES:
        raise RejectedError(Condition.UNSUPPORTED_MESSAGE_TYPE, f"MSH-9 is none of {', '.join(TYPES)}")
    if not header.raw(10):
        raise RejectedError(Condition.REQUIRED_FIELD_MISSING, "MSH-10 has no control ID")
    if header.text(11) in ("T", "D"):
        raise RejectedError(
            Condition.UNSUPPORTED_PROCESSING_ID, "MSH-11 marks it as a test, so it is not used"
        )
    if not header.text(12).startswith("2."):
        raise RejectedError(Condition.UNSUPPORTED_VERSION_ID, "MSH-12 names no version 2")


def _as_refusal(error: Exception) -> MessageError:
    if isinstance(error, MessageError):
        return error
    if isinstance(error, UserError):
        return MessageError(Condition.UNKNOWN_KEY_IDENTIFIER, str(error).rstrip("."))
    if is_outage(error):
        reason = f"the node cannot store it now ({cause(error)}). Send it again"
        return RejectedError(Condition.APPLICATION_RECORD_LOCKED, reason)
    log_bug("Receiving an HL7 message", error)
    return RejectedError(
        Condition.APPLICATION_INTERNAL_ERROR, "the node failed, through no fault of the message"
    )
