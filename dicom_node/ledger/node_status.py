"""This module keeps the node's running time, and the last bug that any of its processes met."""

import logging
from collections import deque

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.errors import bug_log
from dicom_node.ledger import audit
from dicom_node.ledger.tables import NodeStatus, now

LONGEST_TICK_SECONDS = 60
BUG_SECONDS = 15 * 60
"""The node counts as unhealthy for this long after a bug."""


def read(session: Session) -> NodeStatus:
    """Return the one row that holds the node's status."""
    return session.get_one(NodeStatus, 1)


def running_seconds(session: Session) -> float:
    """Return for how many seconds in all a node has run on this ledger."""
    return float(session.connection().scalar(select(NodeStatus.running_seconds)) or 0)


def tick(session: Session) -> None:
    """Add the time since the last tick to the running time, unless the clock jumped or the node was down."""
    status = read(session)
    moment = now()
    elapsed = (moment - (status.ticked_at or moment)).total_seconds()
    # Small steps back count too, so that two receivers whose clocks differ a little do not gain time.
    if abs(elapsed) <= LONGEST_TICK_SECONDS:
        status.running_seconds += elapsed
    status.ticked_at = moment


def recent_bug(session: Session) -> str | None:
    """Return the last bug, if it still makes the node unhealthy."""
    status = read(session)
    is_recent = status.bug_seen is not None and status.running_seconds - status.bug_seen < BUG_SECONDS
    return status.bug if is_recent else None


def forget_bug(session: Session) -> None:
    status = read(session)
    status.bug = None
    status.bug_seen = None


class BugRecorder(logging.Handler):
    """A recorder collects the bugs that this process logs, until they can be written to the ledger."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting = deque[str](maxlen=20)
        bug_log.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.waiting.append(record.getMessage())

    def close(self) -> None:
        bug_log.removeHandler(self)
        super().close()

    def write(self, session: Session) -> None:
        """Note each bug, and audit one that is not a repeat of the last."""
        while self.waiting:
            bug = self.waiting.popleft()
            if bug != recent_bug(session):
                audit.record(session, "node.failed", reason=bug)
            status = read(session)
            status.bug = bug
            status.bug_seen = status.running_seconds
