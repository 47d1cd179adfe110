"""This module configures Celery. A message only wakes a worker, which then asks the ledger what is due."""

from queue import Empty
from typing import Any

from celery import Celery
from kombu.transport import filesystem

from dicom_node.settings import Settings
from models.plugins import PIPELINES

TASK = "scopenode.work"


class FolderChannel(filesystem.Channel):
    """This channel keeps messages as files, and survives one that is half written."""

    supports_fanout = False  # Fan-out keeps a routing file, which two starting processes can corrupt.

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        try:
            return super()._get(queue)
        except ValueError as error:  # A half-written message would stop the worker; a lost one is sent again.
            raise Empty from error


class FolderTransport(filesystem.Transport):
    """This transport uses a folder as the broker, so that a node needs no server."""

    Channel = FolderChannel
    polling_interval = 0.02


def configuration(settings: Settings) -> dict[str, Any]:
    """Return Celery's settings, for Redis or for a folder in the data folder."""
    common: dict[str, Any] = {
        "task_queues": {pipeline: {} for pipeline in PIPELINES},
        "task_default_queue": PIPELINES[0],
        "task_ignore_result": True,
        "task_publish_retry": False,
        "worker_pool": "solo",  # CUDA does not survive a fork, and the worker has threads of its own.
        "worker_concurrency": 1,
        "worker_prefetch_multiplier": 1,
        "worker_enable_remote_control": False,
        "broker_connection_max_retries": None,
    }
    if settings.broker_url:
        timeouts = {"socket_connect_timeout": 2, "socket_timeout": 5, "max_retries": 0}
        return common | {"broker_url": settings.broker_url, "broker_transport_options": timeouts}
    folder = settings.data_dir / "broker"
    folder.mkdir(parents=True, exist_ok=True)
    return common | {
        "broker_url": "filesystem://localhost",
        "broker_transport": f"{__name__}:FolderTransport",
        "broker_transport_options": {"data_folder_in": str(folder), "data_folder_out": str(folder)},
    }


def wake(app: Celery, pipeline: str) -> None:
    """Send a message that has one worker of the pipeline look for work."""
    app.send_task(TASK, [pipeline], queue=pipeline, ignore_result=True)
