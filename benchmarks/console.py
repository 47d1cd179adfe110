"""This program times the console's pages on a small and a large ledger.

Run it as `python -m benchmarks.console [--postgresql]`.
Each request comes with a new token, so that it pays for its audit rows as a first view does.
"""

import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import asdict
from datetime import date
from pathlib import Path

from sqlalchemy import insert, text

from dicom_node.imaging.identity import Identity
from dicom_node.ledger.registry import bundle_store
from dicom_node.ledger.studies.findings import ReportDetails
from dicom_node.ledger.tables import (
    Arrival,
    AuditEvent,
    Conclusion,
    Delivery,
    Image,
    Report,
    ReportedFrame,
    Result,
    Review,
    State,
    Study,
    StudyIdentity,
    now,
)
from models.findings import Box, Finding
from tests.support import servers
from tests.support.consoles import Console

SIZES = 1_000, 100_000
IMAGES = 10
DEVICES = 20
MONTHS = 60
REPEATS = 7
FINDING = Finding(
    statement="Indeterminate",
    positive=None,
    field_of_view=Box(0, 0, 1, 1),
    measurements={"uc_probability": 0.5},
).model_dump_json()
PAGES = [
    "/",
    "/?before=500",
    "/?state=attention",
    "/?state=done",
    "/?q=family77",
    "/?q=nobody+at+all",
    "/?q=n%C3%B6body",
    "/?q=family",
    "/?examined=2021-03-01",
    "/?device=none",
    "/studies/500",
    "/studies/500/audit",
    "/studies/500/review",
    "/rooms",
    "/review",
    "/models",
    "/devices",
    "/health",
    "/metrics",
]


def identity_row(number, patient_id, name):
    values = asdict(Identity(patient_id, name=name, accession_number=f"A{number:08}"))
    return values | {"id": number, "study_id": number, "status": "current", "patient_study": bytes(300)}


def rows_of(number, rng):
    """Make the rows of a delivered study of ten images, with findings and results. One in ten is reviewed."""
    uid = f"2.25.{rng.getrandbits(120)}"
    moment = now()
    device = f"Scope {rng.randrange(DEVICES)}"
    pipeline = "uc" if number % 3 else "colposcopy"
    month = rng.randrange(MONTHS)
    name = f"FAMILY{rng.randrange(5000)}^GIVEN{rng.randrange(500)}"
    study = {"study_id": number}
    file = {"sha256": "0" * 64, "path": "none"}
    yield (
        Study,
        {
            "id": number,
            "study_uid": uid,
            "patient_id": f"P{number:07}",
            "patient_name": name,
            "accession_number": f"A{number:08}",
            "examined_on": date(2020 + month // 12, month % 12 + 1, 1),
            "route": pipeline,
            "route_reason": "by body part",
            "state": State.DELIVERED if number % 1000 else State.FAILED,
            "closes_at": moment,
            "device": device,
        },
    )
    yield StudyIdentity, identity_row(number, f"P{number:07}", name)
    patient = {"identity_id": number}
    yield (
        Report,
        study
        | patient
        | {"id": number, "version": 1, "input_sha256": "0", "summary": "A summary of its findings."},
    )
    tallies = {
        "month": f"{2020 + month // 12}-{month % 12 + 1:02}",
        "images": IMAGES,
        "not_assessed": number % 2,
    }
    particulars = ReportDetails(model="none").model_dump_json()
    yield Conclusion, study | tallies | {"device": device, "pipeline": pipeline, "particulars": particulars}
    for position in range(IMAGES):
        row = number * IMAGES + position
        place = study | {"image_id": row, "frame": 1}
        yield (
            Image,
            study | patient | file | {"id": row, "sop_instance_uid": f"2.25.{row}", "pixel_sha256": "0"},
        )
        yield Arrival, {"image_id": row, "origin": "PACS", "destination": "PACS"}
        found = {"position": position + 1, "pipeline": pipeline, "doubt": rng.random(), "outcome": FINDING}
        yield ReportedFrame, place | found
        if number % 10 == 0:
            yield Review, place | {"labels": {"uc": True}, "reviewer": "benchmark", "reviewed_at": moment}
        event = {"at": moment.isoformat(), "action": "image.stored", "actor": "node", "detail": "{}"}
        yield AuditEvent, event | {"id": row, "study_uid": uid, "previous_hash": str(row), "hash": f"h{row}"}
        if position < 3:
            uids = dict.fromkeys(["series_uid", "sop_class_uid", "sop_instance_uid"], f"2.25.{row}")
            yield Result, file | uids | {"id": row, "report_id": number, "kind": "SEG"}
            yield Delivery, {"result_id": row, "destination": "PACS", "state": "delivered"}


def fill(console, count):
    rng = random.Random(0)
    for start in range(1, count, 1000):
        tables = defaultdict(list)
        for number in range(start, start + 1000):
            for table, row in rows_of(number, rng):
                tables[table].append(row)
        with console.ledger.write() as session:
            for table, rows in tables.items():
                session.connection().execute(insert(table), rows)
    with console.ledger.write() as session:
        bundle_store.start_node(session, console.settings)
        if console.settings.database_url:  # As autovacuum would have done by now.
            session.execute(text("ANALYZE"))


def milliseconds(console, path, body=None):
    """Return the median on the clock, and that of CPU time, which a busy machine disturbs less."""
    times = []
    for repeat in range(REPEATS):
        client = console.program("administrator")
        start = (time.perf_counter(), time.process_time())
        (client.post(path, json=body(repeat)) if body else client.get(path)).raise_for_status()
        times.append((time.perf_counter() - start[0], time.process_time() - start[1]))
    return [1000 * statistics.median(each) for each in zip(*times, strict=True)]


def measure(count):
    changes = {
        "/api/studies/500/reviews": lambda n: {
            "frames": [{"image_id": 500 * IMAGES + n % IMAGES}],
            "labels": {"mayo": 2},
        },
        "/api/clinical": lambda n: [{"accession_number": f"A{3 * n + 3}", "patient_id": "P3", "hpv": "pos"}],
    }
    pacs = {"ae_title": "PACS", "host": "127.0.0.1", "port": 104}
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.postgresql() if "--postgresql" in sys.argv else nullcontext() as url,
        Console(Path(folder), database_url=url, destinations=[pacs]) as console,
    ):
        fill(console, count)
        return {path: milliseconds(console, path, changes.get(path)) for path in [*PAGES, *changes]}


if __name__ == "__main__":
    small, large = map(measure, SIZES)
    print(f"{'Milliseconds, by studies':28}{SIZES[0]:>9,}{SIZES[1]:>9,}{'ratio':>7}{'CPU':>7}")
    for path, (clock, cpu) in large.items():
        print(f"{path:28}{small[path][0]:9.0f}{clock:9.0f}{clock / small[path][0]:7.1f}{cpu:7.0f}")
