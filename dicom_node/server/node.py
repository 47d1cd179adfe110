"""This module puts the node's parts together, and starts and stops them in order."""

import errno
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from sqlalchemy.exc import SQLAlchemyError

from dicom_node import __version__
from dicom_node.errors import UserError
from dicom_node.ledger import audit, node_status
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.database import Ledger, sole_node
from dicom_node.ledger.node_status import BugRecorder
from dicom_node.ledger.registry import bundle_store
from dicom_node.ledger.studies import origins, retention
from dicom_node.network.catch_up import CatchUpTask
from dicom_node.network.clients.connect import client_for
from dicom_node.network.delivery import DeliveryTask
from dicom_node.network.ingest import Ingest
from dicom_node.network.merge_confirmation import MergeConfirmation
from dicom_node.network.reconciliation import reconcile_waiting
from dicom_node.network.scp.server import Receiver
from dicom_node.network.syslog import Forwarder
from dicom_node.periodic import PeriodicTask
from dicom_node.server import scheduler
from dicom_node.server.embedded_worker import EmbeddedWorker
from dicom_node.server.health import Health
from dicom_node.server.receivers import Receivers
from dicom_node.settings import Settings
from models.card import BundleError, Card, check_installed
lazy from dicom_node.console.server import serving
lazy from dicom_node.network.hl7.listener import Listener

PEER_STUCK_SECONDS = 180
"""A task that talks to a peer may take this long, which is more than the timeout of any request."""
RETRIEVAL_STUCK_SECONDS = 900
"""A PACS may be silent for ten minutes while it brings a study back from slow storage."""

log = logging.getLogger(__name__)


@contextmanager
def running(settings: Settings, stopping: threading.Event) -> Iterator[None]:
    """Run a node for as long as the block lasts."""
    with ExitStack() as stack:
        # The ports are tried first: if another node has them, its files must be left alone.
        _listen(settings.host, settings.port, "--port").close()
        http_socket = stack.enter_context(_listen(settings.http_host, settings.http_port, "--http-port"))
        hl7_socket = None
        if settings.hl7_port == settings.port:
            raise UserError("HL7 needs a port of its own. Choose another with --hl7-port.")
        if settings.hl7_port:
            hl7_socket = stack.enter_context(_listen(settings.host, settings.hl7_port, "--hl7-port"))
        stack.enter_context(sole_node(settings.data_dir))

        ledger = Ledger(settings, create=True)
        spool = ledger.open_spool()
        # This fails for a missing GPU, so it comes before the node counts as started or takes an image.
        worker = None if settings.broker_url else EmbeddedWorker(settings, ledger)
        checkpoints = Checkpoints(settings)
        checkpoints.create_key()
        bundles = _record_start(ledger, checkpoints)
        stack.callback(_record_stop, ledger, checkpoints)
        health = Health(ledger, spool, stack.enter_context(closing(BugRecorder())))

        ingest = Ingest(settings, ledger, spool)
        receivers = Receivers(settings)
        stack.callback(receivers.stop)
        receiver = Receiver(ingest, receivers.read)
        receiver.start()

        tasks = [*health.checks, *_tasks(ingest, checkpoints, stopping)]
        tasks += [
            PeriodicTask(f"Receiver process {number}", process.keep_running, every=0.2)
            for number, process in enumerate(receivers.processes, 1)
        ]
        if worker:
            tasks.append(PeriodicTask("Analysis", worker.keep_running, every=0.2))
            stack.callback(worker.stop)
        health.tasks = tasks
        for task in tasks:
            stack.enter_context(task.running(stopping))
        stack.callback(receiver.stop)
        if hl7_socket:
            listener = Listener(ingest, hl7_socket)
            listener.start()
            stack.callback(listener.stop)

        # The web framework loads only now, so that DICOM does not wait for it.
        stack.enter_context(serving(ingest, http_socket, health.problems))
        _log_start(settings, bundles)
        yield
    log.info("Stopped")


