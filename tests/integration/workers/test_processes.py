"""A worker of several processes, as it runs on a GPU."""

import os
import signal

import pytest

from dicom_node.ledger import heartbeats
from dicom_node.ledger.database import Ledger
from dicom_node.settings import Settings
from tests.support.programs import BIN, background, has_ended, wait_for, worker_processes
from workers.processes import default_count


@pytest.mark.parametrize(
    ("threads", "gigabytes", "count"),
    [(64, 0, 1), (2, 80, 1), (8, 80, 2), (64, 80, 4), (64, 15, 2), (64, 3, 1)],
)
def test_the_processes_fit_the_cores_and_the_gpus_memory(threads, gigabytes, count):
    assert default_count(threads, gigabytes * 10**9) == count


@pytest.mark.parametrize("ending", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_further_process_serves_the_same_queues_is_replaced_and_ends_with_the_first(tmp_path, ending):
    ledger = Ledger(Settings(data_dir=tmp_path), create=True)
    env = {"SCOPENODE_DATA_DIR": str(tmp_path), "SCOPENODE_WORKER_PROCESSES": "2"}

    def serving(pipeline):
        with ledger.read() as session:
            return {int(each.worker.rpartition(":")[2]) for each in heartbeats.alive(session, pipeline)}

    command = BIN / "celery", "-A", "workers", "worker", "-Q", "colposcopy"
    with background(*command, log=tmp_path / "log", env=env) as first:
        [killed] = wait_for(lambda: worker_processes(first.pid))
        os.kill(killed, signal.SIGKILL)
        [second] = wait_for(lambda: set(worker_processes(first.pid)) - {killed})
        wait_for(lambda: serving("colposcopy") == {first.pid, second})
        assert not serving("uc")
        assert not worker_processes(second)

        first.send_signal(ending)
        first.wait(60)
        wait_for(lambda: has_ended(second))
    assert bool(serving("colposcopy")) == (ending == signal.SIGKILL)
    assert "Worker process 2 is paused. It stopped with status -9" in (tmp_path / "log").read_text()
