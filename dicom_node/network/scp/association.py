"""The acceptor's side of one association (PS3.8 section 9), in a single thread that sleeps on its socket.

pynetdicom's own takes two threads that poll, and three milliseconds of the interpreter for each message.
"""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from dicom_node.network.clients.association import IDLE_SECONDS, MAX_PDU_BYTES, TOLERATED_PDU_BYTES
from dicom_node.network.messages import IS_COMMAND, IS_LAST, Assembler, Message, ProtocolError
from dicom_node.network.scp.negotiation import Terms, negotiate

ASSOCIATE, REJECT, DATA, RELEASE, RELEASED, ABORT = 1, 3, 4, 5, 6, 7
PDU_HEAD, ITEM_HEAD = struct.Struct(">BxI"), struct.Struct(">IB")

Rejection = tuple[int, int, int]
"""Result, source and reason."""


class IncomingAssociation:
    """An OSError means that the caller is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.stream = connection, connection.makefile("rb", 1 << 18)
        # Nagle's algorithm adds 40 ms to each small message.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def request(self) -> Terms:
        kind, body = self._receive(MAX_PDU_BYTES)
        if kind != ASSOCIATE:
            raise ProtocolError("it does not ask for an association")
        try:
            return negotiate(PDU_HEAD.pack(kind, len(body)) + body)
        except Exception as error:  # pynetdicom has no one error for that.
            raise ProtocolError("its request for an association is malformed") from error

    def reject(self, rejection: Rejection) -> None:
        self._send(REJECT, bytes([0, *rejection]))

    def accept(self, terms: Terms, assembler: Assembler) -> Iterator[Message]:
        """The caller's messages, until it releases the association."""
        self.connection.settimeout(IDLE_SECONDS)
        self.connection.sendall(terms.acceptance)
        while (pdu := self._receive(TOLERATED_PDU_BYTES))[0] == DATA:
            for context_id, fragment in _items(memoryview(pdu[1])):
                if context_id not in terms.syntaxes:
                    raise ProtocolError("it uses a presentation context that was not accepted")
                if message := assembler.take(context_id, terms.syntaxes[context_id], fragment):
                    yield message
        if pdu[0] == ABORT:
            raise ConnectionAbortedError
        if pdu[0] != RELEASE:
            raise ProtocolError(f"it sent a PDU of type {pdu[0]} within an association")
        self._send(RELEASED, bytes(4))

    def answer(self, terms: Terms, context_id: int, command: bytes) -> None:
        room = max(terms.max_pdu_bytes - ITEM_HEAD.size - 1, 2) & ~1
        for start in range(0, len(command), room):
            control = IS_COMMAND | IS_LAST * (start + room >= len(command))
            fragment = bytes([control]) + command[start : start + room]
            self._send(DATA, ITEM_HEAD.pack(len(fragment) + 1, context_id) + fragment)

    def abort(self) -> None:
        with suppress(OSError):
            self._send(ABORT, bytes([0, 0, 2, 0]))  # By the service provider, with no reason given.

    def close(self) -> None:
        self.stream.close()
        self.connection.close()

    def _send(self, kind: int, body: bytes) -> None:
        self.connection.sendall(PDU_HEAD.pack(kind, len(body)) + body)

    def _receive(self, limit: int) -> tuple[int, bytes]:
        kind, length = PDU_HEAD.unpack(self._read(PDU_HEAD.size))
        if length > limit:
            raise ProtocolError(f"it announces a PDU of {length:,} bytes")
        return kind, self._read(length)

    def _read(self, length: int) -> bytes:
        if len(content := self.stream.read(length)) < length:
            raise ConnectionResetError
        return content


def _items(body: memoryview) -> Iterator[tuple[int, memoryview]]:
    while body:
        end = 4 + int.from_bytes(body[:4])
        if not ITEM_HEAD.size < end <= len(body):
            raise ProtocolError("an item does not fit its PDU")
        yield body[4], body[ITEM_HEAD.size : end]
        body = body[end:]