def _tasks(ingest: Ingest, checkpoints: Checkpoints, stopping: threading.Event) -> list[PeriodicTask]:
    """Return the node's periodic tasks, apart from its health checks and its own worker."""
    settings = ingest.settings
    ledger = ingest.ledger
    spool = ingest.spool
    check_ledger = threading.Event()
    closing_task = PeriodicTask(
        "Closing studies", partial(scheduler.advance_studies, ledger, settings, check_ledger.set)
    )
    waking_task = PeriodicTask("Waking workers", scheduler.WorkerNotifier(ledger, settings))
    clients = {destination: client_for(settings, destination) for destination in settings.destinations}
    deliveries = {
        destination.ae_title: PeriodicTask(
            f"Delivery to {destination.ae_title}",
            DeliveryTask(client, ledger, spool, checkpoints, stopping),
            stuck_after=PEER_STUCK_SECONDS,
        )
        for destination, client in clients.items()
    }
    watcher = scheduler.LedgerWatcher(ledger, closing_task, waking_task, deliveries)
    tasks = [
        closing_task,
        waking_task,
        *deliveries.values(),
        PeriodicTask("Watching the ledger", watcher, every=0.05, wake_up=check_ledger),
        PeriodicTask("Following the clock", partial(scheduler.correct_due_times, ledger, settings), every=3),
        PeriodicTask(
            "Following the destinations", partial(scheduler.follow_destinations, ledger, settings), every=10
        ),
        PeriodicTask(
            "Sending after the restore",
            partial(reconcile_waiting, ledger, clients),
            stuck_after=PEER_STUCK_SECONDS,
        ),
        PeriodicTask(
            "Confirming merges", MergeConfirmation(ledger, clients), every=2, stuck_after=PEER_STUCK_SECONDS
        ),
        PeriodicTask("Expiring orders", partial(retention.expire_orders, ledger, settings), every=60),
        PeriodicTask("Signing the audit log", partial(checkpoints.write, ledger), every=10),
        PeriodicTask("The purge", partial(retention.purge, ledger, spool, settings), every=2),
        PeriodicTask("Tidying the spool", retention.OrphanCleaner(ledger, spool), every=60),
    ]
    tasks += [
        PeriodicTask(
            f"Catching up with {destination.ae_title}",
            CatchUpTask(client, ingest, stopping),
            every=60 * destination.catch_up_minutes,
            stuck_after=RETRIEVAL_STUCK_SECONDS,
        )
        for destination, client in clients.items()
        if destination.catch_up_days
    ]
    if settings.syslog:
        tasks.append(PeriodicTask("Forwarding the audit log", Forwarder(settings, settings.syslog, ledger)))
    return tasks


def _record_start(ledger: Ledger, checkpoints: Checkpoints) -> list[tuple[Card, str]]:
    """Enter this node's settings in the ledger, and return each active bundle's card and status."""
    settings = ledger.settings
    with ledger.write() as session:
        audit.record(session, "node.started", version=__version__, audit_key=checkpoints.public_key)
        node_status.forget_bug(session)
        for destination in settings.destinations:
            if destination.former_ae_title:
                origins.take_over(session, destination)
        bundles = [(each.card, each.status) for each in bundle_store.start_node(session, settings)]
    checkpoints.write(ledger)
    return bundles


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"the port is in use. Stop the program that has it, or choose another with {flag}"
        elif error.errno == errno.EACCES:
            problem = f"the port needs privileges. Choose one above 1023 with {flag}"
        else:
            problem = "the address is not this machine's. Set the host to one that is, or to 0.0.0.0"
        raise UserError(f"Cannot listen on {host}:{port}: {problem}.") from error


def _log_start(settings: Settings, bundles: list[tuple[Card, str]]) -> None:
    """Log the bundles and peers in use, and warn of settings that keep results from arriving."""
    for card, status in bundles:
        log.info("The %s pipeline uses %s, %s", card.pipeline, card.title, status)
        try:
            if not settings.broker_url:
                check_installed(card.backbones)
        except BundleError as error:
            log.warning("%s Until then, its images are reported as not assessed.", str(error))
    if not settings.senders and not settings.destinations:
        log.warning("No peer is configured, so every caller is refused. Name one with --destination.")
    for sender in settings.senders:
        if settings.destinations and not origins.destinations_for(sender.ae_title, settings.destinations):
            log.warning(
                "No destination gets the results of studies from %s. Add it to one's origins.",
                sender.ae_title,
            )
    for destination in settings.destinations:
        if origins.lacks_origins(destination, settings.destinations):
            log.warning("%s gets no results, since it has no origins. Name the PACS there.", destination)
        elif destination.allow_research:
            log.info("Results go to %s", destination)
        elif destination.results:
            log.warning(
                "Results for research use stay on the node: %s has not opted in. "
                "To send them, add --allow-research, or allow_research = true in the settings.",
                destination,
            )
    if settings.hl7_port:
        log.info("HL7 messages are taken on %s:%d", settings.host, settings.hl7_port)
    log.info(
        "Listening as %s on %s:%d, with data in %s",
        settings.ae_title,
        settings.host,
        settings.port,
        settings.data_dir,
    )


def _record_stop(ledger: Ledger, checkpoints: Checkpoints) -> None:
    with suppress(SQLAlchemyError, OSError):  # The node must be able to stop while its database is down.
        with ledger.write() as session:
            audit.record(session, "node.stopped")
        checkpoints.write(ledger)
    ledger.engine.dispose()
