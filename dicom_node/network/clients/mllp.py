"""This module sends reports to an HL7 destination, each over a connection of its own."""

import asyncio
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from hl7.mllp import open_hl7_connection
from hl7.mllp.streams import START_BLOCK
from pydicom import dcmread

from dicom_node.errors import cause
from dicom_node.ledger.studies import outbox
from dicom_node.ledger.studies.outbox import Answer, Refusal
from dicom_node.ledger.tables import Result
from dicom_node.network import tls
from dicom_node.network.clients.base import Client, NotTakenError, Store, UnavailableError
from dicom_node.network.hl7 import report
from dicom_node.network.hl7.message import END, Condition, MessageError, read

CONNECT_SECONDS = 10
ANSWER_SECONDS = 60
TRANSIENT = {str(Condition.APPLICATION_RECORD_LOCKED.value), str(Condition.APPLICATION_INTERNAL_ERROR.value)}


class Hl7Client(Client):
    """An HL7 client sends each SR as an ORU^R01. Its peer has no studies, and answers no queries."""

    def echo(self) -> None:
        """Only connect, since HL7 has no message that every receiver takes without effect."""
        with self._connect() as connection:
            asyncio.run(self._exchange(connection, None))

    @contextmanager
    def storing(self, results: Sequence[Result]) -> Iterator[Store]:
        # Some receivers hang up after each message, and a late answer must not be taken for the next one's.
        with self._connect() as first:
            unused = [first]

            def store(result: Result) -> Answer:
                message = self._message(result)
                with unused.pop() if unused else self._connect() as connection:
                    answer = asyncio.run(self._exchange(connection, message))
                return _read_answer(answer, report.control_id(result.sop_instance_uid))

            yield store

    def find(self, **keys: str) -> NoReturn:
        raise UnavailableError("it speaks HL7, and has no studies")

    def search(self, *_: object, **__: object) -> NoReturn:
        self.find()

    def retrieve(self, *_: object, **__: object) -> NoReturn:
        self.find()

    def _message(self, result: Result) -> bytes:
        spool = self.settings.spool
        enclosed = outbox.enclosure(self.peer, result)
        return report.observation_result(
            dcmread(spool / result.path),
            dcmread(spool / enclosed.path).EncapsulatedDocument.rstrip(b"\0") if enclosed else None,
            _status(result),
            is_research=not (result.is_notice or result.report.validated),
            sender=self.settings.ae_title,
            receiver=self.peer.ae_title,
        )

    def _connect(self) -> socket.socket:
        try:
            return socket.create_connection((self.peer.host, self.peer.port or 0), CONNECT_SECONDS)
        except OSError as error:
            raise NotTakenError(f"it cannot be reached ({cause(error)}); check its host and port") from error

    async def _exchange(self, connection: socket.socket, message: bytes | None) -> bytes:
        """Shake hands if TLS is set, send the message if there is one, and return the answer."""
        secure = {}
        if self.peer.tls:
            secure = {"ssl": tls.context(self.settings.tls), "server_hostname": self.peer.host}
        try:
            reader, writer = await asyncio.wait_for(
                open_hl7_connection(sock=connection, **secure), CONNECT_SECONDS
            )
        except OSError as error:
            reason = error.reason if isinstance(error, ssl.SSLError) else cause(error)
            raise NotTakenError(f"its TLS handshake fails ({reason}); check both certificates") from error
        try:
            if message is None:
                return b""
            async with asyncio.timeout(ANSWER_SECONDS):
                writer.writeblock(message)
                await writer.drain()
                block: bytes = await reader.readuntil(END)
            return block.removesuffix(END).rpartition(START_BLOCK)[2]
        except TimeoutError as error:
            raise UnavailableError(f"it did not acknowledge a message within {ANSWER_SECONDS} s") from error
        except (OSError, EOFError, asyncio.LimitOverrunError) as error:
            raise UnavailableError("it broke off without an acknowledgement") from error
        finally:
            writer.transport.abort()


def _status(result: Result) -> report.Status:
    """Return a report's status. Only a signed one is final, and one that follows a signed one corrects it."""
    own = result.report
    if result.is_notice:
        return "withdrawn"
    if not own.sign_off_id:
        return "preliminary"
    follows_final = any(each.sign_off_id and each.version < own.version for each in own.study.reports)
    return "corrected" if follows_final else "final"


def _read_answer(block: bytes, control_id: str) -> Answer:
    """Return what an acknowledgement means. Its text is not kept, since it may name the patient."""
    try:
        answer = read(block)
        codes = [each.text(1) for each in answer.named("MSA") if each.raw(2) == control_id]
        conditions = [each.text(3) for each in answer.named("ERR")]
    except MessageError as error:
        raise UnavailableError(f"its answer is no acknowledgement: {error}") from error
    if codes in (["AA"], ["CA"]):
        return None
    if codes not in (["AE"], ["AR"], ["CE"], ["CR"]):
        raise UnavailableError("its answer does not acknowledge the message that was sent")
    condition = next((each for each in conditions if each.isdecimal() and len(each) <= 3), "")
    reason = f"acknowledgement {codes[0]}" + (f" (error {condition})" if condition else "")
    return Refusal(reason, transient=codes == ["AR"] and condition in TRANSIENT)
