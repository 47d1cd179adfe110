"""Does whatever the ledger says is due: closes quiet studies, queues deliveries, wakes workers."""

import time
from datetime import datetime

from celery import Celery
from kombu.exceptions import KombuError

from dicom_node.ledger import broker, jobs, outbox, shadow, studies
from dicom_node.ledger.database import Ledger
from dicom_node.service import PausedError
from dicom_node.settings import Settings
from models.card import PIPELINES

REMINDER_SECONDS = 2
MAX_WAKE_UPS = 64


def advance_studies(ledger: Ledger, settings: Settings) -> None:
    with ledger.read() as session:
        if not studies.quiet(session) and not outbox.reported(session):
            return
    with ledger.write() as session:
        for study in studies.quiet(session):
            studies.close(session, study)
        for study in outbox.reported(session):
            outbox.dispatch(session, study, settings.destinations)


class Waker:
    """Sends a message for each job that falls due, and reminders while any waits, since messages get lost."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.ledger = ledger
        self.app = Celery(set_as_current=False, config_source=broker.configuration(settings))
        self.announced: dict[str, set[tuple[int, datetime]]] = {pipeline: set() for pipeline in PIPELINES}
        self.woken_at = dict.fromkeys(PIPELINES, 0.0)

    def __call__(self) -> None:
        for pipeline in PIPELINES:
            with self.ledger.read() as session:
                due = set(jobs.due(session, pipeline, MAX_WAKE_UPS) or shadow.due(session, pipeline, limit=1))
            remind = bool(due) and time.monotonic() - self.woken_at[pipeline] > REMINDER_SECONDS
            for _ in range(len(due - self.announced[pipeline]) or remind):
                try:
                    broker.wake(self.app, pipeline)
                except KombuError as error:
                    raise PausedError(f"Cannot reach the broker ({error}). Check broker_url.") from error
                self.woken_at[pipeline] = time.monotonic()
            self.announced[pipeline] = due
