"""This module spreads associations over the node's receiver processes, and keeps those running."""

import math
import os
import socket
import ssl
import sys
import threading
import time
from collections import Counter
from collections.abc import Generator

from dicom_node.network.messages import Message
from dicom_node.network.scp import receiver_process
from dicom_node.network.scp.reader import MessageReader
from dicom_node.server.child_process import ChildProcess, SupervisedProcess
from dicom_node.settings import Settings

MOST_BY_DEFAULT = 3
"""So many fit in 400 MB, together with the node."""
RESPONSIVE_SECONDS = 2
"""A process that has been silent for longer gets no new association."""


class Receivers:
    """The receivers read associations and write files. The node alone commits, so images share commits."""

    def __init__(self, settings: Settings) -> None:
        default = min(_cores() - 1, MOST_BY_DEFAULT)
        count = default if settings.receivers is None else settings.receivers
        self.processes = [SupervisedProcess(receiver_process.__name__) for _ in range(count)]
        self.associations = Counter[ChildProcess | None]()
        """This counts the associations that each process reads. None stands for the node."""
        self.lock = threading.Lock()

    def read(self, reader: MessageReader, connection: socket.socket) -> Generator[Message]:
        """Yield an association's messages, as read by the process that has the fewest associations.

        The node reads them itself while no process is ready, and for TLS, whose state cannot be passed on.
        It also reads a lone association, whose sender waits for each answer and would gain only a detour.
        """
        children = [] if isinstance(connection, ssl.SSLSocket) else self._responsive_children()
        with self.lock:
            child = (
                min(children, key=self.associations.__getitem__, default=None) if self.associations else None
            )
            self.associations += Counter([child])
        try:
            if child:
                yield from receiver_process.read_remotely(child.input, reader, connection)
            else:
                yield from reader.messages(connection)
        finally:
            with self.lock:
                self.associations -= Counter([child])

    def stop(self) -> None:
        for process in self.processes:
            process.stop()

    def _responsive_children(self) -> list[ChildProcess]:
        children = filter(None, (process.child for process in self.processes))
        lately = time.monotonic() - RESPONSIVE_SECONDS
        return [child for child in children if (child.heard_at or -math.inf) > lately and not child.fault()]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
