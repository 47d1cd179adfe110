"""Prometheus metrics. They hold no patient data, and are read from the ledger, so a restart resets none."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from dicom_node import __version__
from dicom_node.ledger import audit, heartbeats
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.registry import bundles
from dicom_node.ledger.tables import AuditEvent, Delivery, Job, State, Study, now
from dicom_node.settings import Settings
from models.plugins import PIPELINES

EVENTS = [
    "image.stored",
    "report.written",
    "image.refused",
    "association.refused",
    "analysis.failed",
    "login.failed",
]
RECENT, RECENT_ROWS = timedelta(minutes=15), 20_000
Gauges = Iterator[GaugeMetricFamily]


class Metrics(Collector):
    def __init__(self, ledger: Ledger, settings: Settings, problems: Callable[[], list[str]]) -> None:
        self.ledger = ledger
        self.settings = settings
        self.problems = problems

    def collect(self) -> Gauges:
        yield _gauge("info", "The software's version", "version", {__version__: 1})
        yield _gauge("problems", "The problems that /healthz lists", "", {(): len(self.problems())})
        with self.ledger.read() as session:
            yield from _studies(session)
            yield from _workers(session)
            yield from _outbox(session, [destination.ae_title for destination in self.settings.destinations])
            yield from _events(session)
        disks = {
            "data": shutil.disk_usage(self.settings.data_dir),
            "spool": shutil.disk_usage(self.settings.spool),
        }
        yield _gauge(
            "disk_free_bytes", "Free space", "folder", {name: disk.free for name, disk in disks.items()}
        )
        yield _gauge(
            "disk_size_bytes", "All space", "folder", {name: disk.total for name, disk in disks.items()}
        )


def _studies(session: Session) -> Gauges:
    counts = dict(session.execute(select(Study.state, func.count()).group_by(Study.state)).all())
    yield _gauge(
        "studies", "Studies in each state", "state", {state: counts.get(state, 0) for state in State}
    )
    sizes = {(pipeline, priority): 0 for pipeline in PIPELINES for priority in ("live", "bulk")}
    waits = dict.fromkeys(sizes, 0.0)
    jobs = select(Job.pipeline, Job.bulk, func.count(), func.min(Job.due_at)).group_by(Job.pipeline, Job.bulk)
    for pipeline, bulk, count, due_at in session.execute(jobs):
        queue: Any = pipeline, "bulk" if bulk else "live"
        sizes[queue], waits[queue] = count, _seconds_since(due_at)
    yield _gauge("backlog", "Studies that wait for a worker, or are with one", "pipeline priority", sizes)
    yield _gauge("backlog_age_seconds", "The longest wait for a worker", "pipeline priority", waits)


def _workers(session: Session) -> Gauges:
    active = {pipeline: bundle for pipeline in PIPELINES if (bundle := bundles.active(session, pipeline))}
    ready = {
        pipeline: sum(beat.bundle == bundle.title for beat in heartbeats.alive(session, pipeline))
        for pipeline, bundle in active.items()
    }
    yield _gauge("workers", "Live workers that have loaded the active bundle", "pipeline", ready)
    validated = {(pipeline, bundle.title): bool(bundle.validation) for pipeline, bundle in active.items()}
    yield _gauge(
        "bundle_validated", "Whether the site has validated the active bundle", "pipeline bundle", validated
    )


def _outbox(session: Session, destinations: list[str]) -> Gauges:
    """One query for each destination and state, so that the index spares reading what was delivered."""
    sizes, waits = {}, {}
    for destination in destinations:
        for state in "pending", "stored", "refused":
            owed = select(func.count(), func.min(Delivery.due_at)).filter_by(
                destination=destination, state=state
            )
            sizes[destination, state], due_at = session.execute(owed).one()
            if state == "pending":
                waits[destination] = _seconds_since(due_at)
    yield _gauge("outbox", "Results that are not yet delivered", "destination state", sizes)
    yield _gauge("outbox_age_seconds", "The longest wait of a pending result", "destination", waits)


def _events(session: Session) -> Gauges:
    last_id, _ = audit.head(session)
    recent = select(AuditEvent.action, func.count()).where(
        AuditEvent.id > last_id - RECENT_ROWS, AuditEvent.at >= (now() - RECENT).isoformat()
    )
    counts = dict(session.execute(recent.group_by(AuditEvent.action)).all())
    meaning = f"Audit rows of the last 15 minutes, among the newest {RECENT_ROWS}"
    yield _gauge("recent_events", meaning, "action", {action: counts.get(action, 0) for action in EVENTS})
    yield _gauge("audit_rows", "The length of the audit log", "", {(): last_id})


def _seconds_since(moment: datetime | None) -> float:
    return max((now() - moment).total_seconds(), 0) if moment else 0


def _gauge(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"scopenode_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        gauge.add_metric(key if isinstance(key, tuple) else [key], value)
    return gauge
