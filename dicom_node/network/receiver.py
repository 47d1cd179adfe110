"""The SCP: lets configured peers in, to store images and to report on storage commitment."""

import logging
import socket
import ssl
import threading
import time
from contextlib import suppress
from socketserver import BaseServer
from typing import Any, cast

from pynetdicom import _config, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.transport import ThreadedAssociationServer
from sqlalchemy.exc import SQLAlchemyError

from dicom_node.ledger.database import cause
from dicom_node.ledger.intake import Origin
from dicom_node.network import commitment, dimse, tls
from dicom_node.network.arrival import Reception
from dicom_node.network.dimse_link import VERIFICATION
from dicom_node.network.storage import Storage
from dicom_node.network.waiting import wait_for_work
from dicom_node.peers import Destination, Sender

MAX_ASSOCIATIONS = 100
MAX_SILENT_CONNECTIONS = 200
SILENCE_SECONDS = 10
DRAIN_SECONDS = 10
TLS_HANDSHAKE = b"\x16"

# Result, source and reason of an A-ASSOCIATE-RJ: PS3.8 table 9-21.
Rejection = tuple[int, int, int]
CALLING_AE_UNKNOWN = (1, 1, 3)
CALLED_AE_UNKNOWN = (1, 1, 7)
TEMPORARY_CONGESTION = (2, 3, 1)
LOCAL_LIMIT_EXCEEDED = (2, 3, 2)

log = logging.getLogger(__name__)


class Server(ThreadedAssociationServer):
    """A connection becomes an association only once it speaks, and shakes hands in a thread of its own."""

    daemon_threads = True
    request_queue_size = 2 * MAX_SILENT_CONNECTIONS
    tls: ssl.SSLContext | None = None
    silent: dict[Any, socket.socket]
    """By address, the oldest first. Each counts as silent until it has asked for an association."""

    def process_request(self, request: Any, client_address: Any) -> None:
        self.silent[client_address[:2]] = request
        for address in list(self.silent)[:-MAX_SILENT_CONNECTIONS]:
            with suppress(OSError, KeyError):
                socket.socket.shutdown(self.silent.pop(address), socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(SILENCE_SECONDS)
            if not (first := request.recv(1, socket.MSG_PEEK)):
                raise ConnectionResetError
            if first == TLS_HANDSHAKE and self.tls:
                request = self.tls.wrap_socket(request, server_side=True, do_handshake_on_connect=False)
                self.silent[client_address[:2]] = request
                request.do_handshake()
        except OSError as error:
            if isinstance(error, ssl.SSLError):
                log.warning("Refused %s: its TLS handshake fails (%s).", client_address[0], error.reason)
            self.silent.pop(client_address[:2], None)
            request.close()
        else:
            super().finish_request(request, client_address)

    def service_actions(self) -> None:
        """pynetdicom would collect all garbage here, which stalls intake."""


class Receiver:
    def __init__(self, reception: Reception) -> None:
        self.reception, self.settings = reception, reception.settings
        # A forwarded study may hold objects of any class, and refusing one can fail the whole transfer.
        _config.UNRESTRICTED_STORAGE_SERVICE = True
        self.entity = dimse.application_entity(self.settings.ae_title)
        self.entity.maximum_associations = 10**6  # It counts silent ones too, so the limit is kept here.
        self.entity.add_supported_context(VERIFICATION)
        self.entity.add_supported_context(commitment.PUSH_MODEL, scu_role=False, scp_role=True)
        secured = tls.context(self.settings.tls, server=True) if self.settings.tls.certificate else None
        handlers: list[Any] = [dimse.TUNING, (evt.EVT_REQUESTED, self._on_request)]
        address = self.settings.host, self.settings.port
        self.server = cast(
            Server, self.entity.make_server(address, evt_handlers=handlers, server_class=Server)
        )
        self.server.tls, self.server.silent = secured, {}

    def start(self) -> None:
        threading.Thread(target=self.server.serve_forever, args=[0.1], daemon=True).start()

    def stop(self) -> None:
        """Takes no new callers, and gives those that are sending some time to finish."""
        BaseServer.shutdown(self.server)
        self.server.server_close()
        deadline = time.monotonic() + DRAIN_SECONDS
        for association in self._established():
            association.join(max(deadline - time.monotonic(), 0))
        for association in self.server.active_associations:
            if (connection := association.dul.socket) and connection.socket:
                with suppress(OSError):  # Which also frees a thread that waits within a PDU.
                    socket.socket.shutdown(connection.socket, socket.SHUT_RDWR)

    def _established(self) -> list[Association]:
        return [each for each in self.server.active_associations if each.is_established]

    def _on_request(self, event: Event) -> None:
        association = event.assoc
        self.server.silent.pop((association.requestor.address, association.requestor.port), None)
        rejection: Rejection | None = TEMPORARY_CONGESTION
        try:
            rejection = self._vet(association)
        except SQLAlchemyError as error:
            log.error("Refused an association, since the database fails: %s", cause(error))
        finally:  # pynetdicom swallows a handler's errors and would then accept the caller.
            if rejection:
                association.acse.send_reject(*rejection)
                association.kill()

    def _vet(self, association: Association) -> Rejection | None:
        request, address = cast(A_ASSOCIATE, association.requestor.primitive), association.requestor.address
        calling, called = request.calling_ae_title, request.called_ae_title
        name, own_titles = f"{calling}@{address}", [self.settings.ae_title, *self.settings.pipeline_ae_titles]
        peers: list[Sender | Destination] = [*self.settings.destinations, *self.settings.senders]
        peer = next(
            (each for each in peers if each.ae_title == calling and address in addresses(each.host)), None
        )
        encrypted = association.dul.socket and isinstance(association.dul.socket.socket, ssl.SSLSocket)
        if not peer:
            rejection, reason = (
                CALLING_AE_UNKNOWN,
                "it is not a configured peer. Add it to senders in the settings",
            )
        elif peer.tls and not encrypted:
            rejection, reason = CALLING_AE_UNKNOWN, "it must use TLS, and did not"
        elif called not in own_titles:
            rejection, reason = (
                CALLED_AE_UNKNOWN,
                f"it called {called}. It must call {' or '.join(own_titles)}",
            )
        elif len(self._established()) >= MAX_ASSOCIATIONS:
            rejection, reason = LOCAL_LIMIT_EXCEEDED, f"{MAX_ASSOCIATIONS} associations are open already"
        else:
            row = self.reception.record(
                "association.accepted", actor=name, called=called, tls=bool(encrypted)
            )
            self._serve(association, peer, Origin(name, called, peer.bulk, {"association": row}))
            return None
        log.warning("Refused %s: %s.", name, reason)
        self.reception.record("association.refused", actor=name, called=called, reason=reason)
        return rejection

    def _serve(self, association: Association, peer: Sender | Destination, origin: Origin) -> None:
        def aborted(_: Event) -> None:
            self.reception.record("association.aborted", actor=origin.actor, **origin.detail)

        wait_for_work(association)
        association.bind(evt.EVT_ABORTED, aborted)
        for event, handler in Storage(self.reception, origin).handlers:
            association.bind(event, handler)
        if isinstance(peer, Destination):
            association.bind(evt.EVT_N_EVENT_REPORT, commitment.on_report, [self.reception.ledger, peer])


def addresses(host: str | None) -> set[str]:
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(host, None)} if host else set()
    except socket.gaierror:
        log.warning("Cannot look up the peer %s. Check its name in the settings.", host)
        return set()
    return found | {f"::ffff:{address}" for address in found}
