"""This module runs work in a subprocess, where a crash or a hang can stop nothing else."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from dicom_node.errors import UserError, note_place
from dicom_node.logs import protect_patient_data

TIMEOUT_SECONDS = 120


class SubprocessError(UserError):
    """The work crashed its process, or did not end."""


class Subprocess:
    """A subprocess runs jobs one at a time. It starts with the first job, and again after it has died."""

    def __init__(self, niceness: int = 0, get_ready: Callable[[], object] | None = None) -> None:
        self._set_up = niceness, get_ready
        self._running: tuple[ProcessPoolExecutor, Future[int]] | None = None
        self._lock = threading.Lock()

    def start(self) -> tuple[ProcessPoolExecutor, Future[int]]:
        """Start the process unless it runs, and return its pool and its future process ID."""
        if not self._running:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialise, self._set_up)
            self._running = pool, pool.submit(os.getpid)
        return self._running

    def run[Value](self, seconds: float, job: Callable[..., Value], *arguments: Any) -> Value:
        """Return a job's result, unless it crashes the process or takes more than `seconds`."""
        with self._lock:
            for _ in range(2):  # It may have died while idle.
                pool, process_id = self.start()
                try:
                    process_id.result(TIMEOUT_SECONDS)  # Starting does not count against the job's time.
                    return pool.submit(_noting_place, job, *arguments).result(seconds)
                except BrokenExecutor:
                    self._running = None
                except TimeoutError:
                    self._running = None
                    with suppress(ProcessLookupError, TimeoutError):
                        os.kill(process_id.result(0), signal.SIGKILL)
                    break
        raise SubprocessError(
            "The process that reads this file stopped. The file may be damaged, or too large."
        )


_SHARED = Subprocess()


def in_subprocess[**Arguments, Value](
    job: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Value:
    """Run a job in the node's own subprocess, so that no picture or workbook can stop intake."""
    return _SHARED.run(TIMEOUT_SECONDS, partial(job, *args, **kwargs))


def _noting_place[Value](job: Callable[..., Value], *arguments: Any) -> Value:
    try:
        return job(*arguments)
    except Exception as error:
        note_place(error)
        raise


def _initialise(niceness: int, get_ready: Callable[[], object] | None) -> None:
    protect_patient_data()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C reaches it too, but its parent ends it.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.nice(niceness)
    if get_ready:
        get_ready()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
