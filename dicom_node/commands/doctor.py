"""`scopenode doctor` checks a node's set-up, and says how to mend each fault."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import click
from cryptography import x509
from kombu import Connection
from kombu.exceptions import KombuError
from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError

from dicom_node.commands.options import config_option, data_dir_option, destination_option, destinations_from
from dicom_node.console.address import is_loopback
from dicom_node.errors import UserError, cause
from dicom_node.ledger import broker, heartbeats, node_status
from dicom_node.ledger.database import SQLITE_FILE, Ledger, check_that_node_is_new
from dicom_node.ledger.registry import bundle_store, bundles
from dicom_node.ledger.spool import reserve
from dicom_node.ledger.studies import lifecycle, origins
from dicom_node.ledger.tables import Study
from dicom_node.network import syslog, tls
from dicom_node.network.clients.connect import probe
from dicom_node.network.hosts import addresses
from dicom_node.periodic import PeerError
from dicom_node.server.embedded_worker import worker_environment
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination, Hl7Sender, Sender, Syslog
from models.card import Bundle, check_installed
from models.errors import ScopeNodeError
from models.plugins import PIPELINES, PipelineName

LOW_SPACE_BYTES = 10 * 10**9
EXPIRY_NOTICE = timedelta(days=30)
INFERENCE_SECONDS = 180
"""A bundle has so long to load and answer twice."""


class CheckResult(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    message: str


Check = Callable[[], CheckResult]


@click.command()
@click.option("--no-inference", is_flag=True, help="Do not run the bundles, which takes some seconds.")
@destination_option
@config_option
@data_dir_option
def doctor(no_inference: bool, destination: str | None, config: Path | None, data_dir: Path | None) -> None:
    """Check settings, disk, database, broker, workers, bundles and peers. Exits 1 if any fails.

    Each active bundle runs once on its device, and is compared with float32 on the CPU.
    """
    settings = Settings.load(config, data_dir=data_dir, destinations=destinations_from(destination))
    checks = dict(_checks(settings, inference=not no_inference))
    failures = 0
    width = max(map(len, checks))
    with ThreadPoolExecutor(16) as pool:  # Each dead peer takes seconds.
        for name, (level, message) in zip(checks, pool.map(_run, checks.values()), strict=True):
            colour = {"ok": "green", "note": "yellow", "FAIL": "red"}[level]
            click.echo(f"{click.style(level.ljust(4), colour)}  {name:{width}}  {message}")
            if level == "FAIL":
                failures += 1
    if failures:
        raise click.ClickException(f"{failures} of {len(checks)} checks failed.")


def _checks(settings: Settings, inference: bool) -> Iterator[tuple[str, Check]]:
    """Yield the name and the function of each check that applies to these settings."""
    yield "Settings", partial(_settings, settings)
    yield "Node", partial(_node, settings)
    yield "Data folder", partial(_folder, settings.data_dir)
    if settings.spool_dir:
        yield "Spool", partial(_folder, settings.spool_dir)
    yield "Database", partial(_database, settings)
    yield "Broker", partial(_broker, settings)
    for pipeline in PIPELINES:
        yield f"Bundle for {pipeline}", partial(_bundle, settings, pipeline)
        if inference:
            yield f"Inference for {pipeline}", partial(_inference, settings, pipeline)
        yield f"Workers for {pipeline}", partial(_workers, settings, pipeline)
    if settings.tls.certificate:
        yield "TLS", partial(_certificate, settings, settings.tls.certificate)
    for destination in settings.destinations:
        yield f"Destination {destination.ae_title}", partial(_destination, settings, destination)
    for sender in settings.senders:
        yield f"Sender {sender.ae_title}@{sender.host}", partial(_sender, settings, sender)
    for engine in settings.hl7_senders:
        yield f"HL7 sender {engine.host}", partial(_hl7_sender, settings, engine)
    if settings.syslog:
        yield "Audit repository", partial(_syslog, settings, settings.syslog)


def _run(check: Check) -> CheckResult:
    try:
        return check()
    except ScopeNodeError as error:
        return CheckResult("FAIL", str(error))
    except (OSError, DBAPIError) as error:
        place = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
        return CheckResult("FAIL", f"{place}{cause(error)}. Check that it is there, and open to this user.")


def _settings(settings: Settings) -> CheckResult:
    peers: list[Destination | Sender] = [*settings.destinations, *settings.senders]
    if not peers:
        return CheckResult(
            "FAIL", "No peer is named, so every caller is refused. `scopenode init` shows how."
        )
    callers: list[Destination | Sender] = [*settings.dicom_destinations, *settings.senders]
    remote = [peer for peer in callers if _is_remote(peer.host)]
    if remote and any(map(is_loopback, addresses(settings.host))):
        return CheckResult(
            "FAIL", f'{remote[0].ae_title} cannot reach {settings.host}. Set host = "0.0.0.0".'
        )
    return CheckResult("ok", f"{settings.ae_title} at {settings.host}:{settings.port}")


def _node(settings: Settings) -> CheckResult:
    if _is_running(settings):
        return CheckResult("ok", f"Port {settings.port} is open")
    return CheckResult("note", f"Nothing listens at port {settings.port}. Start `scopenode serve`.")


def _folder(folder: Path) -> CheckResult:
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if not os.access(existing, os.W_OK | os.X_OK) or not existing.is_dir():
        return CheckResult(
            "FAIL", f"This user cannot write to {existing}. Choose another folder, or its owner."
        )
    tempfile.TemporaryFile(dir=existing).close()
    disk = shutil.disk_usage(existing)
    free = f"{folder} has {disk.free / 10**9:.1f} GB free"
    if disk.free < reserve(disk.total):
        return CheckResult("FAIL", f"{free}, so images are refused. Make room, or discard old studies.")
    if folder.exists() and any(each.stat().st_mode & 0o004 for each in folder.glob(f"{SQLITE_FILE}*")):
        return CheckResult("FAIL", f"Other users can read the database. Run `chmod -R go= {folder}`.")
    if disk.free < LOW_SPACE_BYTES:
        return CheckResult("note", f"{free}. Make room soon.")
    return CheckResult("ok", free)


def _database(settings: Settings) -> CheckResult:
    if not _has_ledger(settings):
        check_that_node_is_new(settings)
        return CheckResult("ok", "SQLite, which `scopenode serve` will create")
    ledger = Ledger(settings)
    stuck = (
        select(Study.state, func.count())
        .where(Study.state.in_(lifecycle.NEED_A_PERSON))
        .group_by(Study.state)
    )
    with ledger.write() as session:
        counts = ", ".join(f"{count} {state}" for state, count in session.execute(stuck))
        status = node_status.read(session)
        bug = node_status.recent_bug(session)
    if status.spool_id:
        ledger.open_spool()
    if bug:
        return CheckResult("FAIL", f"{bug}. Please report it.")
    if status.restore == "waiting":
        return CheckResult(
            "FAIL", "It was restored, and nothing is sent yet. Run `scopenode backup reconcile`."
        )
    if counts:
        return CheckResult("note", f"Studies need a person: {counts}. `scopenode status` says why.")
    return CheckResult("ok", str(ledger.engine.url))


def _broker(settings: Settings) -> CheckResult:
    if not settings.broker_url:
        return CheckResult("ok", "A folder, with one worker that `scopenode serve` runs")
    options = broker.configuration(settings)["broker_transport_options"]
    with Connection(settings.broker_url, transport_options=options) as connection:
        try:
            connection.ensure_connection(max_retries=0)
        except KombuError as error:
            return CheckResult(
                "FAIL", f"{str(error).rstrip('.')}. Check broker_url, and that Redis is running."
            )
        return CheckResult("ok", connection.as_uri())


def _bundle(settings: Settings, pipeline: PipelineName) -> CheckResult:
    bundle, status = _active_bundle(settings, pipeline)
    return CheckResult("ok", f"{bundle.card.title}, {status}")


def _active_bundle(settings: Settings, pipeline: PipelineName) -> tuple[Bundle, str]:
    """Return the bundle that serves a pipeline, and its status. Raise an error if a part is missing."""
    folder = settings.bundle_folder(pipeline)
    checksum = None
    status = "for research use"
    if _has_ledger(settings):
        with Ledger(settings).read() as session:
            if active := bundles.active(session, pipeline):
                checksum = active.checksum
                folder = bundle_store.folder(settings.spool, checksum)
                status = active.status
    bundle = Bundle.open(folder, pipeline, checksum)
    if not settings.broker_url:
        shared = bundle_store.backbones(settings.spool)
        check_installed(each for each in bundle.card.backbones if not (shared / each.path.name).exists())
    return bundle, status


def _inference(settings: Settings, pipeline: PipelineName) -> CheckResult:
    """Run the active bundle on generated stills. That needs torch, so other processes do it."""
    try:
        bundle, _ = _active_bundle(settings, pipeline)
    except ScopeNodeError, OSError, DBAPIError:  # The check of the bundle reports the same error.
        return CheckResult("note", "Not run, since the bundle cannot be opened.")
    with tempfile.TemporaryDirectory() as stills:
        _output_of(settings, "training.demo.stills", pipeline, stills)
        output = _output_of(settings, "workers.check_bundle", pipeline, str(bundle.folder), stills)
    verdict, sentence = json.loads(output.splitlines()[-1])
    if settings.broker_url:
        elsewhere = "Run `scopenode doctor` on each machine that has workers."
        if verdict == "unavailable":
            return CheckResult("note", f"Not run on this machine: {sentence} {elsewhere}")
        sentence = f"{sentence} This holds for this machine only. {elsewhere}"
    if verdict == "inconclusive":
        return CheckResult("note", sentence)
    return CheckResult("ok" if verdict == "passed" else "FAIL", sentence)


def _output_of(settings: Settings, module: str, *arguments: str) -> str:
    """Run a module with a worker's settings, and return what it prints."""
    try:
        finished = subprocess.run(
            [sys.executable, "-P", "-m", module, *arguments],
            env=worker_environment(settings),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=INFERENCE_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise UserError(
            f"It gave no answer within {INFERENCE_SECONDS} s. Check the GPU's driver, and the machine's load."
        ) from error
    if finished.returncode:
        # CUDA's errors end in lines of advice, so the last line alone would not name the cause.
        errors = re.findall(r"(?m)^[\w.]*(?:Error|Exception)\b.*", finished.stderr)
        reason = errors[-1] if errors else "it may have run out of memory"
        raise UserError(f"It stopped with status {finished.returncode}: {reason}")
    return finished.stdout


def _workers(settings: Settings, pipeline: PipelineName) -> CheckResult:
    if not settings.broker_url and not (_has_ledger(settings) and _is_running(settings)):
        return CheckResult("ok", "`scopenode serve` will start one")
    with Ledger(settings).read() as session:
        alive = heartbeats.alive(session, pipeline)
        active = bundles.active(session, pipeline)
    if not alive:
        remedy = "Start `celery -A workers worker`." if settings.broker_url else "Read the node's log."
        return CheckResult("FAIL", f"None has been heard from. {remedy}")
    if outdated := [each for each in alive if active and each.bundle != active.title]:
        return CheckResult("note", f"{outdated[0].worker}: {outdated[0].bundle}")
    return CheckResult("ok", ", ".join(each.worker for each in alive))


def _certificate(settings: Settings, path: Path) -> CheckResult:
    tls.context(settings.tls, server=True)
    expiry = x509.load_pem_x509_certificates(path.read_bytes())[0].not_valid_after_utc
    if (left := expiry - datetime.now(UTC)) > EXPIRY_NOTICE:
        return CheckResult("ok", f"The certificate is valid until {expiry:%Y-%m-%d}")
    return CheckResult(
        "note" if left > timedelta() else "FAIL", f"The certificate ends on {expiry:%Y-%m-%d}. Renew it."
    )


def _destination(settings: Settings, destination: Destination) -> CheckResult:
    if fault := probe(settings, destination):
        return CheckResult("FAIL", f"{destination}: {fault.rstrip('.')}.")
    if origins.lacks_origins(destination, settings.destinations):
        return CheckResult("FAIL", f"{destination} gets no results. Name the PACS in its origins.")
    if destination.results and not destination.allow_research:
        return CheckResult(
            "note", f"{destination} answers. It gets no research results until allow_research = true."
        )
    return CheckResult("ok", f"{destination} answers")


def _sender(settings: Settings, sender: Sender) -> CheckResult:
    if settings.destinations and not origins.destinations_for(sender.ae_title, settings.destinations):
        return CheckResult(
            "note", f'No destination gets its results. Add origins = ["{sender.ae_title}"] to one.'
        )
    return _calling_host(sender.host)


def _hl7_sender(settings: Settings, sender: Hl7Sender) -> CheckResult:
    if not settings.hl7_port:
        return CheckResult("note", "The node takes no HL7 messages until hl7_port or --hl7-port is set.")
    if _is_remote(sender.host) and any(map(is_loopback, addresses(settings.host))):
        return CheckResult("FAIL", f'It cannot reach {settings.host}. Set host = "0.0.0.0".')
    return _calling_host(sender.host)


def _calling_host(host: str) -> CheckResult:
    if found := addresses(host):
        return CheckResult("ok", f"May call from {min(found, key=len)}")
    return CheckResult("FAIL", f"{host} cannot be looked up. Check the name, or give its address.")


def _syslog(settings: Settings, repository: Syslog) -> CheckResult:
    try:
        syslog.send(settings, repository, b"")
    except PeerError as error:
        return CheckResult("FAIL", str(error))
    return CheckResult("ok", f"{repository.host}:{repository.port} answers")


def _has_ledger(settings: Settings) -> bool:
    return bool(settings.database_url) or (settings.data_dir / SQLITE_FILE).exists()


def _is_running(settings: Settings) -> bool:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    try:
        socket.create_connection((host, settings.port), timeout=2).close()
    except OSError:
        return False
    return True


def _is_remote(host: str | None) -> bool:
    """Tell whether a host can be looked up, and is another machine."""
    found = addresses(host)
    return bool(found) and not any(map(is_loopback, found))
