"""This module watches the ledger for all open screens at once, since other processes change it."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool

from dicom_node.console.pictures import drawing
from dicom_node.console.room.screen import Snapshot, take_snapshot
from dicom_node.errors import is_outage, log_bug
from dicom_node.isolation import in_subprocess
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import rooms
from dicom_node.ledger.studies.rooms import Room
from models.findings import Finding

MAX_STREAMS = 32
CHECK_SECONDS = 0.05
MAX_CPU_SHARE = 0.2
"""The watcher waits longer after costly snapshots, so as to take about this share of a core at most."""
HEARTBEAT_SECONDS = 2
"""Every screen is sent again this often, by which it knows that it is current."""


class Stream:
    """A stream gives one screen its room's latest snapshot. A slow screen skips those in between."""

    def __init__(self, room: Room) -> None:
        self.room = room
        self.latest: Snapshot | None = None
        self._changed = asyncio.Event()

    def put(self, snapshot: Snapshot | None) -> None:
        """Replace the snapshot. None ends the stream."""
        self.latest = snapshot
        self._changed.set()

    async def get(self) -> Snapshot | None:
        await self._changed.wait()
        self._changed.clear()
        return self.latest


class RoomWatcher:
    """The watcher runs in the console's event loop, and only while a stream is open.

    Every change of a study writes an audit row, so the log's last ID tells cheaply whether there is news.
    """

    def __init__(self, ledger: Ledger, spool: Spool, problems: Callable[[], list[str]]) -> None:
        self.ledger = ledger
        self.spool = spool
        self.problems = problems
        self.is_stopping = False
        """Another thread sets this, to end all streams."""
        self.streams: set[Stream] = set()
        self._task: asyncio.Task[None] | None = None
        self._last_row = 0
        self._heartbeat_at = 0.0
        self._pause = CHECK_SECONDS

    @contextmanager
    def stream(self, room: Room) -> Iterator[Stream]:
        """Follow a room while the block lasts."""
        if len(self.streams) >= MAX_STREAMS:
            raise HTTPException(429, f"{MAX_STREAMS} room views are open, which is the limit. Close one.")
        stream = Stream(room)
        self.streams.add(stream)
        self._heartbeat_at = 0
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._watch())
        try:
            yield stream
        finally:
            self.streams.discard(stream)

    def finding(self, overlay_path: str) -> Finding | None:
        """Return the finding that some screen draws now with this overlay."""
        snapshots = filter(None, [stream.latest for stream in self.streams.copy()])
        return next(filter(None, (each.overlays.get(overlay_path) for each in snapshots)), None)

    async def _watch(self) -> None:
        # The process that draws takes a second to start, for which the first still should not wait.
        warming_up = asyncio.create_task(run_in_threadpool(in_subprocess, drawing.warm_up))
        warming_up.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            while self.streams and not self.is_stopping:
                is_heartbeat = time.monotonic() >= self._heartbeat_at
                if is_heartbeat:
                    self._heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS
                watched = {stream.room for stream in self.streams}
                snapshots = await run_in_threadpool(self._read, watched, is_heartbeat)
                for stream in self.streams:
                    snapshot = snapshots.get(stream.room)
                    if snapshot and (is_heartbeat or snapshot != stream.latest):
                        stream.put(snapshot)
                await asyncio.sleep(self._pause)
        except Exception as error:  # The screens then say that they are cut off, and try again.
            if not is_outage(error):
                log_bug("The room view", error)
        for stream in self.streams:
            stream.put(None)

    def _read(self, watched: Collection[Room], is_heartbeat: bool) -> dict[Room, Snapshot]:
        """Take a snapshot of each room that may have changed or, for a heartbeat, of all."""
        started = time.thread_time()
        self._pause = CHECK_SECONDS
        with self.ledger.read_consistently() as session:
            last_row, _ = audit.head(session)
            if not is_heartbeat:
                if last_row == self._last_row:
                    return {}
                devices = rooms.changed_devices(session, self._last_row, last_row)
                watched = [room for room in watched if devices & {room.device, None}]
            self._last_row = last_row
            settings = self.ledger.settings
            snapshots = {room: take_snapshot(session, settings, self.spool, room) for room in watched}
        for snapshot in snapshots.values():
            snapshot.screen.warnings += self.problems()
        pause = (time.thread_time() - started) * (1 / MAX_CPU_SHARE - 1)
        self._pause = min(max(pause, CHECK_SECONDS), HEARTBEAT_SECONDS / 4)
        return snapshots
