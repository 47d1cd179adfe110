"""This module times HL7, the PDF, sign-off, erasure and bulk actions, at a usual size and at ten times that.

Each goes through the interface that users call. Beside it, a second connection watches the ledger's write
lock, for which intake would wait.
"""

import json
import socket
import socketserver
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import httpx
from sqlalchemy import func, select

from benchmarks import console, inputs
from benchmarks.rig import PATIENCE, QUIET_PERIOD, Rig
from dicom_node.ledger import accounts
from dicom_node.ledger.database import SQLITE_FILE
from dicom_node.ledger.tables import State, Study
from dicom_node.network.hl7.message import END
from tests.support import hl7_peers, servers
from tests.support.consoles import PASSWORD, Console, with_csrf_token
from tests.support.programs import BIN, free_port, run, wait_for

POLL_SECONDS = 0.002


class Timing(NamedTuple):
    """A timing says how long some work took, and the longest that the write lock was held meanwhile."""

    seconds: float
    locked_seconds: float


class Chart(socketserver.TCPServer):
    """This HL7 destination acknowledges each message without parsing it, and counts them."""

    received = 0

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            control_id = _read_block(self.request).split(b"|")[9].decode()
            self.request.sendall(hl7_peers.framed(hl7_peers.message("ACK^R01^ACK", f"MSA|AA|{control_id}")))
            self.server.received += 1


@dataclass
class Clinic:
    """A clinic is a running node with a PACS, a chart, and two people who are logged in to its console."""

    rig: Rig
    node: servers.Node
    hl7_port: int
    chart: Chart
    clinician: httpx.Client
    administrator: httpx.Client

    def report(self, studies):
        """Have studies reported and delivered, and return their numbers."""
        self.rig.backlog(self.node.port, studies)
        ids = [self.node.study(images[0].StudyInstanceUID).id for images in studies]
        self.wait_for_state(ids, State.DELIVERED)
        return ids

    def wait_for_state(self, ids, state):
        def count():
            with self.node.ledger.read() as session:
                return session.scalar(select(func.count()).where(Study.id.in_(ids), Study.state == state))

        _poll(lambda: count() == len(ids))

    def send_results(self, count):
        """Send laboratory results, each in a message of its own, and each after the last one's answer."""
        with socket.create_connection(("127.0.0.1", self.hl7_port)) as connection:
            for number in range(count):
                name = f"{count}-{number}"
                result = hl7_peers.oru(hl7_peers.obx("10524-7", "LSIL"), patient=f"P{name}", order=f"L{name}")
                connection.sendall(hl7_peers.framed(result))
                assert b"MSA|AA|" in _read_block(connection)

    def download(self, study_id):
        assert self.clinician.get(f"/api/studies/{study_id}/report.pdf").content.startswith(b"%PDF")

    def sign(self, study_id):
        """Read a report, sign it, and wait until the PACS has the signed version."""
        address = f"/api/studies/{study_id}/sign-off"
        shown = self.clinician.get(address).raise_for_status().json()
        self.rig.pacs.reports.clear()
        signature = {"version": shown["version"], "entries": shown["model_entries"] or {"mayo": 1}}
        self.clinician.post(address, json=signature).raise_for_status()
        _poll(lambda: self.rig.pacs.reports)
        [(_, report)] = self.rig.pacs.reports.values()
        assert report.VerificationFlag == "VERIFIED"

    def act(self, action, ids, until=None, **options):
        """Apply a bulk action, and wait until the studies are in the state that ends it."""
        answer = self.administrator.post("/api/actions", json={"action": action, "studies": ids, **options})
        assert answer.raise_for_status().json()["done"] == ids
        if until:
            self.wait_for_state(ids, until)

    def send_to_chart(self, ids):
        expected = self.chart.received + len(ids)
        self.act("resend", ids)
        _poll(lambda: self.chart.received == expected)


