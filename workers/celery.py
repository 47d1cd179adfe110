"""The Celery app. It reads the node's settings, from SCOPENODE_CONFIG and SCOPENODE_* variables."""

import logging
import sys
from typing import Any

import click
from celery import Celery, signals
from sqlalchemy.exc import SQLAlchemyError

from dicom_node.cli import protect_patient_data
from dicom_node.ledger import broker
from dicom_node.ledger.database import cause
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

app = Celery("scopenode", config_source=broker.configuration(settings))


@app.task(name=broker.TASK)
def work(pipeline: PipelineName) -> None:
    try:
        if worker.work(pipeline):
            broker.wake(app, pipeline)  # There may be more; other queues get their turn first.
    except SQLAlchemyError as error:
        log.warning("The database fails: %s. The study will be tried again.", cause(error))


@signals.worker_ready.connect
def load_models(**_: Any) -> None:
    """Before the first study, and after any fork."""
    for pipeline in PIPELINES:
        if pipeline in app.amqp.queues.consume_from:
            worker.analyst(pipeline)
    log.info("A worker is ready")
