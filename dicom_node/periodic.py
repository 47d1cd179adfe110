"""This module runs a task over and over, in a thread that outlives any error."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dicom_node.errors import UserError, cause, is_outage, log_bug

MAX_PAUSE_SECONDS = 15

log = logging.getLogger(__name__)
_this_thread = threading.local()


class PausedError(Exception):
    """A task cannot go on for now. The message names the cause and the remedy."""


class PeerError(PausedError):
    """A task waits for another system. The node itself is still healthy."""


def report_progress() -> None:
    """Show that a long run of the calling thread's task is not stuck."""
    if task := getattr(_this_thread, "task", None):
        task.active_at = time.monotonic()


@dataclass
class PeriodicTask:
    """A periodic task calls a function `every` so many seconds, and less often while it fails."""

    name: str
    perform: Callable[[], None]
    every: float = 1
    stuck_after: float = 60
    """A run counts as stuck after this many seconds without progress."""
    wake_up: threading.Event = field(default_factory=threading.Event)
    """Set it to have the task run sooner, unless it is paused."""
    active_at: float | None = None
    """The current run last made progress at this monotonic time. It is None between runs."""
    failure: Exception | None = None
    """The last run ended with this error. It is None if that run succeeded."""

    @property
    def problem(self) -> str | None:
        """Say why this task makes the node unhealthy, or return None if it does not."""
        active_at = self.active_at
        failure = self.failure
        if active_at is not None and time.monotonic() - active_at > self.stuck_after:
            return f"{self.name} is stuck. Check the disks and the database, then restart the node."
        if failure and not isinstance(failure, PeerError):
            return f"{self.name} is paused. {_describe(failure)}"
        return None

    @contextmanager
    def running(self, stopping: threading.Event) -> Iterator[None]:
        """Run the task for as long as the block lasts, and then set `stopping`."""
        thread = self.start(stopping)
        try:
            yield
        finally:
            stopping.set()
            self.wake_up.set()
            thread.join(5)

    def start(self, stopping: threading.Event) -> threading.Thread:
        """Start the thread that repeats the task until `stopping` is set."""
        thread = threading.Thread(target=self._repeat, args=[stopping], name=self.name, daemon=True)
        thread.start()
        return thread

    def _repeat(self, stopping: threading.Event) -> None:
        _this_thread.task = self
        pause = 0.0
        while True:
            interruption = stopping if self.failure else self.wake_up
            interruption.wait(pause)
            self.wake_up.clear()
            if stopping.is_set():
                return
            self.active_at = time.monotonic()
            try:
                self.perform()
            except Exception as error:
                pause = min(1.5 * pause, MAX_PAUSE_SECONDS) if self.failure else 1
                self._log_failure(error)
                self.failure = error
            else:
                if self.failure:
                    log.info("%s has resumed", self.name)
                pause = self.every
                self.failure = None
            self.active_at = None

    def _log_failure(self, error: Exception) -> None:
        if self.failure and _describe(self.failure) == _describe(error):
            return
        if isinstance(error, PausedError | UserError) or is_outage(error):
            message = "%s is paused. %s Nothing is lost, and it resumes by itself."
            log.warning(message, self.name, _describe(error))
        else:
            log_bug(self.name, error)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, PausedError | UserError) else f"{cause(error)}."
