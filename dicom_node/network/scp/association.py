"""This module runs the acceptor's side of one association (PS3.8 section 9).

It needs a single thread, which sleeps on its socket. pynetdicom's own takes two threads that poll, and three
milliseconds of the interpreter for each message.
"""

import socket
import sys
from contextlib import suppress
from io import BufferedReader

from dicom_node.network import pdus
from dicom_node.network.messages import IS_COMMAND, IS_LAST, ProtocolError
from dicom_node.network.pdus import ASSOCIATE_RQ, IDLE_SECONDS, MAX_PDU_BYTES, PDU_HEADER, VALUE_HEADER
from dicom_node.network.scp.negotiation import Negotiation, negotiate

KEEPALIVE_SECONDS = 120

Rejection = tuple[int, int, int]
"""A rejection holds the result, source and reason of an A-ASSOCIATE-RJ."""


class IncomingAssociation:
    """An incoming association negotiates with one caller and answers it. An OSError means that it is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        # Nagle's algorithm adds 40 ms to each small message.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # This keeps a firewall from forgetting a silent association, and finds a scope that was switched off.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "linux":
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)

    def request(self) -> Negotiation:
        """Read the A-ASSOCIATE-RQ, and work out what the node would accept of it."""
        # With a buffer of one byte nothing is read ahead, which another process may have to read.
        with BufferedReader(self.connection.makefile("rb", 0), 1) as stream:
            kind, body = pdus.read(stream, MAX_PDU_BYTES)
        if kind != ASSOCIATE_RQ:
            raise ProtocolError("it does not ask for an association")
        try:
            return negotiate(PDU_HEADER.pack(kind, len(body)) + body)
        except ProtocolError:
            raise
        except Exception as error:  # pynetdicom has no one error for that.
            raise ProtocolError("its request for an association is malformed") from error

    def reject(self, rejection: Rejection) -> None:
        self._send(pdus.REJECT, bytes([0, *rejection]))

    def accept(self, negotiation: Negotiation) -> None:
        self.connection.settimeout(IDLE_SECONDS)
        self.connection.sendall(negotiation.acceptance)

    def confirm_release(self) -> None:
        self._send(pdus.RELEASED, bytes(4))

    def answer(self, negotiation: Negotiation, context_id: int, command: bytes) -> None:
        """Send a command, in fragments that fit the caller's largest PDU."""
        room = max(negotiation.max_pdu_bytes - VALUE_HEADER.size - 1, 2) & ~1
        for start in range(0, len(command), room):
            control = IS_COMMAND | IS_LAST * (start + room >= len(command))
            fragment = bytes([control]) + command[start : start + room]
            self._send(pdus.DATA, VALUE_HEADER.pack(len(fragment) + 1, context_id) + fragment)

    def abort(self) -> None:
        with suppress(OSError):
            self._send(pdus.ABORT, bytes([0, 0, 2, 0]))  # The source is the provider, and no reason is given.

    def _send(self, kind: int, body: bytes) -> None:
        self.connection.sendall(PDU_HEADER.pack(kind, len(body)) + body)
