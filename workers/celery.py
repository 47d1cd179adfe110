"""The Celery app. It reads the node's settings, from SCOPENODE_CONFIG and SCOPENODE_* variables."""

import logging
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import click
from celery import Celery, signals
from kombu.exceptions import KombuError
from sqlalchemy.exc import SQLAlchemyError

from dicom_node.errors import cause
from dicom_node.ledger import broker, heartbeats
from dicom_node.logs import protect_patient_data
from dicom_node.periodic import PeriodicTask
from dicom_node.settings import Settings
from models.card import PIPELINES, PipelineName
from workers.worker import Worker

log = logging.getLogger(__name__)

try:
    protect_patient_data()
    settings = Settings.load()
    worker = Worker(settings)
except click.ClickException as error:
    sys.exit(f"Error: {error.message}")

stopping = threading.Event()
app = Celery("scopenode", config_source=broker.configuration(settings))


@app.task(name=broker.TASK)
def work(pipeline: PipelineName) -> None:
    try:
        if worker.work(pipeline):
            with suppress(KombuError):  # The node sends reminders.
                broker.wake(app, pipeline)  # There may be more; other queues get their turn first.
    except SQLAlchemyError as error:
        log.warning("The database fails: %s. The study will be tried again.", cause(error))


@signals.worker_ready.connect
def load_models(**_: Any) -> None:
    """Before the first study, and after any fork."""
    served = [pipeline for pipeline in PIPELINES if pipeline in app.amqp.queues.consume_from]
    PeriodicTask("The worker's heartbeat", partial(worker.beat, served), heartbeats.INTERVAL_SECONDS).start(
        stopping
    )
    with suppress(SQLAlchemyError):  # They are then loaded for the first study.
        for pipeline in served:
            worker.analyst(pipeline)
        worker.beat(served)
    log.info("A worker is ready")


@signals.worker_shutdown.connect
def sign_off(**_: Any) -> None:
    stopping.set()
    with suppress(SQLAlchemyError):
        worker.beat([])
