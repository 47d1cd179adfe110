"""Runs one of the node's duties over and over, in a thread that outlives any error."""

import logging
import threading
from collections.abc import Callable

from dicom_node.ledger.database import cause

INTERVAL_SECONDS = 0.05
MAX_PAUSE_SECONDS = 15

log = logging.getLogger(__name__)


class PausedError(Exception):
    """A duty cannot go on for now. The message names the cause and the remedy."""


def repeat(name: str, duty: Callable[[], None], stopping: threading.Event) -> threading.Thread:
    def loop() -> None:
        pause, complaint = INTERVAL_SECONDS, None
        while not stopping.wait(pause):
            try:
                duty()
            except Exception as error:
                message = str(error) if isinstance(error, PausedError) else f"{cause(error)}."
                if message != complaint:
                    log.warning("%s is paused. %s Nothing is lost, and it resumes by itself.", name, message)
                pause, complaint = min(max(1, 1.5 * pause), MAX_PAUSE_SECONDS), message
            else:
                if complaint:
                    log.info("%s has resumed", name)
                pause, complaint = INTERVAL_SECONDS, None

    thread = threading.Thread(target=loop, name=name, daemon=True)
    thread.start()
    return thread
