"""This module runs the acceptor's side of one association (PS3.8 section 9).

It needs a single thread, which sleeps on its socket. pynetdicom's own takes two threads that poll, and three
milliseconds of the interpreter for each message.
"""

import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader

from dicom_node.network.clients.association import IDLE_SECONDS, MAX_PDU_BYTES, TOLERATED_PDU_BYTES
from dicom_node.network.messages import IS_COMMAND, IS_LAST, Assembler, Message, ProtocolError
from dicom_node.network.pdus import ASSOCIATE_RQ, PDU_HEADER
from dicom_node.network.scp.negotiation import Negotiation, negotiate

# These are the types of PDU (PS3.8 9.3).
REJECT = 3
DATA = 4
RELEASE = 5
RELEASED = 6
ABORT = 7

ITEM_HEADER = struct.Struct(">IB")
KEEPALIVE_SECONDS = 120

Rejection = tuple[int, int, int]
"""A rejection holds the result, source and reason of an A-ASSOCIATE-RJ."""


class IncomingAssociation:
    """An incoming association exchanges PDUs with one caller. An OSError means that the caller is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.stream = BufferedReader(connection.makefile("rb", 0), 1 << 18)
        # Nagle's algorithm adds 40 ms to each small message.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # This keeps a firewall from forgetting a silent association, and finds a scope that was switched off.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "linux":
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)

    def request(self) -> Negotiation:
        """Read the A-ASSOCIATE-RQ, and work out what the node would accept of it."""
        kind, body = self._receive(MAX_PDU_BYTES)
        if kind != ASSOCIATE_RQ:
            raise ProtocolError("it does not ask for an association")
        try:
            return negotiate(PDU_HEADER.pack(kind, len(body)) + body)
        except ProtocolError:
            raise
        except Exception as error:  # pynetdicom has no one error for that.
            raise ProtocolError("its request for an association is malformed") from error

    def reject(self, rejection: Rejection) -> None:
        self._send(REJECT, bytes([0, *rejection]))

    def accept(
        self, negotiation: Negotiation, assembler: Assembler, idle_timeout: float
    ) -> Iterator[Message]:
        """Accept the association, and yield the caller's messages until it releases it."""
        self.connection.settimeout(IDLE_SECONDS)
        self.connection.sendall(negotiation.acceptance)
        while True:
            if not assembler.unfinished:  # Only between messages may a caller be silent for long.
                self.connection.settimeout(idle_timeout)
                self.stream.peek(1)
                self.connection.settimeout(IDLE_SECONDS)
            kind, body = self._receive(TOLERATED_PDU_BYTES)
            if kind != DATA:
                break
            for context_id, fragment in _items(memoryview(body)):
                if context_id not in negotiation.syntaxes:
                    raise ProtocolError("it uses a presentation context that was not accepted")
                if message := assembler.take(context_id, negotiation.syntaxes[context_id], fragment):
                    yield message
        if kind == ABORT:
            raise ConnectionAbortedError
        if kind != RELEASE:
            raise ProtocolError(f"it sent a PDU of type {kind} within an association")
        self._send(RELEASED, bytes(4))

    def answer(self, negotiation: Negotiation, context_id: int, command: bytes) -> None:
        """Send a command, in fragments that fit the caller's largest PDU."""
        room = max(negotiation.max_pdu_bytes - ITEM_HEADER.size - 1, 2) & ~1
        for start in range(0, len(command), room):
            control = IS_COMMAND | IS_LAST * (start + room >= len(command))
            fragment = bytes([control]) + command[start : start + room]
            self._send(DATA, ITEM_HEADER.pack(len(fragment) + 1, context_id) + fragment)

    def abort(self) -> None:
        with suppress(OSError):
            self._send(ABORT, bytes([0, 0, 2, 0]))  # The source is the provider, and no reason is given.

    def close(self) -> None:
        self.stream.close()
        self.connection.close()

    def _send(self, kind: int, body: bytes) -> None:
        self.connection.sendall(PDU_HEADER.pack(kind, len(body)) + body)

    def _receive(self, limit: int) -> tuple[int, bytes]:
        kind, length = PDU_HEADER.unpack(self._read(PDU_HEADER.size))
        if length > limit:
            raise ProtocolError(f"it announces a PDU of {length:,} bytes")
        return kind, self._read(length)

    def _read(self, length: int) -> bytes:
        if len(content := self.stream.read(length)) < length:
            raise ConnectionResetError
        return content


def _items(body: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the context ID and the fragment of each presentation data value in a P-DATA-TF."""
    while body:
        end = 4 + int.from_bytes(body[:4])
        if not ITEM_HEADER.size < end <= len(body):
            raise ProtocolError("an item does not fit its PDU")
        yield body[4], body[ITEM_HEADER.size : end]
        body = body[end:]
