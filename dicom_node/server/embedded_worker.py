"""This module starts and watches the Celery worker that `serve` runs when it has no broker to share."""

import json
import logging
import os
import subprocess
import sys
import time
from contextlib import suppress

from dicom_node.errors import UserError
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import jobs
from dicom_node.periodic import PausedError
from dicom_node.settings import Settings

WORKER_SETTINGS = {
    "data_dir",
    "spool_dir",
    "database_url",
    "bundles",
    "video_sample_rate",
    "device",
    "precision",
    "threads",
}
DRAIN_SECONDS = 10
SILENCE_SECONDS = 20
"""The worker writes a byte each second. A frozen one may hold the ledger's lock, so it is killed."""
STABLE_SECONDS = 60
MOST_RESTARTS = 5
"""With more in a row, none of which ran stably, the node counts as unhealthy."""

log = logging.getLogger(__name__)


class EmbeddedWorker:
    """The embedded worker is a child process, which the node replaces when it dies or freezes."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.ledger = ledger
        self.environment = worker_environment(settings)
        self.process: subprocess.Popen[bytes] | None = None
        self.started_at = 0.0
        self.heard_at = 0.0
        self.restarts = 0
        if settings.device.startswith("cuda"):
            _check_device(self.environment)

    def keep_running(self) -> None:
        """Start the worker, and replace it if it has died or frozen."""
        if self.process and (fault := self._fault(self.process)):
            log.warning("The worker %s, and is replaced.", fault)
            self.stop(seconds=0)
            self.restarts += 1
        if self.process is None:
            self._start()
        elif time.monotonic() - self.started_at > STABLE_SECONDS:
            self.restarts = 0
        if self.restarts > MOST_RESTARTS:
            raise PausedError("The worker keeps stopping. The log says why.")

    def stop(self, seconds: float = DRAIN_SECONDS) -> None:
        """End the worker, and kill it if it has not finished within `seconds`."""
        if process := self.process:
            self.process = None
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # One that waits for a dead disk may never end.
                process.wait(2)
            for pipe in filter(None, [process.stdin, process.stdout]):
                pipe.close()

    def _start(self) -> None:
        with self.ledger.write() as session:
            jobs.end_leases(session)
        # In its own session, so that Ctrl-C reaches only the node. It exits when its input closes.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "workers.embedded"],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        if self.process.stdout:
            os.set_blocking(self.process.stdout.fileno(), False)
        self.started_at = time.monotonic()
        self.heard_at = self.started_at

    def _fault(self, process: subprocess.Popen[bytes]) -> str | None:
        if (status := process.poll()) is not None:
            return f"stopped with status {status}"
        if process.stdout and process.stdout.read():
            self.heard_at = time.monotonic()
        if time.monotonic() - self.heard_at > SILENCE_SECONDS:
            return f"gave no sign of life for {SILENCE_SECONDS} s"
        return None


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
