"""Runs one of the node's duties over and over, in a thread that outlives any error."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dicom_node.errors import UserError, cause

MAX_PAUSE_SECONDS = 15

log = logging.getLogger(__name__)


class PausedError(Exception):
    """A duty cannot go on for now. The message names the cause and the remedy."""


@dataclass(frozen=True)
class PeriodicTask:
    name: str
    perform: Callable[[], None]
    every: float = 1
    wake_up: threading.Event = field(default_factory=threading.Event)
    """Set it to have the duty done sooner, unless it is paused."""

    @contextmanager
    def running(self, stopping: threading.Event) -> Iterator[None]:
        thread = self.start(stopping)
        try:
            yield
        finally:
            stopping.set()
            self.wake_up.set()
            thread.join(5)

    def start(self, stopping: threading.Event) -> threading.Thread:
        thread = threading.Thread(target=self._repeat, args=[stopping], name=self.name, daemon=True)
        thread.start()
        return thread

    def _repeat(self, stopping: threading.Event) -> None:
        pause, complaint = 0.0, None
        while True:
            (stopping if complaint else self.wake_up).wait(pause)
            self.wake_up.clear()
            if stopping.is_set():
                return
            try:
                self.perform()
            except Exception as error:
                message = str(error) if isinstance(error, PausedError | UserError) else f"{cause(error)}."
                if message != complaint:
                    log.warning(
                        "%s is paused. %s Nothing is lost, and it resumes by itself.", self.name, message
                    )
                pause, complaint = min(1.5 * pause, MAX_PAUSE_SECONDS) if complaint else 1, message
            else:
                if complaint:
                    log.info("%s has resumed", self.name)
                pause, complaint = self.every, None
