"""This module is the SCP's server. It lets configured peers store images and report on storage commitment."""

import logging
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from dicom_node.errors import cause, log_bug
from dicom_node.ledger.studies.intake import Origin
from dicom_node.network import commitment, messages, tls
from dicom_node.network.hosts import addresses
from dicom_node.network.ingest import Ingest
from dicom_node.network.messages import Message, ProtocolError
from dicom_node.network.receipts import CANNOT_UNDERSTAND, PROCESSING_FAILURE, SUCCESS
from dicom_node.network.scp.association import IncomingAssociation, Rejection
from dicom_node.network.scp.negotiation import Negotiation
from dicom_node.network.scp.reader import MessageReader
from dicom_node.settings.peers import Destination, Sender

MAX_ASSOCIATIONS = 100
MAX_SILENT_CONNECTIONS = 200
SILENCE_SECONDS = 10
DRAIN_SECONDS = 10

# These rejections come from PS3.8 table 9-21.
CALLING_AE_UNKNOWN = (1, 1, 3)
CALLED_AE_UNKNOWN = (1, 1, 7)
TEMPORARY_CONGESTION = (2, 3, 1)
LOCAL_LIMIT_EXCEEDED = (2, 3, 2)
# This status comes from PS3.7 annex C.
UNRECOGNISED_OPERATION = 0x0211

log = logging.getLogger(__name__)


class RefusedError(Exception):
    """An association is to be rejected. The message gives the reason for the log."""

    def __init__(self, rejection: Rejection, reason: str) -> None:
        super().__init__(reason)
        self.rejection = rejection


