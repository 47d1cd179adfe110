"""This module builds the Celery app, from the settings in SCOPENODE_CONFIG and SCOPENODE_* variables."""

import logging
import os
import sys
import threading
import traceback
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Celery, signals
from kombu.exceptions import KombuError
from sqlalchemy.exc import SQLAlchemyError

from dicom_node.errors import cause, is_outage, log_bug, place
from dicom_node.ledger import broker, heartbeats
from dicom_node.ledger.node_status import BugRecorder
from dicom_node.logs import protect_patient_data
from dicom_node.periodic import PeriodicTask
from dicom_node.settings import Settings
from models.errors import ScopeNodeError
from models.plugins import PIPELINES, PipelineName
from workers.processes import FurtherProcesses
from workers.slots import Slots
from workers.watchdog import LOADING_SECONDS
from workers.worker import Worker

STUDIES_AT_ONCE = {"cpu": 2, "cuda": 8}
"""One study's images keep the networks busy while another's results are written. A GPU needs more."""
CORES_PER_BUILDER = 4
MAX_BUILDERS = 4

log = logging.getLogger(__name__)

try:
    protect_patient_data()
    settings = Settings.load()
    worker = Worker(settings)
except ScopeNodeError as error:
    sys.exit(f"Error: {error}")

bugs = BugRecorder()
stopping = threading.Event()
threads = ThreadPoolExecutor(max(STUDIES_AT_ONCE.values()), "study")
in_hand: set[Future[None]] = set()
further_processes = FurtherProcesses()
app = Celery("scopenode", config_source=broker.configuration(settings))


@app.task(name=broker.TASK)
def work(pipeline: PipelineName) -> None:
    """Give a wake-up call to a thread, and take the next only once there is room for another study.

    Celery's own pool of threads would need its size before the device is known.
    """
    in_hand.difference_update([each for each in in_hand if each.done()])
    in_hand.add(threads.submit(attend, pipeline))
    if len(in_hand) >= worker.slots.count:
        wait(in_hand, return_when=FIRST_COMPLETED)


def attend(pipeline: PipelineName) -> None:
    """Work on the next study of a pipeline, if the ledger has one."""
    try:
        if worker.work(pipeline):
            with suppress(KombuError):  # The node sends reminders.
                broker.wake(app, pipeline)  # There may be more; other queues get their turn first.
    except Exception as error:  # Celery would log its message, which may hold patient data.
        if is_outage(error):
            log.warning("The database or the spool fails: %s. The study will be tried again.", cause(error))
        else:
            log_bug("A worker", error)


@signals.worker_init.connect
def choose_runtime(**_signal: Any) -> None:
    """Exit before taking any study if the settings ask for a device that this machine lacks."""
    try:
        runtime = worker.models.runtime
    except ScopeNodeError as error:  # Celery would log any other exception from a signal, and carry on.
        sys.exit(f"Error: {error}")
    further_processes.share(runtime, settings.worker_processes)


@signals.worker_ready.connect
def load_models(**_: Any) -> None:
    """Start the worker's own tasks and load its models, before the first study and after any fork."""
    runtime = worker.models.runtime
    worker.slots = Slots(STUDIES_AT_ONCE[runtime.device.type])
    builders = min(max(runtime.threads // CORES_PER_BUILDER, 1), MAX_BUILDERS)
    worker.reporter.builder.start(builders, runtime.niceness)
    served = [pipeline for pipeline in PIPELINES if pipeline in app.amqp.queues.consume_from]
    further_processes.start(served)
    PeriodicTask("The worker's heartbeat", partial(beat, served), heartbeats.INTERVAL_SECONDS).start(stopping)
    PeriodicTask("The worker's watchdog", exit_if_stalled).start(stopping)
    with suppress(SQLAlchemyError), worker.watchdog.watching():  # They are then loaded for the first study.
        for pipeline in served:
            worker.watchdog.allow(LOADING_SECONDS)
            worker.analyst(pipeline)
        worker.beat(served)
    log.info("A worker is ready, on %s in %s", str(runtime.device), runtime.precision_name)


@signals.worker_shutdown.connect
def sign_off(**_: Any) -> None:
    """Finish the studies in hand, and tell the ledger that this worker no longer serves any pipeline."""
    further_processes.stop()
    threads.shutdown()
    stopping.set()
    with suppress(SQLAlchemyError):
        beat([])


def beat(served: list[PipelineName]) -> None:
    """Write the worker's heartbeat, and any bugs that it has met since the last."""
    worker.beat(served)
    if bugs.waiting:
        with worker.ledger.write() as session:
            bugs.write(session)


def exit_if_stalled() -> None:
    """End a worker that hangs. No thread can be interrupted in a read, so only a new process helps."""
    for thread in worker.watchdog.stalled_threads:
        stack = traceback.extract_stack(sys._current_frames()[thread])
        log.error("The worker hangs at %s, and exits so that it is replaced.", place(stack))
        os._exit(os.EX_TEMPFAIL)
