"""Puts the node's parts together."""

import errno
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import uvicorn
from sqlalchemy.exc import SQLAlchemyError

from dicom_node import __version__, service, sweeper
from dicom_node.console.app import create_app
from dicom_node.embedded_worker import EmbeddedWorker
from dicom_node.errors import UserError
from dicom_node.ledger import audit, outbox
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.network.courier import Courier
from dicom_node.network.receiver import Receiver
from dicom_node.settings import Settings
from models.card import PIPELINES, Bundle, BundleError, check_installed

log = logging.getLogger(__name__)


@contextmanager
def running(settings: Settings, stopping: threading.Event) -> Iterator[None]:
    with ExitStack() as stack:
        # Both ports first: if another node has them, its files must be left alone.
        _listen(settings.host, settings.port, "--port").close()
        http_socket = stack.enter_context(_listen(settings.http_host, settings.http_port, "--http-port"))
        bundles = (
            [] if settings.broker_url else [Bundle.open(settings.bundle_folder(p), p) for p in PIPELINES]
        )

        settings.data_dir.mkdir(parents=True, exist_ok=True)
        ledger, spool = Ledger(settings, create=True), Spool(settings.spool)
        with ledger.write() as session:
            audit.record(session, "node.started", version=__version__)
            outbox.redirect_orphans(session, settings.destinations)
        stack.callback(_record_stop, ledger, settings)

        receiver = Receiver(settings, ledger, spool)
        receiver.start()

        duties: dict[str, Callable[[], None]] = {
            "Closing studies": partial(sweeper.advance_studies, ledger, settings),
            "Waking workers": sweeper.Waker(ledger, settings),
        }
        for destination in settings.destinations:
            if destination.allow_research:
                duties[f"Delivery to {destination.ae_title}"] = Courier(
                    settings, ledger, destination, stopping
                )
        if not settings.broker_url:
            worker = EmbeddedWorker(settings)
            duties["Analysis"] = worker.keep_running
            stack.callback(worker.stop)
        for name, duty in duties.items():
            stack.callback(service.repeat(name, duty, stopping).join, 5)
        stack.callback(stopping.set)
        stack.callback(receiver.stop)

        http = uvicorn.Server(
            uvicorn.Config(create_app(ledger), log_config=None, access_log=False, ws="none")
        )
        http_thread = threading.Thread(target=http.run, args=([http_socket],), daemon=True)
        http_thread.start()
        stack.callback(http_thread.join, 5)
        stack.callback(setattr, http, "should_exit", True)

        _announce(settings, bundles)
        yield
    log.info("Stopped")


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


def _announce(settings: Settings, bundles: list[Bundle]) -> None:
    for bundle in bundles:
        log.info("The %s pipeline uses %s, for research use", bundle.card.pipeline, bundle.card.title)
        try:
            check_installed(bundle.card.backbones)
        except BundleError as error:
            log.warning("%s Until then, its images are reported as not assessed.", error.message)
    if not settings.senders and not settings.destinations:
        log.warning("No peer is configured, so every caller is refused. Name one with --destination.")
    for destination in settings.destinations:
        if destination.allow_research:
            log.info("Results go to %s", destination)
        else:
            log.warning(
                "Results are for research use and stay on the node: %s has not opted in. "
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


def _record_stop(ledger: Ledger, settings: Settings) -> None:
    with suppress(SQLAlchemyError, OSError):  # The node must be able to stop while its database is down.
        with ledger.write() as session:
            audit.record(session, "node.stopped")
        with ledger.read() as session:
            audit.checkpoint(session, settings.data_dir)
    ledger.engine.dispose()
