"""This module runs risky work in a subprocess, so that no picture or workbook can stop intake."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from typing import ParamSpec, TypeVar

from dicom_node.errors import UserError
from dicom_node.logs import protect_patient_data

TIMEOUT_SECONDS = 120

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

_lock = threading.Lock()


class SubprocessError(UserError):
    """The work crashed its process, or did not end."""


def in_subprocess(
    job: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Value:
    """Run a job in the subprocess, and return its result.

    Jobs run one at a time. The process starts with the first job, and again after it has died.
    """
    with _lock:
        for _ in range(2):  # It may have died while idle.
            try:
                pool, process_id = _process()
                return pool.submit(job, *args, **kwargs).result(TIMEOUT_SECONDS)
            except BrokenExecutor:
                _process.cache_clear()
            except TimeoutError:
                _process.cache_clear()
                with suppress(ProcessLookupError):
                    os.kill(process_id, signal.SIGKILL)
                break
    raise SubprocessError("The process that reads this file stopped. The file may be damaged, or too large.")


@cache
def _process() -> tuple[ProcessPoolExecutor, int]:
    """Start the subprocess, and return its pool and its process ID."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialise_subprocess)
    return pool, pool.submit(os.getpid).result()


def _initialise_subprocess() -> None:
    protect_patient_data()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C reaches it too, but the node ends it.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if node := multiprocessing.parent_process():
        node.join()
        os._exit(0)
