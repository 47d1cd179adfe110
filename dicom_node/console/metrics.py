"""This module reads Prometheus metrics from the ledger, so a restart resets none. They name no patient."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from dicom_node import __version__
from dicom_node.ledger import audit, heartbeats
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.registry import bundles
from dicom_node.ledger.studies import outbox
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
    "fetch.succeeded",
    "fetch.failed",
]
RECENT = timedelta(minutes=15)
RECENT_ROWS = 20_000
RECENT_STUDIES = 200
WAITS_FOR_A_PERSON = ["study.held", "study.kept", "study.incomplete", "study.failed"]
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
            yield from _received(session)
            yield from _turnaround(session)
        yield _gauge("quiet_period_seconds", "The quiet period", "", {(): self.settings.quiet_period})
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
        sizes[queue] = count
        waits[queue] = _seconds_since(due_at)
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
    """Query each destination and state by itself, so that the index spares reading what was delivered."""
    sizes = {}
    waits = {}
    columns = func.count(), func.min(Delivery.due_at), func.max(Delivery.postponements)
    for destination in destinations:
        for state in "pending", "stored", "refused":
            owed = select(*columns).filter_by(destination=destination, state=state)
            sizes[destination, state], due_at, postponements = session.execute(owed).one()
            if state == "pending":
                # A result that is put off is never long overdue, but has waited out its earlier pauses.
                paused = sum(outbox.pause(each).total_seconds() for each in range(1, postponements or 0))
                waits[destination] = max(_seconds_since(due_at), paused)
    yield _gauge("outbox", "Results that are not yet delivered", "destination state", sizes)
    yield _gauge("outbox_age_seconds", "The longest wait of a pending result", "destination", waits)


def _events(session: Session) -> Gauges:
    last_id, _ = audit.head(session)
    recent = select(AuditEvent.action, func.count()).where(_is_recent(session))
    counts = dict(session.execute(recent.group_by(AuditEvent.action)).all())
    meaning = f"Audit rows of the last 15 minutes, among the newest {RECENT_ROWS}"
    yield _gauge("recent_events", meaning, "action", {action: counts.get(action, 0) for action in EVENTS})
    yield _gauge("audit_rows", "The length of the audit log", "", {(): last_id})


def _received(session: Session) -> Gauges:
    """Yield the time since the last study began to arrive or, before any has, since the node first ran."""
    first_row = session.scalar(select(AuditEvent.at).order_by(AuditEvent.id).limit(1))
    began = datetime.fromisoformat(first_row).replace(tzinfo=None) if first_row else None
    ages = {}
    for priority in "live", "bulk":
        newest = select(Study.received_at).filter_by(bulk=priority == "bulk").order_by(Study.id.desc())
        ages[priority] = _seconds_since(session.scalar(newest.limit(1)) or began)
    yield _gauge("received_age_seconds", "The time since a new study last arrived", "priority", ages)


def _turnaround(session: Session) -> Gauges:
    """Yield the time from last image to delivery, of recent live studies that waited for no person."""
    delivered = (
        select(AuditEvent.study_uid, AuditEvent.id)
        .join(Study, Study.study_uid == AuditEvent.study_uid)
        .where(_is_recent(session), AuditEvent.action == "study.delivered", ~Study.bulk)
        .order_by(AuditEvent.id.desc())
    )
    recent = session.execute(delivered.limit(RECENT_STUDIES)).all()
    recent_ids = {row.id for row in recent}
    steps = select(AuditEvent.id, AuditEvent.study_uid, AuditEvent.action, AuditEvent.at).where(
        AuditEvent.study_uid.in_([row.study_uid for row in recent]),
        AuditEvent.action.in_(["image.stored", "study.delivered", *WAITS_FOR_A_PERSON]),
    )
    last_image: dict[str | None, datetime] = {}
    seconds = []
    for row_id, study_uid, action, at in session.execute(steps.order_by(AuditEvent.id)):
        start = last_image.pop(study_uid, None)
        if action == "image.stored":
            last_image[study_uid] = datetime.fromisoformat(at)
        elif start and row_id in recent_ids:
            seconds.append((datetime.fromisoformat(at) - start).total_seconds())
    ordered = sorted(seconds) or [math.nan]  # That is how Prometheus writes a percentile of nothing.
    percentiles = {str(each): ordered[math.ceil(each * len(ordered) / 100) - 1] for each in (50, 95, 100)}
    meaning = "The time from a live study's last image to its delivery"
    yield _gauge("turnaround_seconds", meaning, "percentile", percentiles)


def _is_recent(session: Session) -> ColumnElement[bool]:
    last_id, _ = audit.head(session)
    return (AuditEvent.id > last_id - RECENT_ROWS) & (AuditEvent.at >= (now() - RECENT).isoformat())


def _seconds_since(moment: datetime | None) -> float:
    return max((now() - moment).total_seconds(), 0) if moment else 0


def _gauge(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"scopenode_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        gauge.add_metric(key if isinstance(key, tuple) else [key], value)
    return gauge
