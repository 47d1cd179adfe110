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
            if not (message := _read_block(self.request)):  # The node connects before its last check.
                return
            control_id = message.split(b"|")[9].decode()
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

    def sizes(self, usual):
        usual = max(usual // 40, 1) if self.rig.small else usual
        return usual, 10 * usual

    def row(self, work, perform, jobs):
        """Time a function on a usual job and on one of ten times that size."""
        return _row(work, *(_timed(self.node.data_dir, partial(perform, job)) for job in jobs))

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

    def erase(self, patient_id):
        request = {"patient_id": patient_id, "reason": "A benchmark"}
        self.administrator.post("/api/patients/erase", json=request).raise_for_status()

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
    with _clinic(rig) as clinic:
        yield from _results_in(clinic)
        yield from _one_study(clinic)
        yield from _many_studies(clinic)
    yield from _erasure(rig)


def _results_in(clinic):
    messages = clinic.sizes(100)
    yield clinic.row(f"HL7: {messages[0]} results in over MLLP", clinic.send_results, messages)


def _one_study(clinic):
    few, many = clinic.sizes(inputs.STILLS["uc"])
    patients = {"WARM-UP": 1, "FEW": few, "MANY": many}
    studies = [inputs.study("uc", stills) for stills in patients.values()]
    for patient_id, images in zip(patients, studies, strict=True):
        for image in images:
            image.PatientID = patient_id
    warm_up, *ids = clinic.report(studies)
    clinic.download(warm_up)
    clinic.sign(warm_up)
    yield clinic.row(f"The PDF of {few} stills, downloaded", clinic.download, ids)
    yield clinic.row(f"Sign-off of {few} stills, until the PACS has it", clinic.sign, ids)
    clinic.wait_for_state([warm_up, *ids], State.DELIVERED)
    clinic.erase("WARM-UP")
    yield clinic.row(f"Erasure in the console of a patient with {few} stills", clinic.erase, ["FEW", "MANY"])


def _many_studies(clinic):
    few, many = clinic.sizes(10)
    warm_up, *ids = clinic.report([inputs.study("uc", 1) for _ in range(1 + few + many)])
    groups = ids[:few], ids[few:]
    retry = partial(clinic.act, "retry", until=State.DELIVERED)
    resend = partial(clinic.act, "resend", until=State.DELIVERED)
    retract = partial(clinic.act, "retract", until=State.RETRACTED, reason="A benchmark")
    retract([warm_up])
    yield clinic.row(f"Bulk `retry` of {few} studies, until done", retry, groups)
    yield clinic.row(f"Bulk `resend` of {few} studies, until delivered", resend, groups)
    yield clinic.row(f"HL7: {few} reports out, with their PDFs", clinic.send_to_chart, groups)
    clinic.wait_for_state(ids, State.DELIVERED)
    yield clinic.row(f"Bulk `retract` of {few} studies, until delivered", retract, groups)
    yield clinic.row(f"Bulk `discard` of {few} studies", partial(clinic.act, "discard"), groups)


def _erasure(rig):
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
        locked_at = None
        while not done.wait(POLL_SECONDS):
            try:
                connection.executescript("BEGIN IMMEDIATE; ROLLBACK")
            except sqlite3.OperationalError:
                locked_at = locked_at or time.perf_counter()
                longest = max(longest, time.perf_counter() - locked_at + POLL_SECONDS)
            else:
                locked_at = None
    return longest


def _poll(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(5 * POLL_SECONDS)


def _read_block(connection):
    block = b""
    while not block.endswith(END) and (received := connection.recv(1 << 16)):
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
