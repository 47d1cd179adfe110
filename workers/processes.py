"""This module spreads a worker over several processes, since one interpreter cannot keep a GPU busy.

Each process is a whole worker, with its own models and leases. The first starts the others and watches them.
"""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from dicom_node.periodic import PeriodicTask
from dicom_node.server.child_process import SupervisedProcess
from models.plugins import PipelineName
lazy from models.runtime import Runtime

THREADS_EACH = 4
GPU_BYTES_EACH = 6 * 10**9
"""A process with the largest networks of both pipelines needs less than this."""
MOST_BY_DEFAULT = 4
"""More would wait for the node, which enters every image and delivers every result."""
DRAIN_SECONDS = 60


def default_count(threads: int, gpu_bytes: int) -> int:
    """Return how many processes fit a machine's threads and its GPU's free memory, if it has any."""
    return max(min(threads // THREADS_EACH, gpu_bytes // GPU_BYTES_EACH, MOST_BY_DEFAULT), 1)


class FurtherProcesses:
    """These are a worker's processes after the first. They end with the first, however that ends."""

    def __init__(self) -> None:
        self._count = 0
        self._environment: dict[str, str] = {}
        self._processes: list[SupervisedProcess] = []
        self._supervision = ExitStack()

    def share(self, runtime: Runtime, wanted: int | None) -> None:
        """Decide on the number of processes, and cut the runtime's threads down to the share of one."""
        count = wanted or default_count(runtime.threads, runtime.free_gpu_bytes)
        runtime.threads = max(runtime.threads // count, 1)
        self._count = count - 1
        self._environment = os.environ | {
            "SCOPENODE_WORKER_PROCESSES": "1",
            "SCOPENODE_THREADS": str(runtime.threads),
            "SCOPENODE_DEVICE": str(runtime.device),
        }

    def start(self, pipelines: Sequence[PipelineName]) -> None:
        stopping = threading.Event()
        for number in range(2, self._count + 2):
            process = SupervisedProcess("workers.embedded", *pipelines, environment=self._environment)
            self._processes.append(process)
            task = PeriodicTask(f"Worker process {number}", process.keep_running)
            self._supervision.enter_context(task.running(stopping))

    def stop(self) -> None:
        """Let each process finish the studies that it has in hand."""
        self._supervision.close()
        with ThreadPoolExecutor() as pool:
            for process in self._processes:
                pool.submit(process.stop, DRAIN_SECONDS)
