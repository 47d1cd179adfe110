"""This program times intake and commands on an empty and a crowded ledger, and watches memory.

Run it as `python -m benchmarks.load [STUDIES]`. There are a hundred audit rows for each study.
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from sqlalchemy import insert, text

from benchmarks import inputs
from benchmarks.campaign.hospital import Hospital
from benchmarks.campaign.traffic import Traffic
from benchmarks.console import identity_row
from benchmarks.intake import images_per_second
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import (
    Arrival,
    AuditEvent,
    Delivery,
    Image,
    Job,
    Report,
    Result,
    Study,
    StudyIdentity,
    now,
)
from dicom_node.logs import protect_patient_data
from dicom_node.settings import Settings
from tests.support import servers
from tests.support.programs import free_port, memory_kib, wait_for
from tests.support.studies import save

COMMANDS = [["status"], ["audit", "show", "--peer", "PACS"], ["audit", "verify"]]


def crowd(ledger, count):
    """Fill a ledger with studies. Half wait for a worker, and half for a PACS that is down."""
    numbers = range(1, count + 1)
    named = dict.fromkeys(["patient_id", "patient_name", "accession_number", "route_reason"], "")
    files = dict.fromkeys(["sha256", "path"], "")
    waiting = numbers[::2]
    reported = numbers[1::2]
    tables = {
        Study: [
            named
            | {
                "study_uid": f"1.{n}",
                "route": "uc",
                "closes_at": now(),
                "state": "analysing" if n % 2 else "delivering",
            }
            for n in numbers
        ],
        StudyIdentity: [identity_row(n, "") for n in numbers],
        Image: [
            files | {"study_id": n, "identity_id": n, "sop_instance_uid": f"1.{n}.{i}", "pixel_sha256": ""}
            for n in numbers
            for i in range(40)
        ],
        Arrival: [{"image_id": n, "origin": "PACS", "destination": "PACS"} for n in range(1, 40 * count + 1)],
        Job: [{"study_id": n, "pipeline": "uc"} for n in waiting],
        Report: [
            {"id": n, "study_id": n, "identity_id": n, "version": 1, "input_sha256": "0", "summary": ""}
            for n in reported
        ],
        Result: [
            files
            | {
                "id": n,
                "report_id": n,
                "kind": "SR",
                "series_uid": "1",
                "sop_class_uid": "1",
                "sop_instance_uid": f"2.{n}",
            }
            for n in reported
        ],
        Delivery: [{"result_id": n, "destination": "PACS"} for n in reported],
    }
    with ledger.write() as session:
        for table, rows in tables.items():
            session.execute(insert(table), rows)
        last = audit.head(session)
        for n in numbers:
            rows = []
            for _ in range(100):
                rows.append(
                    audit.row_after(last, "inference", f"1.{n}", "worker", {"input_sha256": audit.GENESIS})
                )
                last = rows[-1]["id"], rows[-1]["hash"]
            session.connection().execute(insert(AuditEvent), rows)
        if ledger.engine.dialect.name == "postgresql":
            for table in "study_identity", "report", "result":  # Their rows came with ids of their own.
                session.execute(text(f"SELECT setval('{table}_id_seq', {count})"))
            session.execute(text("ANALYZE"))  # As it would have by itself, had the rows come one by one.


def measure(folder, database, count, senders):
    with ExitStack() as stack:
        env = {"SCOPENODE_BROKER_URL": stack.enter_context(servers.redis(folder))}  # With no worker.
        if database == "PostgreSQL":
            env["SCOPENODE_DATABASE_URL"] = stack.enter_context(servers.postgresql())
        if count:
            ledger = Ledger(
                Settings(data_dir=folder / "node", database_url=env.get("SCOPENODE_DATABASE_URL")),
                create=True,
            )
            ledger.open_spool()
            crowd(ledger, count)
            ledger.engine.dispose()
        flags = ["--destination", f"PACS@127.0.0.1:{free_port()}", "--allow-research"]
        node = stack.enter_context(servers.node(folder, *flags, env=env))
        figures = {}
        for files in senders:
            figures[f"Intake from {len(files)} `storescu`, images/s"] = (
                f"{images_per_second(node.port, files):.0f}"
            )
        for command in COMMANDS:
            start = time.perf_counter()
            assert node.command(*command).returncode == 0
            figures[f"`{' '.join(command)}`, s"] = f"{time.perf_counter() - start:.1f}"
    return figures


def memory(folder, count):
    """Measure the resident megabytes of the node and its worker, after each fifth of the studies."""
    (folder / "disk").mkdir()
    with ExitStack() as stack:
        hospital = Hospital(stack, folder, shared=False, disk=folder / "disk")
        traffic = Traffic(hospital, count, seed=1)
        traffic.released.release(count)
        for fifth in range(5):
            traffic.send_studies(range(fifth * count // 5, (fifth + 1) * count // 5))
            wait_for(lambda: not hospital.unsettled(), 900)
            pids = hospital.process_of("node"), hospital.process_of("worker")
            yield [memory_kib(pid, "VmRSS") // 977 for pid in pids]


def main(count=10_000):
    protect_patient_data()
    columns = {}
    with tempfile.TemporaryDirectory() as scratch:
        senders = [
            [save(inputs.study("uc", 400 // n), Path(scratch, f"{n}-{i}")) for i in range(n)] for n in (1, 50)
        ]
        for database, size in product(["SQLite", "PostgreSQL"], [0, count]):
            name = f"{database}, {'crowded' if size else 'empty'}"
            columns[name] = measure(Path(tempfile.mkdtemp(dir=scratch)), database, size, senders)
    print(f"| | {' | '.join(columns)} |\n|{'---|' * 5}")
    for name in columns["SQLite, empty"]:
        print(f"| {name} | {' | '.join(figures[name] for figures in columns.values())} |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, sizes in zip(
            ["Node", "Worker"], zip(*memory(Path(folder), count // 10), strict=True), strict=True
        ):
            print(f"{name}, after each {count // 50} studies: {', '.join(map(str, sizes))} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
