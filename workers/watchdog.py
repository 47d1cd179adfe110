"""This module notices when a worker hangs, as on a disk that has stopped answering."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

STALL_SECONDS = 45
"""One step, which is one frame or one result, may take this long."""
LOADING_SECONDS = 60
"""Loading a bundle may take this much longer than a step."""
SLOWEST_BYTES_PER_SECOND = 2_000_000
"""A large file is read whole before its first frame, and so earns more time."""


class Watchdog:
    """A watchdog keeps the time by which the work in hand must next make progress."""

    def __init__(self) -> None:
        self.deadline: float | None = None
        self.allowance = 0.0

    @property
    def is_stalled(self) -> bool:
        deadline = self.deadline
        return deadline is not None and time.monotonic() > deadline

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep a deadline for as long as the block lasts."""
        self.allow(0)
        try:
            yield
        finally:
            self.deadline = None

    def allow(self, seconds: float) -> None:
        """Give each of the next steps so much more time than usual."""
        self.allowance = seconds
        self.progress()

    def progress(self) -> None:
        """Note that a step is done, which moves the deadline on."""
        self.deadline = time.monotonic() + STALL_SECONDS + self.allowance
