"""Knows whether the node can do its work, without touching a disk or a database that may hang."""

from collections.abc import Sequence

from dicom_node.ledger import node_status
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.node_status import BugRecorder
from dicom_node.ledger.spool import Spool
from dicom_node.periodic import PeriodicTask

CHECK_SECONDS = 2
PATIENCE_SECONDS = 10


class Health:
    """The node's problems, as `/healthz` lists them. They hold no patient data."""

    def __init__(self, ledger: Ledger, spool: Spool, bugs: BugRecorder) -> None:
        self.ledger = ledger
        self.bugs = bugs
        self.recent_bug: str | None = None
        self.checks = [
            PeriodicTask("Writing to the ledger", self._write_status, CHECK_SECONDS, PATIENCE_SECONDS),
            PeriodicTask("Writing to the spool", spool.check_writable, CHECK_SECONDS, PATIENCE_SECONDS),
        ]
        self.tasks: Sequence[PeriodicTask] = self.checks

    def problems(self) -> list[str]:
        bugs = [*self.bugs.waiting.copy(), self.recent_bug]
        found = [*(task.problem for task in self.tasks), *(f"{bug}." for bug in bugs if bug)]
        return list(dict.fromkeys(filter(None, found)))

    def _write_status(self) -> None:
        """Advance the running time, which also shows that the ledger can be written."""
        with self.ledger.write() as session:
            node_status.tick(session)
            self.bugs.write(session)
            self.recent_bug = node_status.recent_bug(session)
