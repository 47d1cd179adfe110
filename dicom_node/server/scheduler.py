"""This module does what the ledger says is due: it closes studies, queues deliveries and wakes workers."""

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from celery import Celery
from kombu.exceptions import KombuError
from sqlalchemy import DateTime, Select, bindparam, func, select

from dicom_node.ledger import broker
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.registry import shadow
from dicom_node.ledger.studies import dispatch, jobs, outbox, quiet_period
from dicom_node.ledger.tables import Delivery, Job, State, Study, now
from dicom_node.periodic import PausedError, PeriodicTask
from dicom_node.settings import Settings
from models.plugins import PIPELINES

REMINDER_SECONDS = 2
MAX_WAKE_UPS = 64


class LedgerWatcher:
    """The watcher asks the ledger in one cheap query what has fallen due, and wakes the task in charge."""

    def __init__(
        self,
        ledger: Ledger,
        closing: PeriodicTask,
        waking: PeriodicTask,
        deliveries: Mapping[str, PeriodicTask],
    ) -> None:
        moment = bindparam("now", type_=DateTime)
        # Each query gives the latest due time, which changes when more falls due. Whatever they miss, a task
        # finds within its own period.
        queries: list[tuple[PeriodicTask, Select[Any]]] = [
            (
                closing,
                select(func.max(Study.closes_at)).where(
                    Study.state == State.RECEIVING, Study.closes_at <= moment
                ),
            ),
            (closing, select(func.max(Study.closes_at)).where(Study.state == State.REPORTED)),
        ]
        for pipeline in PIPELINES:
            live = select(func.max(Job.due_at)).filter_by(pipeline=pipeline, bulk=False)
            queries.append((waking, live.where(Job.due_at <= moment)))
        for ae_title, delivery in deliveries.items():
            owed = select(func.max(Delivery.due_at)).filter_by(destination=ae_title, state="pending")
            queries.append((delivery, owed.where(Delivery.due_at <= moment)))
        self.ledger = ledger
        self.tasks = [task for task, _ in queries]
        self.query = select(*(query.scalar_subquery() for _, query in queries))
        self.seen: Sequence[object] = [None] * len(queries)

    def __call__(self) -> None:
        with self.ledger.engine.connect() as connection:
            due_times = connection.execute(self.query, {"now": now()}).one()
        for task, due_time, before in zip(self.tasks, due_times, self.seen, strict=True):
            if due_time and due_time != before:
                task.wake_up.set()
        self.seen = due_times


def advance_studies(ledger: Ledger, settings: Settings, on_change: Callable[[], None]) -> None:
    """Close the studies that have fallen quiet, and queue the results of those that are reported."""
    with ledger.read() as session:
        if not quiet_period.quiet_studies(session) and not dispatch.reported(session):
            return
    with ledger.write() as session:
        for study in quiet_period.quiet_studies(session):
            quiet_period.close(session, study, settings.quiet_period)
        for study in dispatch.reported(session):
            dispatch.dispatch(session, study, settings.destinations)
    on_change()


def correct_due_times(ledger: Ledger, settings: Settings) -> None:
    """Bring forward whatever waits longer than it ever should, since the clock has jumped."""
    with ledger.write() as session:
        quiet_period.shorten_impossible_waits(session, settings.quiet_period)
        jobs.shorten_impossible_waits(session)
        for destination in settings.destinations:
            outbox.shorten_impossible_waits(session, destination)
        shadow.shorten_impossible_waits(session)


def follow_destinations(ledger: Ledger, settings: Settings) -> None:
    """Suspend or resume deliveries, as their destinations have left the settings or come back."""
    with ledger.write() as session:
        dispatch.follow_settings(session, settings.destinations)


class WorkerNotifier:
    """The notifier sends workers a Celery message for each job that falls due.

    It also sends reminders while any job waits, since messages get lost.
    """

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.ledger = ledger
        self.app = Celery(set_as_current=False, config_source=broker.configuration(settings))
        self.announced: dict[str, set[tuple[int, datetime]]] = {pipeline: set() for pipeline in PIPELINES}
        self.woken_at = dict.fromkeys(PIPELINES, 0.0)

    def __call__(self) -> None:
        for pipeline in PIPELINES:
            with self.ledger.read() as session:
                due = set(jobs.due(session, pipeline, MAX_WAKE_UPS) or shadow.due(session, pipeline, limit=1))
            messages = len(due - self.announced[pipeline])
            if due and not messages and time.monotonic() - self.woken_at[pipeline] > REMINDER_SECONDS:
                messages = 1
            for _ in range(messages):
                try:
                    broker.wake(self.app, pipeline)
                except KombuError as error:
                    raise PausedError(f"Cannot reach the broker ({error}). Check broker_url.") from error
                self.woken_at[pipeline] = time.monotonic()
            self.announced[pipeline] = due
