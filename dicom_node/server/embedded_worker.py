"""The Celery worker that `serve` starts and watches when there is no broker to share."""

import json
import os
import subprocess
import sys

from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import jobs
from dicom_node.periodic import PausedError
from dicom_node.settings import Settings

DRAIN_SECONDS = 10


class EmbeddedWorker:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.ledger = ledger
        shared = settings.model_dump(
            mode="json", include={"data_dir", "spool_dir", "database_url", "bundles", "video_sample_rate"}
        )
        # Celery's own variables would point this worker, but not the node, at another broker.
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("SCOPENODE_", "CELERY_"))
        } | {
            f"SCOPENODE_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in shared.items()
            if value
        }
        self.process: subprocess.Popen[bytes] | None = None

    def keep_running(self) -> None:
        if self.process is None:
            with self.ledger.write() as session:
                jobs.end_leases(session)
            # In its own session, so that Ctrl-C reaches only the node. It exits when its input closes.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "workers.embedded"],
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        elif (status := self.process.poll()) is not None:
            self.stop()
            raise PausedError(f"The worker stopped with status {status}.")

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            with process:
                process.terminate()
                try:
                    process.wait(DRAIN_SECONDS)
                except subprocess.TimeoutExpired:
                    process.kill()
