"""This module runs the console in a thread of the node."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from sqlalchemy import select

from dicom_node.console import address
from dicom_node.console.app import create_app
from dicom_node.errors import UserError
from dicom_node.ledger.tables import Account
from dicom_node.network.ingest import Ingest
from dicom_node.settings import Settings
lazy from dicom_node.console.auth.certificate import self_signed

log = logging.getLogger(__name__)


@contextmanager
def serving(ingest: Ingest, listener: socket.socket, problems: Callable[[], list[str]]) -> Iterator[None]:
    """Serve the console while the block lasts. `problems` lists what keeps the node from working."""
    settings = ingest.settings
    certificate, key = _certificate(settings)
    app = create_app(ingest, problems)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,  # A search's address holds a patient's name.
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=3,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        ssl_keyfile_password="",  # Or OpenSSL would ask at the terminal.
    )
    try:
        config.load()
    except OSError as error:
        raise UserError(
            f"Cannot use the certificate {certificate} with the key {key or 'in it'}: {error.strerror}. "
            "Both must be readable PEM files that belong together, and the key must have no password."
        ) from error
    server = uvicorn.Server(config)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Connections inherit it.
    thread = threading.Thread(target=server.run, args=([listener],), name="Console", daemon=True)
    thread.start()
    try:
        address.save_url(settings)
        log.info("The console is at %s", address.console_url(settings))
        with ingest.ledger.read() as session:
            if not session.scalar(select(Account.name).limit(1)):
                log.info("It has no login yet. Add one: scopenode users add NAME --role administrator")
        yield
    finally:
        app.state.room_watcher.is_stopping = True  # The server waits for its streams to end.
        server.should_exit = True
        thread.join(5)


def _certificate(settings: Settings) -> tuple[Path | None, Path | None]:
    """Return the files of the certificate and its key, and make them if HTTPS lacks any."""
    if settings.http_certificate or not address.is_encrypted(settings):
        return settings.http_certificate, settings.http_private_key

    certificate, key, fingerprint = self_signed(settings)
    log.warning(
        "The console uses a certificate of its own making, %s, so browsers will warn. Its SHA-256 is %s. "
        "To use the hospital's, set http_certificate and http_private_key.",
        certificate,
        fingerprint,
    )
    return certificate, key
