"""Puts the node's parts together."""

import errno
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from sqlalchemy.exc import SQLAlchemyError

from dicom_node import __version__
from dicom_node.errors import UserError
from dicom_node.ledger import audit
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.registry import bundle_store
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import outbox, retention
from dicom_node.network.delivery import DeliveryTask
from dicom_node.network.ingest import Ingest
from dicom_node.network.scp.server import Receiver
from dicom_node.network.syslog import Forwarder
from dicom_node.periodic import PeriodicTask
from dicom_node.server import scheduler
from dicom_node.server.embedded_worker import EmbeddedWorker
from dicom_node.settings import Settings
from models.card import BundleError, Card, check_installed, copy_backbones

log = logging.getLogger(__name__)


@contextmanager
def running(settings: Settings, stopping: threading.Event) -> Iterator[None]:
    with ExitStack() as stack:
        # Both ports first: if another node has them, its files must be left alone.
        _listen(settings.host, settings.port, "--port").close()
        http_socket = stack.enter_context(_listen(settings.http_host, settings.http_port, "--http-port"))

        settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
        ledger, spool, checkpoints = (
            Ledger(settings, create=True),
            Spool(settings.spool),
            Checkpoints(settings),
        )
        checkpoints.create_key()
        with ledger.write() as session:
            audit.record(session, "node.started", version=__version__, audit_key=checkpoints.public_key)
            outbox.redirect_orphans(session, settings.destinations)
            bundles = [(each.card, each.status) for each in bundle_store.start_node(session, settings)]
        checkpoints.write(ledger)
        stack.callback(_record_stop, ledger, checkpoints)

        receiver = Receiver(Ingest(settings, ledger, spool))
        receiver.start()

        duties = _duties(settings, ledger, spool, checkpoints, stopping)
        if not settings.broker_url:
            worker = EmbeddedWorker(settings, ledger)
            duties.append(PeriodicTask("Analysis", worker.keep_running, every=0.2))
            stack.callback(worker.stop)
        for duty in duties:
            stack.enter_context(duty.running(stopping))
        stack.callback(receiver.stop)

        # Only now, so that DICOM does not wait for the web framework to load.
        from dicom_node.console.server import serving

        stack.enter_context(serving(settings, ledger, spool, http_socket))
        _announce(settings, bundles)
        yield
    log.info("Stopped")


def _duties(
    settings: Settings, ledger: Ledger, spool: Spool, checkpoints: Checkpoints, stopping: threading.Event
) -> list[PeriodicTask]:
    look = threading.Event()
    closing = PeriodicTask("Closing studies", partial(scheduler.advance_studies, ledger, settings, look.set))
    waking = PeriodicTask("Waking workers", scheduler.Waker(ledger, settings))
    couriers = {
        each.ae_title: PeriodicTask(
            f"Delivery to {each.ae_title}", DeliveryTask(settings, ledger, checkpoints, each, stopping)
        )
        for each in settings.destinations
    }
    duties = [
        closing,
        waking,
        *couriers.values(),
        PeriodicTask(
            "Watching the ledger",
            scheduler.Lookout(ledger, closing, waking, couriers),
            every=0.05,
            wake_up=look,
        ),
        PeriodicTask("Signing the audit log", partial(checkpoints.write, ledger), every=10),
        PeriodicTask(
            "The purge", partial(retention.purge, ledger, spool, settings.purge_after_days), every=5
        ),
        PeriodicTask("Tidying the spool", partial(retention.tidy, ledger, spool), every=600),
    ]
    if settings.syslog:
        duties.append(PeriodicTask("Forwarding the audit log", Forwarder(settings, settings.syslog, ledger)))
    return duties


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


def _announce(settings: Settings, bundles: list[tuple[Card, str]]) -> None:
    for card, status in bundles:
        log.info("The %s pipeline uses %s, %s", card.pipeline, card.title, status)
        try:
            if settings.broker_url:
                copy_backbones(card.backbones, target=bundle_store.backbones(settings.spool))
            else:
                copy_backbones(card.backbones, source=bundle_store.backbones(settings.spool))
                check_installed(card.backbones)
        except BundleError as error:
            log.warning("%s Until then, its images are reported as not assessed.", error.message)
    if not settings.senders and not settings.destinations:
        log.warning("No peer is configured, so every caller is refused. Name one with --destination.")
    for destination in settings.destinations:
        if destination.allow_research:
            log.info("Results go to %s", destination)
        elif destination.results:
            log.warning(
                "Results for research use stay on the node: %s has not opted in. "
                "To send them, add --allow-research, or allow_research = true in the settings.",
                destination,
            )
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
