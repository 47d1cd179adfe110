"""A running node mends itself, or says that it cannot."""

import os
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.settings import Settings
from tests.support import servers
from tests.support.faulty_worker.sitecustomize import CRASH_MARK
from tests.support.programs import BIN, embedded_worker, faulty_worker, free_port, program, run, wait_for
from tests.support.studies import associate, of_kind, report_text, send, study


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    flags = ["--destination", f"PACS@127.0.0.1:{port}", "--allow-research"]
    with (
        servers.storescp(folder / "pacs", port) as stored,
        servers.node(folder, *flags, env=faulty_worker(folder / "hang")) as node,
    ):
        yield node, stored


def problems(node):
    answer = httpx.get(f"http://127.0.0.1:{node.http_port}/healthz", trust_env=False)
    assert answer.status_code == (503 if "problems" in answer.json() else 200)
    return " ".join(answer.json().get("problems", []))


def serve(*flags):
    return run(BIN / "scopenode", "serve", "--port", free_port(), "--http-port", free_port(), *flags)


def test_a_second_node_on_the_same_folder_is_refused(site):
    node, _ = site
    second = serve("--data-dir", node.data_dir, "--destination", f"TRIAL@127.0.0.1:{free_port()}")
    assert (second.returncode, "Another node is already running" in second.stderr) == (1, True)


def test_a_spool_that_goes_away_turns_the_node_red_until_it_is_back(site):
    node, _ = site
    assert problems(node) == ""
    away = (node.data_dir / "spool").rename(node.data_dir / "away")
    wait_for(lambda: "check that it is mounted" in problems(node))
    assert send(node.port, study(positives=[True])) == [0xA700]
    away.rename(node.data_dir / "spool")
    wait_for(lambda: not problems(node))


@pytest.mark.slow
def test_a_ledger_that_cannot_be_written_turns_the_node_red(site):
    node, _ = site
    with closing(sqlite3.connect(node.data_dir / "scopenode.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        wait_for(lambda: "Writing to the ledger is stuck" in problems(node))
    wait_for(lambda: not problems(node))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["frozen", "hung on a read"])
def test_a_worker_that_stops_is_replaced(site, fault):
    node, _ = site
    wait_for(lambda: "A worker is ready" in node.log.read_text())
    first = wait_for(lambda: embedded_worker(node.process.pid))
    if fault == "frozen":
        os.kill(first, signal.SIGSTOP)
    else:
        Path(node.env["HANG_FLAG"]).touch()
    images = study()
    wait_for(lambda: send(node.port, images) == [0, 0])
    wait_for(lambda: node.study(images[0].StudyInstanceUID).state == "delivered", 120)
    assert embedded_worker(node.process.pid) != first
    assert ("no sign of life" if fault == "frozen" else "The worker hangs at ") in node.log.read_text()


@pytest.mark.slow
def test_an_image_that_crashes_the_decoder_is_not_assessed(site):
    node, stored = site
    images = study()
    images[1].ImageComments = CRASH_MARK.decode()
    send(node.port, images)
    wait_for(lambda: node.study(images[0].StudyInstanceUID).state == "delivered", 180)
    [report] = (
        each for each in of_kind(stored(), "SR") if each.StudyInstanceUID == images[0].StudyInstanceUID
    )
    assert "Not assessed: 1 of 2 images" in report_text(report)
    assert "look inflamed: 1 of 1 assessed" in report_text(report)


def test_a_bug_turns_the_node_red_and_is_not_blamed_on_the_sender(site):
    node, _ = site
    with node.ledger.write() as session:
        session.execute(
            text("CREATE TRIGGER bug BEFORE INSERT ON image BEGIN SELECT RAISE(ABORT, 'Quux'); END")
        )
    association = associate(node.port, images := study())
    status = association.send_c_store(images[0])
    association.release()

    assert (status.Status, status.ErrorComment) == (0x0110, "the node failed, through no fault of the image")
    assert "IntegrityError at dicom_node/ledger/studies/intake.py:" in problems(node)
    wait_for(lambda: "met a bug" in node.command("doctor", "--no-inference").stdout)
    assert "Quux" not in node.log.read_text() + problems(node)


def test_postgresql_ends_the_transaction_of_a_writer_that_has_stopped(postgresql_url, tmp_path):
    settings = Settings(data_dir=tmp_path, database_url=postgresql_url)
    frozen, other = Ledger(settings, idle_seconds=1), Ledger(settings)

    def write_while_the_other_does():
        with frozen.write() as stopped:
            audit.record(stopped, "never committed")
            with other.write() as session:
                assert audit.record(session, "committed") == 1

    with pytest.raises(DBAPIError, match="idle-in-transaction"):
        write_while_the_other_does()
    for ledger in frozen, other:
        ledger.engine.dispose()


@pytest.mark.slow
def test_a_clock_that_jumps_neither_stops_a_study_nor_purges_one(tmp_path):
    clock, port = tmp_path / "clock", free_port()
    clock.write_text("+0")
    [library] = Path(program("faketime")).parents[1].glob("lib/*/faketime/libfaketimeMT.so.1")
    env = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(clock),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    flags = ["--destination", f"PACS@127.0.0.1:{port}", "--allow-research", "--quiet-period", 3]

    def set_clock(offset):
        (tmp_path / "next").write_text(offset)
        (tmp_path / "next").replace(clock)

    with (
        servers.storescp(tmp_path / "pacs", port),
        servers.node(tmp_path, *flags, env=env | faulty_worker(tmp_path / "hang")) as node,
    ):
        for before, after in ("+0", "-1h"), ("+40d", "+0"):
            set_clock(before)
            send(node.port, images := study())
            time.sleep(2.5 * (before == "+40d"))  # The purge runs meanwhile.
            set_clock(after)
            node.wait_for_state(images[0].StudyInstanceUID, "delivered")
        assert len(list((node.data_dir / "spool/images").iterdir())) == 4
        assert problems(node) == ""
