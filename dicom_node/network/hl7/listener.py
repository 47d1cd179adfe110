"""This module listens for MLLP connections from the hosts of configured peers."""

import asyncio
import logging
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from hl7.mllp.streams import START_BLOCK, MLLPStreamReader, MLLPStreamWriter
from sqlalchemy.exc import SQLAlchemyError

from dicom_node.errors import log_bug
from dicom_node.network import tls
from dicom_node.network.hl7.inbox import Inbox
from dicom_node.network.hl7.message import END, MAX_BYTES, MAX_HEADER_BYTES, Condition, RejectedError
from dicom_node.network.hosts import addresses
from dicom_node.network.ingest import Ingest
from dicom_node.settings.peers import Destination, Hl7Sender, Sender

MAX_CONNECTIONS = 20
MAX_MESSAGES_PER_SECOND = 200
"""Faster senders wait for their acknowledgements, so that images get their turn at the ledger."""
MAX_REFUSALS_PER_SECOND = 10
"""Refused connections are audited, so they are taken at this rate at most."""
MESSAGE_SECONDS = 60
"""A message must arrive, and its answer be taken, within this time of its first byte."""

log = logging.getLogger(__name__)


class Listener:
    """The listener serves all connections in one thread, and enters one message at a time in another."""

    def __init__(self, ingest: Ingest, server: socket.socket) -> None:
        self.ingest = ingest
        self.settings = ingest.settings
        self.inbox = Inbox(ingest.ledger, ingest.spool)
        self.server = server
        self.tls = tls.context(self.settings.tls, server=True) if self.settings.tls.certificate else None
        self.connections: dict[asyncio.Task[None], float | None] = {}
        """Each connection's task has the time since which it is silent, or None while it is answered."""
        self.turn = asyncio.Lock()
        self.entering = ThreadPoolExecutor(1, "hl7")
        """It is always the same thread, since the allocator keeps each thread's freed memory apart."""
        self.next_turn = 0.0
        self.loop = asyncio.new_event_loop()
        self.stopping = asyncio.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        """Start listening, in a thread of its own."""
        self.server.setblocking(False)
        self.thread.start()

    def stop(self) -> None:
        """Close all connections. A message that is not yet acknowledged will be sent again."""
        self.loop.call_soon_threadsafe(self.stopping.set)
        self.thread.join()
        self.entering.shutdown()

    def _run(self) -> None:
        async def until_stopped() -> None:
            accepting = asyncio.create_task(self._accept())
            await self.stopping.wait()
            accepting.cancel()

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(until_stopped())

    async def _accept(self) -> None:
        while True:
            try:
                connection, (address, *_) = await self.loop.sock_accept(self.server)
            except OSError:  # The caller has gone, or the process is out of files for now.
                await asyncio.sleep(0.1)
                continue
            needs_tls = await asyncio.to_thread(self._needs_tls, address)
            if needs_tls is None:
                connection.close()
                await self._refuse(address, "it is not the host of a configured peer. Add it to hl7_senders")
            elif not self._make_room():
                connection.close()
                await self._refuse(address, f"{MAX_CONNECTIONS} connections are busy already")
            else:
                task = asyncio.create_task(self._serve(connection, address, needs_tls))
                self.connections[task] = time.monotonic()
                task.add_done_callback(lambda done: self.connections.pop(done, None))

    def _needs_tls(self, address: str) -> bool | None:
        """Tell whether a host must use TLS, or return None if it is no peer's. `hl7_senders` comes first."""
        settings = self.settings
        others: list[Destination | Sender | Hl7Sender] = [*settings.destinations, *settings.senders]
        for peers in settings.hl7_senders, others:
            if demands := [peer.tls for peer in peers if address in addresses(peer.host)]:
                return any(demands)
        return None

    def _make_room(self) -> bool:
        """Close the longest silent connection if there are too many, as its sender may have vanished."""
        if len(self.connections) < MAX_CONNECTIONS:
            return True
        silent = {task: since for task, since in self.connections.items() if since is not None}
        if silent:
            longest = min(silent, key=silent.__getitem__)
            del self.connections[longest]
            longest.cancel()
        return bool(silent)

    async def _refuse(self, address: str, reason: str) -> None:
        log.warning("Refused HL7 from %s: %s.", address, reason)
        with suppress(SQLAlchemyError):
            await asyncio.to_thread(self.ingest.record, "hl7.refused", actor=_actor(address), reason=reason)
        await asyncio.sleep(1 / MAX_REFUSALS_PER_SECOND)

    async def _serve(self, connection: socket.socket, address: str, needs_tls: bool) -> None:
        try:
            with closing(connection):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
                is_tls = await self._first_byte(connection) == tls.HANDSHAKE
                if needs_tls and not is_tls:
                    await self._refuse(address, "it must use TLS, and did not")
                    return
                reader = MLLPStreamReader(limit=MAX_BYTES)
                # The transport gets a socket of its own, since it closes that later than this block ends.
                transport, protocol = await self.loop.connect_accepted_socket(
                    lambda: asyncio.StreamReaderProtocol(reader),
                    connection.dup(),
                    ssl=self.tls if is_tls else None,
                )
            try:
                writer = MLLPStreamWriter(transport, protocol, reader, self.loop)
                while True:
                    await self._answer_next(reader, writer, _actor(address))
            finally:
                transport.abort()
        except ssl.SSLError as error:
            log.warning("Refused HL7 from %s: its TLS handshake fails (%s).", address, error.reason)
        except asyncio.LimitOverrunError:
            log.warning("Refused HL7 from %s: it sends no MLLP.", address)
        except OSError, asyncio.IncompleteReadError:  # The sender has hung up, or has been silent too long.
            pass
        except Exception as error:
            log_bug("An HL7 connection", error)

    async def _first_byte(self, connection: socket.socket) -> bytes:
        """Return the first byte without taking it. An engine may connect long before it sends."""
        is_readable = asyncio.Event()
        self.loop.add_reader(connection, is_readable.set)
        try:
            await asyncio.wait_for(is_readable.wait(), self.settings.idle_timeout)
        finally:
            self.loop.remove_reader(connection)
        if not (first := connection.recv(1, socket.MSG_PEEK)):
            raise ConnectionResetError
        return first

    async def _answer_next(self, reader: MLLPStreamReader, writer: MLLPStreamWriter, actor: str) -> None:
        # The library's `readblock` would refuse a line break between messages, and lose a long one's header.
        await asyncio.wait_for(reader.readuntil(START_BLOCK), self.settings.idle_timeout)
        self._note_silence(time.monotonic())
        block, is_whole = await asyncio.wait_for(_read_block(reader), MESSAGE_SECONDS)
        self._note_silence(None)
        writer.transport.pause_reading()  # Each connection then holds one message at most.
        async with self.turn:
            await asyncio.sleep(self.next_turn - time.monotonic())
            self.next_turn = time.monotonic() + 1 / MAX_MESSAGES_PER_SECOND
            if is_whole:
                answers = await self.loop.run_in_executor(self.entering, self.inbox.receive, block, actor)
            else:
                error = RejectedError(Condition.DATA_TYPE_ERROR, f"its size is over {MAX_BYTES // 10**6} MB")
                answers = await self.loop.run_in_executor(
                    self.entering, self.inbox.refuse, block, actor, error
                )
        writer.transport.resume_reading()
        for answer in answers:
            writer.writeblock(answer)
        await asyncio.wait_for(writer.drain(), MESSAGE_SECONDS)
        self._note_silence(time.monotonic())

    def _note_silence(self, since: float | None) -> None:
        if (task := asyncio.current_task()) in self.connections and task:
            self.connections[task] = since


async def _read_block(reader: MLLPStreamReader) -> tuple[bytes, bool]:
    """Read up to a message's end, and tell whether it is within the limit. Otherwise keep its start."""
    start = b""
    while True:
        try:
            block = await reader.readuntil(END)
        except asyncio.LimitOverrunError as overrun:
            skipped = await reader.readexactly(overrun.consumed)
            start = start or skipped[:MAX_HEADER_BYTES]
        else:
            # A sender that has broken a message off starts the next without ending it.
            return (start, False) if start else (block.removesuffix(END).rpartition(START_BLOCK)[2], True)


def _actor(address: str) -> str:
    return f"HL7@{address}"
