"""This module limits how many studies a worker has in hand, and lets one study have the worker alone."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class Slots:
    """Each study in hand takes a slot. A study that may crash the worker takes them all.

    A crash counts against every study in hand, so only one that runs alone can be blamed for it.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = threading.Semaphore(count)
        self._queue = threading.Lock()

    @contextmanager
    def taken(self, alone: bool = False) -> Iterator[None]:
        """Wait for one slot, or for all. Whoever comes later waits behind."""
        with ExitStack() as stack:
            with self._queue:
                for _ in range(self.count if alone else 1):
                    stack.enter_context(self._free)
            yield

    @contextmanager
    def taken_if_idle(self) -> Iterator[bool]:
        """Take all slots if that needs no waiting, and tell whether it did."""
        with ExitStack() as stack:
            for _ in range(self.count):
                if not self._free.acquire(blocking=False):
                    stack.close()
                    yield False
                    return
                stack.callback(self._free.release)
            yield True
