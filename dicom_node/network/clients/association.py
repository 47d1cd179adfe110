"""This module opens the associations that the node asks for, and adjusts pynetdicom for them."""

import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from pynetdicom import AE, _config, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.presentation import PresentationContext

from dicom_node import IMPLEMENTATION_UID, IMPLEMENTATION_VERSION
from dicom_node.errors import cause
from dicom_node.network import pdus, tls
from dicom_node.network.clients.base import UnavailableError
from dicom_node.network.pdus import IDLE_SECONDS, MAX_PDU_BYTES, TOLERATED_PDU_BYTES
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination


def application_entity(ae_title: str) -> AE:
    """Return a pynetdicom AE with the node's implementation identity, limits and timeouts."""
    _config.LOG_HANDLER_LEVEL = "none"  # Otherwise every message is described, to a log that is off.
    _config.STORE_SEND_CHUNKED_DATASET = True  # A file is sent as it is, and not parsed first.
    entity = AE(ae_title)
    entity.implementation_class_uid = IMPLEMENTATION_UID
    entity.implementation_version_name = IMPLEMENTATION_VERSION
    entity.maximum_pdu_size = MAX_PDU_BYTES
    entity.connection_timeout = 5
    entity.acse_timeout = 10
    entity.dimse_timeout = 30
    entity.network_timeout = IDLE_SECONDS
    return entity


@contextmanager
def associated(
    settings: Settings,
    peer: Destination,
    contexts: Sequence[PresentationContext],
    handlers: Sequence[Any] = (),
    roles: Sequence[Any] = (),
) -> Iterator[Association]:
    """Open an association with a peer, or raise UnavailableError with the cause.

    If the peer accepts none of the contexts, the association is yielded but is not established.
    """
    tls_arguments = (tls.context(settings.tls), str(peer.host)) if peer.tls else None
    try:
        association = application_entity(settings.ae_title).associate(
            str(peer.host),
            peer.port or 0,
            list(contexts),
            peer.ae_title,
            MAX_PDU_BYTES,
            list(roles),
            tls_args=tls_arguments,
            evt_handlers=[CONNECTION_HANDLER, *handlers],
        )
    except OSError as error:
        raise UnavailableError(f"its host cannot be found ({cause(error)}); check the name") from error
    if association.is_rejected:
        raise UnavailableError(
            f"it rejects the association; check its AE title, and that it knows {settings.ae_title}"
        )
    if not association.is_established and not association.rejected_contexts:
        raise UnavailableError(
            (tls_arguments and _tls_fault(peer, tls_arguments[0]))
            or "it does not answer; check its host and port, and that it is running"
        )
    try:
        yield association
    except BaseException:
        association.abort()
        raise
    association.release()


def _tls_fault(peer: Destination, context: ssl.SSLContext) -> str | None:
    """Find out why TLS fails, by trying the handshake once more. pynetdicom keeps the cause to itself."""
    with suppress(OSError), socket.create_connection((peer.host, peer.port or 0), 5) as connection:
        try:
            context.wrap_socket(connection, server_hostname=peer.host).close()
        except ssl.SSLCertVerificationError as error:
            return f"its certificate is not trusted ({error.verify_message}); check tls.authority"
        except OSError:
            return "the TLS handshake fails; check that it uses TLS, and trusts the node's certificate"
        return "it breaks off after the TLS handshake; check that it trusts the node's certificate"
    return None


def _tune(event: Event) -> None:
    """Replace the methods of a new association that are slow, too strict, or that lose responses."""
    if (connection := event.assoc.dul.socket) and connection.socket:
        # Nagle's algorithm adds 40 ms to each small message.
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.recv = partial(_receive, event.assoc, connection.socket)  # type: ignore[method-assign]
    if event.assoc.is_requestor:
        decode = event.assoc.dul._decode_pdu
        event.assoc.dul._decode_pdu = lambda bytestream: decode(_tolerated(bytestream))  # type: ignore[method-assign]
        # On a busy machine pynetdicom's own loop sometimes takes a response, and drops it. The request then
        # times out. That loop alone asks without blocking, and a requestor has no use for it.
        wait = event.assoc.dimse.get_msg
        event.assoc.dimse.get_msg = lambda block=False: wait(True) if block else (None, None)  # type: ignore[method-assign]


def _tolerated(pdu: bytearray) -> bytearray:
    return bytearray(pdus.cleaned(bytes(pdu))) if pdu[0] == pdus.ASSOCIATE_AC else pdu


def _receive(association: Association, connection: socket.socket, length: int) -> bytearray:
    """Read from a peer in large pieces, within limits.

    pynetdicom reads 4 KB at a time, and as much as a peer announces.
    """
    if length > (TOLERATED_PDU_BYTES if association.is_established else MAX_PDU_BYTES):
        raise ConnectionAbortedError
    # Without a timeout, a peer that stalls within a PDU would hold its thread for ever.
    timeout = association.network_timeout if association.is_established else association.acse_timeout
    if connection.gettimeout() != timeout:
        connection.settimeout(timeout)
    received = bytearray()
    while len(received) < length:
        chunk = connection.recv(min(length - len(received), MAX_PDU_BYTES))
        if not chunk:
            break
        received += chunk
    return received


CONNECTION_HANDLER = (evt.EVT_CONN_OPEN, _tune)
