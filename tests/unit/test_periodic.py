import errno
import threading

import pytest

from dicom_node.periodic import PausedError, PeerError, PeriodicTask, report_progress
from tests.support.programs import wait_for


@pytest.mark.parametrize(
    ("error", "problem", "logged"),
    [
        (PeerError("The PACS is down."), None, "is paused. The PACS is down."),
        (PausedError("No broker."), "The task is paused. No broker.", "is paused. No broker."),
        (OSError(errno.EROFS, "Read-only"), "The task is paused. Read-only.", "is paused. Read-only."),
        (KeyError("Quux"), "The task is paused. KeyError.", "bug in ScopeNode: KeyError at dicom_node/"),
    ],
)
def test_only_a_peers_failure_leaves_the_node_healthy(error, problem, logged, caplog):
    def fail():
        raise error

    task = PeriodicTask("The task", fail)
    with task.running(threading.Event()):
        wait_for(lambda: task.failure)
    assert task.problem == problem
    assert logged in caplog.text
    assert "Quux" not in caplog.text


def test_a_task_is_stuck_until_it_makes_progress():
    steps = threading.Semaphore(0)

    def perform():
        steps.acquire()
        task.stuck_after = 60
        report_progress()
        steps.acquire()

    task = PeriodicTask("The task", perform, stuck_after=0)
    with task.running(threading.Event()):
        assert "is stuck" in wait_for(lambda: task.problem)
        stuck_at = task.active_at
        steps.release()
        wait_for(lambda: task.active_at > stuck_at)
        assert task.problem is None
        steps.release()