def features(rig):
    def sizes(usual):
        usual = max(usual // 40, 1) if rig.small else usual
        return usual, 10 * usual

    with _clinic(rig) as clinic:

        def row(work, usual, perform, jobs):
            timings = [_timed(clinic.node.data_dir, partial(perform, job)) for job in jobs]
            return _row(work.format(f"{usual:,}"), *timings)

        messages = sizes(100)
        yield row("HL7: {} results in over MLLP", messages[0], clinic.send_results, messages)

        stills = sizes(inputs.STILLS["uc"])
        warm_up, *long_studies = clinic.report([inputs.study("uc", count) for count in (1, *stills)])
        clinic.download(warm_up)
        clinic.sign(warm_up)
        yield row("The PDF of {} stills, downloaded", stills[0], clinic.download, long_studies)
        yield row("Sign-off of {} stills, until the PACS has it", stills[0], clinic.sign, long_studies)
        clinic.wait_for_state([warm_up, *long_studies], State.DELIVERED)

        few, many = sizes(10)
        ids = clinic.report([inputs.study("uc", 1) for _ in range(few + many)])
        groups = ids[:few], ids[few:]
        retry = partial(clinic.act, "retry", until=State.DELIVERED)
        yield row("Bulk `retry` of {} studies, until done", few, retry, groups)
        resend = partial(clinic.act, "resend", until=State.DELIVERED)
        yield row("Bulk `resend` of {} studies, until delivered", few, resend, groups)
        yield row("HL7: {} reports out, with their PDFs", few, clinic.send_to_chart, groups)
        clinic.wait_for_state(ids, State.DELIVERED)
        retract = partial(clinic.act, "retract", until=State.RETRACTED, reason="A benchmark")
        yield row("Bulk `retract` of {} studies, until delivered", few, retract, groups)
        yield row("Bulk `discard` of {} studies", few, partial(clinic.act, "discard"), groups)

    # The smallest ledger that the console's benchmark makes has a thousand studies.
    ledgers = (1000, 1000) if rig.small else (1000, 10_000)
    yield _row("`erase` of one patient among 1,000 studies", *(_erase(rig, count) for count in ledgers))


def _erase(rig, studies):
    folder = rig.folder()
    with Console(folder) as filled:
        console.fill(filled, studies)
    arguments = ["--patient", "P0000500", "--reason", "A benchmark", "--yes", "--data-dir", folder]
    return _timed(folder, lambda: run(BIN / "scopenode", "erase", *arguments, check=True))


def _row(work, once, tenfold):
    growth = f"{once.seconds:.2f} s; {tenfold.seconds / once.seconds:.1f}x as long for ten times the size"
    lock = f"write lock held {1000 * once.locked_seconds:.0f} and {1000 * tenfold.locked_seconds:.0f} ms"
    return work, "10x at most", f"{growth}; {lock} at most"


def _timed(data_dir, work):
    done = threading.Event()
    with ThreadPoolExecutor(1) as watcher:
        longest_lock = watcher.submit(_watch_lock, data_dir / SQLITE_FILE, done)
        start = time.perf_counter()
        try:
            work()
        finally:
            seconds = time.perf_counter() - start
            done.set()
    return Timing(seconds, longest_lock.result())


def _watch_lock(database, done):
    """Return the longest time for which every try to get the write lock failed."""
    longest = 0
    with closing(sqlite3.connect(database, timeout=0)) as connection:
        free_at = time.perf_counter()
        while not done.wait(POLL_SECONDS):
            try:
                connection.executescript("BEGIN IMMEDIATE; ROLLBACK")
            except sqlite3.OperationalError:
                longest = max(longest, time.perf_counter() - free_at)
            else:
                free_at = time.perf_counter()
    return longest


def _poll(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(5 * POLL_SECONDS)


def _read_block(connection):
    block = b""
    while not block.endswith(END):
        received = connection.recv(1 << 16)
        assert received, "the node hung up"
        block += received
    return block


@contextmanager
def _clinic(rig):
    hl7_port = free_port()
    with Chart(("127.0.0.1", 0), Chart.Handler) as chart:
        threading.Thread(target=chart.serve_forever, daemon=True).start()
        local = {"host": "127.0.0.1", "allow_research": True}
        pacs = local | {"ae_title": "PACS", "port": rig.pacs.port}
        hl7 = local | {"ae_title": "CHART", "port": chart.server_address[1], "hl7": True}
        hl7 |= {"origins": ["PACS"], "results": ["SR", "PDF"]}
        env = {"SCOPENODE_DESTINATIONS": json.dumps([pacs, hl7])}
        flags = "--hl7-port", hl7_port, "--quiet-period", QUIET_PERIOD
        try:
            with (
                servers.node(rig.folder(), *flags, env=env) as node,
                _logged_in(node, "clinician") as clinician,
                _logged_in(node, "administrator") as administrator,
            ):
                rig.pacs.log = node.log
                wait_for(lambda: "worker is ready" in node.log.read_text(), PATIENCE)
                yield Clinic(rig, node, hl7_port, chart, clinician, administrator)
        finally:
            chart.shutdown()


@contextmanager
def _logged_in(node, role):
    with node.ledger.write() as session:
        account = accounts.add(session, role, role, "benchmark")
        accounts.set_password(session, account, accounts.hashed(PASSWORD), "benchmark")
    address = f"http://127.0.0.1:{node.http_port}"
    headers = {"X-CSRF-Token": "none"}
    with httpx.Client(base_url=address, headers=headers, timeout=PATIENCE, trust_env=False) as client:
        client.post("/api/login", json={"name": role, "password": PASSWORD}).raise_for_status()
        yield with_csrf_token(client)
