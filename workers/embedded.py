"""This program is the worker that `scopenode serve` starts, and each further process of any worker.

It is run as `python -m workers.embedded [PIPELINE ...]`, and serves every pipeline unless some are named.
"""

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


def exit_with_parent() -> None:
    """Exit when standard input closes. The parent holds its other end, which closes however that dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def show_signs_of_life() -> None:
    """Write an empty line each second to the parent, which replaces a worker that falls silent."""
    with suppress(BrokenPipeError):
        while os.write(sys.stdout.fileno(), b"\n"):
            time.sleep(1)


@signals.setup_logging.connect
def log_like_the_node(**_: Any) -> None:
    start_logging()


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, daemon=True).start()
    threading.Thread(target=show_signs_of_life, daemon=True).start()

    # The node speaks for its worker: Celery's advice names options that `serve` does not have.
    warnings.filterwarnings("ignore", category=SecurityWarning)

    from workers.celery import app

    app.Worker(
        queues=sys.argv[1:],
        quiet=True,
        redirect_stdouts=False,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
    ).start()