class Receiver(ThreadingTCPServer):
    """The receiver listens for DICOM callers. Each connection has a thread, from its TLS handshake on."""

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 2 * MAX_SILENT_CONNECTIONS

    def __init__(
        self,
        ingest: Ingest,
        read: Callable[[MessageReader, socket.socket], Generator[Message]] = MessageReader.messages,
    ) -> None:
        """Bind the port. `read` runs an accepted association's reader, and may do so in another process."""
        self.ingest = ingest
        self.read = read
        self.settings = ingest.settings
        self.tls = tls.context(self.settings.tls, server=True) if self.settings.tls.certificate else None
        self.silent: dict[Any, socket.socket] = {}
        """These connections have not yet asked for an association. The oldest comes first."""
        self.associations: set[IncomingAssociation] = set()
        self.associations_changed = threading.Condition()
        self.address_family = socket.AF_INET6 if ":" in self.settings.host else socket.AF_INET
        super().__init__((self.settings.host, self.settings.port), BaseRequestHandler)

    def start(self) -> None:
        """Start listening, in a thread of its own."""
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()

    def stop(self) -> None:
        """Take no new callers, and give those that are sending some time to finish."""
        self.shutdown()
        self.server_close()
        for connection in list(self.silent.values()):
            _shut_down(connection)
        with self.associations_changed:
            self.associations_changed.wait_for(lambda: not self.associations, DRAIN_SECONDS)
            for association in self.associations:
                _shut_down(association.connection)
            self.associations_changed.wait_for(lambda: not self.associations, 1)

    def process_request(self, request: Any, client_address: Any) -> None:
        """Start a connection's thread, and close the oldest silent connections if there are too many."""
        self.silent[client_address] = request
        for address in list(self.silent)[:-MAX_SILENT_CONNECTIONS]:
            with suppress(KeyError):
                _shut_down(self.silent.pop(address))
        super().process_request(request, client_address)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Serve one connection: its TLS handshake, its request, and then its association."""
        with suppress(OSError), ExitStack() as stack:
            stack.callback(self.silent.pop, client_address, None)
            try:
                request.settimeout(SILENCE_SECONDS)
                if request.recv(1, socket.MSG_PEEK) == tls.HANDSHAKE and self.tls:
                    request = self.tls.wrap_socket(request, server_side=True, do_handshake_on_connect=False)
                    self.silent[client_address] = stack.enter_context(request)
                    request.do_handshake()
                association = IncomingAssociation(request)
                negotiation = association.request()
            except ssl.SSLError as error:
                log.warning("Refused %s: its TLS handshake fails (%s).", client_address[0], error.reason)
            except ProtocolError as error:
                log.warning("Refused %s: %s.", client_address[0], error)
                association.abort()
            else:
                self.silent.pop(client_address, None)
                stack.callback(self._forget, association)
                self._accept_or_reject(association, negotiation, client_address[0])

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Log a bug by its place. The server's own way prints its message, which may hold patient data."""
        if isinstance(error := sys.exception(), Exception):
            log_bug("An association", error)

    def _accept_or_reject(
        self, association: IncomingAssociation, negotiation: Negotiation, address: str
    ) -> None:
        name = f"{negotiation.calling}@{address}"
        encrypted = isinstance(association.connection, ssl.SSLSocket)
        record = partial(self.ingest.record, actor=name, called=negotiation.called)
        try:
            peer = self._authorise(association, negotiation, address, encrypted)
            row = record("association.accepted", tls=encrypted)
        except RefusedError as refusal:
            log.warning("Refused %s: %s.", name, refusal)
            with suppress(SQLAlchemyError):
                record("association.refused", reason=str(refusal))
            association.reject(refusal.rejection)
        except SQLAlchemyError as error:
            log.error("Refused an association, since the database fails: %s", cause(error))
            association.reject(TEMPORARY_CONGESTION)
        else:
            origin = Origin(negotiation.calling, name, negotiation.called, peer.bulk, {"association": row})
            self._serve(association, negotiation, origin)

    def _authorise(
        self, association: IncomingAssociation, negotiation: Negotiation, address: str, encrypted: bool
    ) -> Sender | Destination:
        """Return the configured peer that is calling, and count its association. Otherwise raise
        RefusedError.
        """
        own_titles = [self.settings.ae_title, *self.settings.pipeline_ae_titles]
        peers: list[Sender | Destination] = [*self.settings.dicom_destinations, *self.settings.senders]
        peer = next(
            (
                each
                for each in peers
                if each.ae_title == negotiation.calling and address in addresses(each.host)
            ),
            None,
        )
        if not peer:
            raise RefusedError(
                CALLING_AE_UNKNOWN, "it is not a configured peer. Add it to senders in the settings"
            )
        if peer.tls and not encrypted:
            raise RefusedError(CALLING_AE_UNKNOWN, "it must use TLS, and did not")
        if negotiation.called not in own_titles:
            raise RefusedError(
                CALLED_AE_UNKNOWN, f"it called {negotiation.called}. It must call {' or '.join(own_titles)}"
            )
        with self.associations_changed:
            if len(self.associations) >= MAX_ASSOCIATIONS:
                raise RefusedError(LOCAL_LIMIT_EXCEEDED, f"{MAX_ASSOCIATIONS} associations are open already")
            self.associations.add(association)
        return peer

    def _forget(self, association: IncomingAssociation) -> None:
        with self.associations_changed:
            self.associations.discard(association)
            self.associations_changed.notify_all()

    def _serve(
        self,
        association: IncomingAssociation,
        negotiation: Negotiation,
        origin: Origin,
    ) -> None:
        settings = self.settings
        called = settings.pipeline_ae_titles.get(negotiation.called)
        reader = MessageReader(
            negotiation.syntaxes, self.ingest.spool, settings.rules, called, settings.idle_timeout
        )
        try:
            association.accept(negotiation)
            with closing(self.read(reader, association.connection)) as incoming:
                for message in incoming:
                    if message.operation != messages.C_CANCEL:
                        association.answer(negotiation, message.context_id, self._response(message, origin))
            association.confirm_release()
        except Exception as error:
            association.abort()
            if isinstance(error, ProtocolError):
                log.warning("Broke off an association with %s: %s.", origin.actor, error)
            elif not isinstance(error, OSError):
                log_bug("An association", error)
            with suppress(SQLAlchemyError):
                self.ingest.record("association.aborted", actor=origin.actor, **origin.detail)

    def _response(self, message: Message, origin: Origin) -> bytes:
        match message.operation:
            case messages.C_STORE:
                originator = message.command.get(messages.MOVE_ORIGINATOR, b"").strip(b" \0")
                pulled = originator == self.settings.ae_title.encode()
                if not message.spooled:
                    return message.response(CANNOT_UNDERSTAND, "it has no data set")
                receipt = self.ingest.store(message.spooled, replace(origin, bulk=True) if pulled else origin)
                return message.response(receipt.status, receipt.reason)
            case messages.C_ECHO:
                return message.response(SUCCESS)
            case messages.N_EVENT_REPORT:
                report = message.data_set()
                destination = commitment.reporting_for(self.settings.destinations, origin.name, report)
                if not destination:
                    return message.response(UNRECOGNISED_OPERATION)
                try:
                    commitment.take_report(self.ingest.ledger, destination, report)
                except SQLAlchemyError as error:
                    return message.response(PROCESSING_FAILURE, cause(error))
                return message.response(SUCCESS)
        return message.response(UNRECOGNISED_OPERATION)


def _shut_down(connection: socket.socket) -> None:
    """Shut a connection down from another thread, which also frees the thread that waits on it."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
