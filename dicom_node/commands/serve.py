"""`scopenode serve` runs a node."""

import signal
import threading
from pathlib import Path
from typing import Any

import click

from dicom_node.commands.options import config_option, data_dir_option, destination_option, destinations_from
from dicom_node.errors import UserError
from dicom_node.logs import start_logging
from dicom_node.settings import Settings
lazy from dicom_node.server.node import running


@click.command()
@config_option
@data_dir_option
@click.option("--host", help="The address to listen on for DICOM [127.0.0.1].")
@click.option("--port", type=int, help="The DICOM port [11112].")
@click.option("--http-host", help="The console's address; beyond loopback it uses HTTPS [127.0.0.1].")
@click.option("--http-port", type=int, help="The port of the console, /healthz and /metrics [8080].")
@click.option("--hl7-port", type=int, help="The port for HL7 messages from the peers' hosts [none].")
@click.option("--hl7-sender", multiple=True, metavar="HOST", help="Another host that may send HL7 messages.")
@destination_option
@click.option("--allow-research", is_flag=True, help="Send that PACS the results of unvalidated bundles.")
@click.option("--quiet-period", type=float, metavar="SECONDS", help="The silence that closes a study [30].")
def serve(
    config: Path | None,
    destination: str | None,
    allow_research: bool,
    hl7_sender: tuple[str, ...],
    **flags: Any,
) -> None:
    """Receive studies, analyse them and deliver the results, until interrupted."""
    if allow_research and not destination:
        raise UserError(
            "--allow-research needs --destination. In a file, set allow_research on a destination."
        )
    flags["hl7_senders"] = hl7_sender or None
    settings = Settings.load(config, destinations=destinations_from(destination, allow_research), **flags)
    start_logging()
    stopping = threading.Event()
    for interruption in signal.SIGINT, signal.SIGTERM:
        signal.signal(interruption, lambda *_: stopping.set())

    with running(settings, stopping):
        stopping.wait()
