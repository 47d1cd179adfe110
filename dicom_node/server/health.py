"""This module knows whether the node can do its work, without touching a disk or database that may hang."""

from collections.abc import Sequence

from dicom_node.ledger import node_status
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.node_status import BugRecorder
from dicom_node.ledger.spool import Spool
from dicom_node.periodic import PeriodicTask

CHECK_SECONDS = 2
STUCK_SECONDS = 10


class Health:
    """The health check collects the node's problems from its tasks and from the bugs that were logged."""

    def __init__(self, ledger: Ledger, spool: Spool, bugs: BugRecorder) -> None:
        self.ledger = ledger
        self.bugs = bugs
        self.recent_bug: str | None = None
        self.checks = [
            PeriodicTask("Writing to the ledger", self._write_status, CHECK_SECONDS, STUCK_SECONDS),
            PeriodicTask("Writing to the spool", spool.check_writable, CHECK_SECONDS, STUCK_SECONDS),
        ]
        self.tasks: Sequence[PeriodicTask] = self.checks

    def problems(self) -> list[str]:
        """List the problems as `/healthz` shows them, each once. They hold no patient data."""
        bugs = [*self.bugs.waiting.copy(), self.recent_bug]
        problems = [task.problem for task in self.tasks]
        problems += [f"{bug}." for bug in bugs if bug]
        return list(dict.fromkeys(filter(None, problems)))

    def _write_status(self) -> None:
        """Advance the running time, which also shows that the ledger can be written."""
        with self.ledger.write() as session:
            node_status.tick(session)
            self.bugs.write(session)
            self.recent_bug = node_status.recent_bug(session)
