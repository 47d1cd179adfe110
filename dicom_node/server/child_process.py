"""This module starts child processes, and replaces those that have died or frozen."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from dicom_node.errors import bug_log
from dicom_node.periodic import PausedError

SILENCE_SECONDS = 20
"""A child writes to its standard output each second. One that is silent for so long counts as frozen."""


class ChildProcess:
    """A child process runs a module, which must exit when its standard input closes."""

    def __init__(self, module: str, *arguments: str, environment: Mapping[str, str] | None = None) -> None:
        self.input, other_end = socket.socketpair()
        with other_end:
            # Its own group keeps Ctrl-C away from it. Its own session would too, but Linux may share the
            # cores out evenly between sessions, whatever the priorities within them.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                env=environment,
                stdin=other_end.fileno(),
                stdout=subprocess.PIPE,
                process_group=0,
            )
        if self.process.stdout:
            os.set_blocking(self.process.stdout.fileno(), False)
        self.started_at = time.monotonic()
        self.heard_at: float | None = None

    def read(self) -> bytes:
        """Return what the child has written since the last call, and note that as a sign of life."""
        output = self.process.stdout and self.process.stdout.read()
        if output:
            self.heard_at = time.monotonic()
        return output or b""

    def fault(self) -> str | None:
        """Say why the child must be replaced, going by what `read` has seen, or return None."""
        if (status := self.process.poll()) is not None:
            return f"stopped with status {status}"
        if time.monotonic() - (self.heard_at or self.started_at) > SILENCE_SECONDS:
            return f"gave no sign of life for {SILENCE_SECONDS} s"
        return None

    def stop(self, seconds: float = 0) -> None:
        """Give the child `seconds` to finish, and then kill it with any children of its own."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # One that waits for a dead disk may never end.
            self.process.wait(2)
        self.input.close()
        if self.process.stdout:
            self.process.stdout.close()


class SupervisedProcess:
    """A supervised process is a child that is replaced when it dies or freezes.

    The child writes an empty line as its sign of life, and any other line to report a bug.
    """

    def __init__(self, module: str, *arguments: str, environment: Mapping[str, str] | None = None) -> None:
        self._start = partial(ChildProcess, module, *arguments, environment=environment)
        self.child: ChildProcess | None = None
        self.fault: str | None = None
        """The last child ended for this reason, and no other has shown a sign of life since."""

    def keep_running(self) -> None:
        """Start or replace the child and log its bugs. Raise PausedError until a replacement is ready."""
        if child := self.child:
            for bug in filter(None, child.read().decode().splitlines()):
                bug_log.error("%s", bug)
            if fault := child.fault():
                self.stop()
                self.fault = fault
            elif child.heard_at:
                self.fault = None
        self.child = self.child or self._start()
        if self.fault:
            raise PausedError(f"It {self.fault}, and is being replaced.")

    def stop(self, seconds: float = 0) -> None:
        if child := self.child:
            self.child = None
            child.stop(seconds)
