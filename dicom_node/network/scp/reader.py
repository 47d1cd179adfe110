"""This module reads the messages of an accepted association, and writes their images to the spool."""

import socket
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from io import BufferedReader

from pydicom.uid import UID

from dicom_node.ledger.spool import Spool
from dicom_node.network import pdus
from dicom_node.network.messages import Assembler, Message, ProtocolError
from dicom_node.network.pdus import IDLE_SECONDS, TOLERATED_PDU_BYTES
from dicom_node.settings import Rule
from models.plugins import PipelineName

BUFFER_BYTES = 1 << 18


@dataclass(frozen=True)
class MessageReader:
    """A message reader holds all that reading one association needs, so it can go to another process."""

    syntaxes: dict[int, UID]
    """This maps the ID of each accepted presentation context to its transfer syntax."""
    spool: Spool
    rules: Sequence[Rule]
    called: PipelineName | None
    """The called AE title stands for this pipeline, if for any."""
    idle_timeout: float

    def messages(self, connection: socket.socket) -> Generator[Message]:
        """Yield the caller's messages until it asks for a release. An OSError means that it is gone."""
        with (
            BufferedReader(connection.makefile("rb", 0), BUFFER_BYTES) as stream,
            closing(Assembler(self.spool, self.rules)) as assembler,
        ):
            while True:
                if not assembler.unfinished:  # Only between messages may a caller be silent for long.
                    connection.settimeout(self.idle_timeout)
                    stream.peek(1)
                    connection.settimeout(IDLE_SECONDS)
                kind, body = pdus.read(stream, TOLERATED_PDU_BYTES)
                if kind != pdus.DATA:
                    break
                for context_id, fragment in _items(memoryview(body)):
                    if context_id not in self.syntaxes:
                        raise ProtocolError("it uses a presentation context that was not accepted")
                    if message := assembler.take(context_id, self.syntaxes[context_id], fragment):
                        message.finish(self.called)
                        yield message
        if kind == pdus.ABORT:
            raise ConnectionAbortedError
        if kind != pdus.RELEASE:
            raise ProtocolError(f"it sent a PDU of type {kind} within an association")


def _items(body: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the context ID and the fragment of each presentation data value in a P-DATA-TF."""
    while body:
        end = 4 + int.from_bytes(body[:4])
        if not pdus.VALUE_HEADER.size < end <= len(body):
            raise ProtocolError("an item does not fit its PDU")
        yield body[4], body[pdus.VALUE_HEADER.size : end]
        body = body[end:]
