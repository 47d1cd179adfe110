"""`scopenode init` writes a settings file, and the files that connect Orthanc to the node."""

import json
import re
import socket
from pathlib import Path
from string import Template

import click

from dicom_node.commands.options import destination_option, destinations_from
from dicom_node.console.address import is_loopback
from dicom_node.errors import UserError
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination
from dicom_node.settings.toml_file import explaining_faults

EAMPLE = "PACS@pacs.hospital.example:104"
SETTINGS_TEMPLATE = Path(__file__).parents[1] / "settings/template.toml"
ORTHANC_JSON = Path(__file__).parent / "orthanc/orthanc.json"
ORTHANC_LUA = Path(__file__).parent / "orthanc/orthanc.lua"


@click.command()
@click.argument("file", default="scopenode.toml", type=click.Path(dir_okay=False, path_type=Path))
@destination_option
@click.option("--allow-research", is_flag=True, help="Send that PACS the results of unvalidated bundles.")
@click.option(
    "--orthanc",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    help="Also write Orthanc's configuration and Lua script for this node.",
)
def init(file: Path, destination: str | None, allow_research: bool, orthanc: Path | None) -> None:
    """Write a commented settings FILE [scopenode.toml]. Nothing is overwritten.

    If FILE exists, --orthanc alone writes Orthanc's files for the settings in it.
    """
    is_for_existing_settings = orthanc and file.exists() and not (destination or allow_research)
    targets = [] if is_for_existing_settings else [file]
    if orthanc:
        targets += [orthanc / ORTHANC_JSON.name, orthanc / ORTHANC_LUA.name]
    for target in targets:
        if target.exists():
            raise UserError(f"{target} exists, and is left as it is. Name another file or folder.")

    if not is_for_existing_settings:
        _create(file, _settings_text(destination, allow_research))
    if orthanc:
        _write_orthanc_files(orthanc, Settings.load(file))

    advice = [f"Wrote {', '.join(map(str, targets))}."]
    if not destination and not is_for_existing_settings:
        advice.append(f"Name your PACS in {file}, under [[destinations]].")
    if orthanc:
        advice.append(f"Add {ORTHANC_JSON.name} to Orthanc's configuration, and restart Orthanc.")
    click.echo(
        f"{' '.join(advice)} Then:\n  scopenode doctor --config {file}\n  scopenode serve --config {file}"
    )


def _settings_text(destination: str | None, allow_research: bool) -> str:
    """Fill in the settings template. The node listens beyond loopback only for a PACS on another machine."""
    with explaining_faults("Bad --destination", "Write it like PACS@10.0.0.5:104."):
        [pacs] = map(Destination.model_validate, destinations_from(destination or EAMPLE) or [])
    is_local = not destination or is_loopback(str(pacs.host))
    values = dict(pacs) | {"allow_research": allow_research}
    return Template(SETTINGS_TEMPLATE.read_text()).substitute(
        {name: json.dumps(value) for name, value in values.items()},
        listen="127.0.0.1" if is_local else "0.0.0.0",
        pacs="" if destination else "# ",
    )


def _write_orthanc_files(folder: Path, settings: Settings) -> None:
    """Write Orthanc's files with this node's address. They hold no secret, and Orthanc's user reads them."""
    host = socket.gethostname() if settings.host in ("0.0.0.0", "::") else settings.host
    modality = json.dumps({"AET": settings.ae_title, "Host": host, "Port": settings.port})
    before, after = re.split(r'\{ "AET".*?\}', ORTHANC_JSON.read_text())
    if not folder.exists():
        folder.mkdir(parents=True)
        folder.chmod(0o755)
    contents = {ORTHANC_JSON.name: before + modality + after, ORTHANC_LUA.name: ORTHANC_LUA.read_text()}
    for name, content in contents.items():
        _create(folder / name, content)
        (folder / name).chmod(0o644)


def _create(file: Path, content: str) -> None:
    with file.open("x") as output:
        output.write(content)
