"""Leases, retries and races, against a real ledger and the reference bundle."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from sqlalchemy import select, update

from dicom_node.ledger.studies import jobs, quiet_period
from dicom_node.ledger.tables import Conclusion, Job, Report, Result, Study, now
from dicom_node.settings import Settings
from tests.support.sites import receive
from tests.support.studies import study
from workers.slots import Slots
from workers.worker import Worker


@pytest.fixture
def worker(tmp_path):
    return Worker(Settings(data_dir=tmp_path))


def skip_waiting(worker):
    with worker.ledger.write() as session:
        session.execute(update(Job).values(due_at=now()))


def rows(worker, *columns):
    with worker.ledger.read() as session:
        return session.execute(select(*columns)).all()


def test_images_are_assessed_and_results_drafted_before_their_study_closes(worker, monkeypatch):
    receive(worker, study(), close=False)
    assert worker.work("uc")
    assert not worker.work("uc")
    assert rows(worker, Report.id) == []

    monkeypatch.setattr(worker.analyst("uc"), "assess", None)
    monkeypatch.setattr(worker.analyst("uc"), "conclude", None)
    receive(worker, [])
    worker.work("uc")
    assert rows(worker, Study.state) == [("reported",)]


def test_an_assessed_study_is_reported_before_those_that_came_during_its_quiet_period(worker):
    receive(worker, study(), close=False)
    worker.work("uc")
    receive(worker, study(), close=False)
    with worker.ledger.write() as session:
        (first := session.get_one(Study, 1)).closes_at = now()
        quiet_period.close(session, first, quiet_period=30)
    worker.work("uc")
    assert rows(worker, Report.study_id) == [(1,)]


def test_a_draft_is_dropped_if_another_image_comes(worker):
    first, late = study()
    receive(worker, [first], close=False)
    worker.work("uc")
    receive(worker, [late])
    worker.work("uc")
    assert rows(worker, Conclusion.images) == [(2,)]
    assert len(list((worker.spool.root / "results").glob("*-sr-*"))) == 1


def test_a_worker_that_lost_its_lease_can_write_nothing(worker):
    receive(worker, study())
    stalled = jobs.claim(worker.ledger, "uc")
    assert jobs.claim(worker.ledger, "uc") is None
    skip_waiting(worker)

    assert worker.work("uc")

    with pytest.raises(jobs.LeaseLostError), stalled.write():
        pass
    assert rows(worker, Report.version) == [(1,)]


def test_a_study_that_kills_every_worker_is_set_aside_while_others_go_on(worker, scopenode, tmp_path):
    receive(worker, study())
    for _ in range(jobs.MAX_ATTEMPTS):
        assert jobs.claim(worker.ledger, "uc")
        skip_waiting(worker)
    receive(worker, study())

    worker.work("uc")

    assert set(rows(worker, Study.id, Study.state, Study.reason)) == {
        (1, "failed", "5 attempts failed, the last because the worker stopped"),
        (2, "reported", None),
    }
    scopenode("retry", 1, "--data-dir", tmp_path)
    receive(worker, [])
    worker.work("uc")
    assert rows(worker, Study.state) == [("reported",)] * 2


def test_a_spool_that_is_away_delays_a_study_and_says_why(worker):
    receive(worker, study())
    images = worker.spool.root / "images"
    away = images.rename(images.with_name("away"))
    worker.work("uc")
    assert rows(worker, Study.reason) == [
        ("waiting for the spool or the database (the spool is not there; check that it is mounted)",)
    ]

    away.rename(images)
    skip_waiting(worker)
    worker.work("uc")
    assert rows(worker, Study.state, Study.reason) == [("reported", None)]


def test_an_image_that_arrives_while_the_report_is_written_is_not_left_out(worker, monkeypatch):
    first, late = study()
    receive(worker, [first])
    analyst = worker.analyst("uc")
    conclude = analyst.conclude

    def interrupted(*arguments):
        monkeypatch.undo()
        receive(worker, [late])
        return conclude(*arguments)

    monkeypatch.setattr(analyst, "conclude", interrupted)
    worker.work("uc")

    assert rows(worker, Report.version) == [(1,)]
    assert rows(worker, Conclusion.images) == [(2,)]
    assert len(list((worker.spool.root / "results").glob("*-sr-*"))) == 1


def test_a_live_study_overtakes_bulk_work_even_within_a_study(worker, monkeypatch):
    receive(worker, study(), bulk=True)
    receive(worker, study(), bulk=True)
    analyst = worker.analyst("uc")
    assess = analyst.assess

    def interrupted(*arguments):
        monkeypatch.undo()
        receive(worker, study())
        return assess(*arguments)

    monkeypatch.setattr(analyst, "assess", interrupted)
    while worker.work("uc"):
        pass

    assert sorted(rows(worker, Report.id, Report.study_id))[0] == (1, 3)
    assert rows(worker, Study.state) == [("reported",)] * 3


def test_two_studies_are_in_hand_at_once(worker, monkeypatch):
    worker.slots = Slots(2)
    receive(worker, study())
    receive(worker, study(positives=[False]))
    analyst = worker.analyst("uc")
    assess = analyst.assess
    both = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(analyst, "assess", lambda *arguments: [both.wait(), assess(*arguments)][1])
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(worker.work, ["uc", "uc"]))
    assert sorted(rows(worker, Conclusion.study_id, Conclusion.images)) == [(1, 2), (2, 1)]


def test_a_study_that_may_have_crashed_a_worker_is_tried_again_alone(worker):
    worker.slots = Slots(2)
    receive(worker, study())
    assert jobs.claim(worker.ledger, "uc")
    skip_waiting(worker)
    assert jobs.claim(worker.ledger, "uc", may_retry=False) is None

    with ThreadPoolExecutor(1) as pool:
        with worker.slots.taken():  # As if another study were in hand.
            retry = pool.submit(worker.work, "uc")
            assert not wait([retry], timeout=0.3).done
            assert rows(worker, Job.attempts) == [(1,)]
        assert retry.result()
    assert rows(worker, Study.state) == [("reported",)]


def test_results_are_built_in_a_subprocess_without_torch_that_is_replaced_if_it_dies(worker):
    builder = worker.reporter.builder
    builder.start(1, niceness=3)
    [subprocess] = builder.subprocesses
    os.kill(subprocess.run(30, os.getpid), signal.SIGKILL)
    receive(worker, study())
    worker.work("uc")
    assert rows(worker, Study.state) == [("reported",)]
    assert all(worker.spool.is_intact(*row) for row in rows(worker, Result.path, Result.sha256))
    assert subprocess.run(30, os.nice, 0) == min(os.nice(0) + 3, 19)
    assert not subprocess.run(30, eval, "'torch' in __import__('sys').modules")
