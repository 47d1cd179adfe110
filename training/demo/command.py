"""This module defines the command `scopenode demo`."""

import shlex
import signal
import socket
import sys
import threading
from collections import Counter
from contextlib import closing
from pathlib import Path

import click
from PIL import Image
from pydicom import Dataset

from dicom_node.errors import UserError
from dicom_node.settings import Settings
from models.card import Bundle, check_installed
from models.plugins import PipelineName, reference_folder
lazy from dicom_node.commands.ledger_access import opened, user
lazy from dicom_node.console.address import console_url, login_link
lazy from dicom_node.ledger import accounts
lazy from dicom_node.ledger.tables import Account
lazy from dicom_node.server.node import running
lazy from training.data.pictures import read_picture
lazy from training.demo.small_pacs import SmallPacs
lazy from training.demo.studies import colonoscopy, colposcopy
lazy from training.synthetic.wrapping import as_study

DEMO_PIPELINES = ("uc", "colposcopy")
BUNDLES = Path(__file__).parent / "bundles"
SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


@click.command()
@click.option(
    "--images", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Your own pictures."
)
@click.option("--as", "pipeline", type=click.Choice(DEMO_PIPELINES), help="The kind of study that they show.")
@click.option(
    "--out", default="scopenode-demo", type=click.Path(file_okay=False, path_type=Path), show_default=True
)
def demo(images: Path | None, pipeline: PipelineName | None, out: Path) -> None:
    """Start a node and a small PACS, send a study of each kind, and show what comes back.

    At a terminal, the node's console then stays up until you press Ctrl+C.
    """
    if images and not pipeline:
        raise UserError(f"--images needs the kind of study. Add --as {' or --as '.join(DEMO_PIPELINES)}.")
    kinds = [pipeline] if pipeline else DEMO_PIPELINES
    # Real pictures need the reference bundles. The demo's own have more networks, but know no patient.
    folders = {kind: reference_folder(kind) if images else BUNDLES / kind for kind in DEMO_PIPELINES}
    for kind in kinds:
        check_installed(Bundle.open(folders[kind], kind).card.backbones)

    studies = [_study(kind, images) for kind in kinds]
    with closing(SmallPacs()) as pacs:
        # These settings ignore SCOPENODE_* variables, which could send demo patients to a real database.
        node = Settings.model_construct(
            data_dir=(out / "node").absolute(),
            port=_free_port(),
            http_port=_free_port(),
            destinations=(pacs.destination,),
            quiet_period=1,
            bundles=folders,
        )
        with running(node, threading.Event()):
            click.echo(
                f"A node is listening on port {node.port}, and a small PACS on {pacs.destination.port}."
            )
            for study in studies:
                pacs.send(study, node)
                origin = f"from {images}" if images else "generated"
                click.echo(f"Sent a {study[0].StudyDescription.lower()}: {len(study)} images, {origin}.")
            for study in studies:
                results = pacs.results(study[0].StudyInstanceUID, timeout=180 + 2 * len(study))
                _show(
                    study[0], results, out / f"{study[0].StudyDescription.lower()}-{study[0].AccessionNumber}"
                )
            folder = f"--data-dir {shlex.quote(str(out / 'node'))}"
            click.echo(f"\nResults are for research use. To see every step:\n  scopenode status {folder}")
            click.echo(f"  scopenode audit show {studies[0][0].AccessionNumber} {folder}")
            _open_console(node, folder)


def _open_console(node: Settings, folder: str) -> None:
    with opened(node, write=True) as session:
        account = session.get(Account, "demo") or accounts.add(session, "demo", "administrator", user())
        link = login_link(console_url(node), accounts.invite(session, account, user()))
    click.echo(f"\nThe console is at {console_url(node)}. This link logs you in once:\n  {link}")
    if sys.stdin.isatty() and sys.stdout.isatty():
        stopping = threading.Event()
        for interruption in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(interruption, lambda *_: stopping.set())
        click.echo("Press Ctrl+C to stop it.")
        stopping.wait()
    else:
        ports = f"--port {node.port} --http-port {node.http_port}"
        click.echo(
            f"This is no terminal, so it stops now. To start it again:\n  scopenode serve {folder} {ports}"
        )


def _study(pipeline: PipelineName, images: Path | None) -> list[Dataset]:
    if images is None:
        return colonoscopy() if pipeline == "uc" else colposcopy()
    files = [
        file for file in sorted(images.iterdir()) if file.suffix.lower() in SUFFIXES and file.name[0] != "."
    ]
    if not files:
        raise UserError(
            f"{images} holds no JPEG, PNG, BMP or TIFF picture. For DICOM, use `scopenode analyze`."
        )
    return as_study(map(read_picture, files), pipeline)


def _show(source: Dataset, results: list[Dataset], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    kinds = [result.Modality if result.Modality in ("SR", "SEG") else "overlay" for result in results]
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(Counter(kinds).items()))
    click.echo(f"\n{source.StudyDescription}: {counts} came back to the same study.")
    for index, (kind, result) in enumerate(zip(kinds, results, strict=True), 1):
        file = folder / f"{index}-{kind.lower()}.dcm"
        result.save_as(file, enforce_file_format=True)
        if kind == "overlay":
            Image.fromarray(result.pixel_array).save(file.with_suffix(".png"))
            click.echo(f"  {result.ImageComments}\n    {file.with_suffix('.png')}")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
