"""This module notices when a worker hangs, as on a disk that has stopped answering."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

STALL_SECONDS = 45
"""One step, such as one frame, may take this long."""
LOADING_SECONDS = 60
"""Loading a bundle may take this much longer than a step."""
SLOWEST_BYTES_PER_SECOND = 2_000_000
"""A large file is read whole before its first frame, and so earns more time."""


class Watchdog:
    """A watchdog keeps, for each thread, the time by which the work in hand must next make progress."""

    def __init__(self) -> None:
        self._deadlines: dict[int, float] = {}
        self._allowances: dict[int, float] = {}

    @property
    def stalled_threads(self) -> list[int]:
        return [thread for thread, deadline in self._deadlines.copy().items() if time.monotonic() > deadline]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep a deadline for as long as the block lasts."""
        self.allow(0)
        try:
            yield
        finally:
            self._deadlines.pop(threading.get_ident(), None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep no deadline during a block that has a time limit of its own."""
        self._deadlines.pop(threading.get_ident(), None)
        try:
            yield
        finally:
            self.progress()

    def allow(self, seconds: float) -> None:
        """Give each of the next steps so much more time than usual."""
        self._allowances[threading.get_ident()] = seconds
        self.progress()

    def progress(self) -> None:
        """Note that a step is done, which moves the deadline on."""
        thread = threading.get_ident()
        self._deadlines[thread] = time.monotonic() + STALL_SECONDS + self._allowances.get(thread, 0)
