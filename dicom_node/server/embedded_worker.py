"""This module starts and watches the Celery worker that `serve` runs when it has no broker to share."""

import json
import logging
import os
import subprocess
import sys
import time

from dicom_node.errors import UserError
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import jobs
from dicom_node.periodic import PausedError
from dicom_node.server.child_process import ChildProcess
from dicom_node.settings import Settings

WORKER_SETTINGS = {
    "data_dir",
    "spool_dir",
    "database_url",
    "bundles",
    "quiet_period",
    "laboratory",
    "video_sample_rate",
    "device",
    "precision",
    "threads",
    "worker_processes",
}
DRAIN_SECONDS = 10
STABLE_SECONDS = 60
MOST_RESTARTS = 5
"""With more in a row, none of which ran stably, the node counts as unhealthy."""

log = logging.getLogger(__name__)


class EmbeddedWorker:
    """The embedded worker is a child process, which the node replaces when it dies or freezes."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.ledger = ledger
        self.environment = worker_environment(settings)
        self.child: ChildProcess | None = None
        self.restarts = 0
        if settings.device.startswith("cuda"):
            _check_device(self.environment)

    def keep_running(self) -> None:
        """Start the worker, and replace it if it has died or frozen."""
        if self.child:
            self.child.read()
            if fault := self.child.fault():  # A frozen worker may hold the ledger's lock.
                log.warning("The worker %s, and is replaced.", fault)
                self.stop(seconds=0)
                self.restarts += 1
        if self.child is None:
            with self.ledger.write() as session:
                jobs.end_leases(session)
            self.child = ChildProcess("workers.embedded", environment=self.environment)
        elif time.monotonic() - self.child.started_at > STABLE_SECONDS:
            self.restarts = 0
        if self.restarts > MOST_RESTARTS:
            raise PausedError("The worker keeps stopping. The log says why.")

    def stop(self, seconds: float = DRAIN_SECONDS) -> None:
        """End the worker, and kill it if it has not finished within `seconds`."""
        if child := self.child:
            self.child = None
            child.stop(seconds)


def worker_environment(settings: Settings) -> dict[str, str]:
    """Return the variables that give the worker the node's settings."""
    # Celery's own variables would point this worker, but not the node, at another broker.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("SCOPENODE_", "CELERY_"))
    }
    for name, value in settings.model_dump(mode="json", include=WORKER_SETTINGS).items():
        if value:
            environment[f"SCOPENODE_{name.upper()}"] = value if isinstance(value, str) else json.dumps(value)
    return environment


def _check_device(environment: dict[str, str]) -> None:
    """Raise an error if the worker will not find its GPU, since no restart would mend that."""
    command = [sys.executable, "-P", "-m", "workers.check_device"]
    check = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if check.returncode:
        raise UserError(check.stdout.strip() or f"The check of the GPU ended with status {check.returncode}.")
