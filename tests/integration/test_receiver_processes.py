"""A receiver in this process, with two real receiver processes behind its port."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from sqlalchemy import func, select

from dicom_node.imaging.headers import dataset
from dicom_node.imaging.parsing import MAX_DEPTH
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import Image, Study
from dicom_node.network.ingest import Ingest
from dicom_node.network.scp import receiver_process, server
from dicom_node.periodic import PausedError, PeriodicTask
from dicom_node.server import child_process
from dicom_node.server.child_process import SupervisedProcess
from dicom_node.server.receivers import Receivers
from dicom_node.settings import Settings
from tests.support.programs import free_port, wait_for
from tests.support.stepped import small_study
from tests.support.studies import associate, send


class Node:
    def __init__(self, folder):
        self.settings = Settings(
            data_dir=folder,
            port=free_port(),
            receivers=2,
            senders=[{"ae_title": "PACS", "host": "127.0.0.1"}],
            rules=[{"when": {"RequestAttributesSequence": "colitis"}, "pipeline": "uc"}],
        )
        self.ledger = Ledger(self.settings, create=True)
        self.spool = self.ledger.open_spool()
        self.receivers = Receivers(self.settings)
        self.receiver = server.Receiver(Ingest(self.settings, self.ledger, self.spool), self.receivers.read)

    def is_ready(self):
        """Look after the processes once, as the node's tasks do."""
        for process in self.receivers.processes:
            with suppress(PausedError):
                process.keep_running()
        return len(self.receivers._responsive_children()) == 2 and len(self.receiver.associations) <= 1

    def associate(self, images):
        """Return an association, once a process reads it."""
        before = self.receivers.associations.total()
        association = associate(self.settings.port, images)
        wait_for(lambda: self.receivers.associations.total() > before)
        return association


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("node"))
    node.receiver.start()
    wait_for(node.is_ready)
    lone = node.associate(small_study(1))  # While the node has this one, the processes get the others.
    yield node
    lone.release()
    node.receiver.stop()
    node.receivers.stop()


@pytest.fixture
def node(running):
    wait_for(running.is_ready)
    return running


def test_associations_after_the_first_are_spread_evenly_and_share_one_limit(node, monkeypatch):
    monkeypatch.setattr(server, "MAX_ASSOCIATIONS", 5)
    images = small_study(1)
    associations = [node.associate(images) for _ in range(4)]

    first, second = (process.child for process in node.receivers.processes)
    assert node.receivers.associations == {None: 1, first: 2, second: 2}
    assert associate(node.settings.port, images).is_rejected
    for association in associations:
        association.release()
        assert association.is_released


def test_a_study_that_two_processes_read_at_once_is_stored_once(node):
    images = small_study(4)
    associations = [node.associate(images) for _ in range(2)]
    files_before = len(list((node.spool.root / "images").iterdir()))
    together = threading.Barrier(2)

    def store(association):
        for image in images:
            together.wait(30)
            assert association.send_c_store(image).Status == 0
        association.release()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(store, associations))

    assert len(list((node.spool.root / "images").iterdir())) == files_before + 4
    assert not node.spool.marked()
    with node.ledger.read() as session:
        stored = select(func.count(Image.id)).join(Study).filter_by(study_uid=images[0].StudyInstanceUID)
        assert session.scalar(stored) == 4
        assert audit.verify(session, {})


def test_a_deep_header_reaches_the_node_for_a_rule_that_reads_orders(node):
    [image] = small_study(1, RequestAttributesSequence=[dataset(ReasonForTheRequestedProcedure="colitis")])
    item = image
    for _ in range(MAX_DEPTH):
        item.ContentSequence = [dataset(CodeValue="1")]
        item["ContentSequence"].is_undefined_length = True
        [item] = item.ContentSequence

    assert send(node.settings.port, [image]) == [0]

    with node.ledger.read() as session:
        reason = session.scalar(select(Study.route_reason).filter_by(study_uid=image.StudyInstanceUID))
    assert reason == "site rule 1 applies"


def test_a_bug_in_a_process_is_logged_by_the_node(node, monkeypatch, caplog):
    def read_wrongly(reader, connection):
        return node.receivers.read(replace(reader, syntaxes=None), connection)

    monkeypatch.setattr(node.receiver, "read", read_wrongly)
    images = small_study(1)

    assert "Status" not in node.associate(images).send_c_store(images[0])

    wait_for(lambda: node.is_ready() and "TypeError at dicom_node/network/scp/reader.py" in caplog.text)
    assert "dicom_node.bugs" in [record.name for record in caplog.records]


@pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGKILL, "stopped with status -9"), (signal.SIGSTOP, "no sign of life")]
)
def test_a_process_that_dies_or_freezes_is_a_problem_until_it_is_replaced(node, fault, cause):
    images = small_study(1)
    association = node.associate(images)
    process = node.receivers.processes[0]
    first = process.child
    task = PeriodicTask("Receiver process 1", process.keep_running)

    os.kill(first.process.pid, fault)
    os.waitid(os.P_PID, first.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    first.read()
    first.heard_at -= child_process.SILENCE_SECONDS
    stopping = threading.Event()
    with task.running(stopping):
        assert cause in wait_for(lambda: task.problem)
        wait_for(lambda: association.is_aborted)
        assert send(node.settings.port, images) == [0]
        wait_for(lambda: not task.problem)

    assert first.process.returncode == -signal.SIGKILL
    assert process.child.process.poll() is None


def test_a_process_is_small_shares_the_nodes_session_and_exits_when_the_node_is_gone():
    process = SupervisedProcess(receiver_process.__name__)
    wait_for(lambda: process.keep_running() or process.child.heard_at)
    pid = process.child.process.pid
    assert "sqlalchemy" not in Path(f"/proc/{pid}/maps").read_text()
    assert (os.getsid(pid), os.getpgid(pid)) == (os.getsid(0), pid)

    process.child.input.close()  # The system does so for a node that is killed.

    assert process.child.process.wait(30) == 0
    process.stop()


@pytest.mark.parametrize(
    ("cores", "setting", "count"), [(1, None, 0), (2, None, 1), (64, None, 3), (8, 0, 0)]
)
def test_processes_are_started_only_where_there_are_cores_for_them(monkeypatch, cores, setting, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert len(Receivers(Settings(receivers=setting)).processes) == count
