"""This program is the worker that `scopenode serve` starts, as `python -m workers.embedded`."""

import os
import sys
import threading
import time
import warnings
from contextlib import suppress
from typing import Any

from celery import signals
from celery.exceptions import SecurityWarning

from dicom_node.logs import start_logging


def exit_with_node() -> None:
    """Exit when standard input closes. The node holds its other end, which closes however the node dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def show_signs_of_life() -> None:
    """Write a byte each second to the node, which replaces a worker that falls silent."""
    with suppress(BrokenPipeError):
        while os.write(sys.stdout.fileno(), b"."):
            time.sleep(1)


@signals.setup_logging.connect
def log_like_the_node(**_: Any) -> None:
    start_logging()


if __name__ == "__main__":
    threading.Thread(target=exit_with_node, daemon=True).start()
    threading.Thread(target=show_signs_of_life, daemon=True).start()

    # The node speaks for its worker: Celery's advice names options that `serve` does not have.
    warnings.filterwarnings("ignore", category=SecurityWarning)

    from workers.celery import app

    app.Worker(
        quiet=True, redirect_stdouts=False, without_mingle=True, without_gossip=True, without_heartbeat=True
    ).start()
