"""`scopenode init`."""

import ipaddress
import json
from contextlib import suppress
from pathlib import Path
from string import Template

import click

from dicom_node.commands.options import destination_option, destinations_from
from dicom_node.errors import UserError
from dicom_node.settings.peers import Destination
from dicom_node.settings.toml_file import explaining_faults

EXAMPLE = "PACS@pacs.hospital.example:104"


@click.command()
@click.argument("file", default="scopenode.toml", type=click.Path(dir_okay=False, path_type=Path))
@destination_option
@click.option("--allow-research", is_flag=True, help="Send that PACS the results of unvalidated bundles.")
def init(file: Path, destination: str | None, allow_research: bool) -> None:
    """Write a commented settings FILE [scopenode.toml]."""
    with explaining_faults("Bad --destination", "Write it like PACS@10.0.0.5:104."):
        [pacs] = map(Destination.model_validate, destinations_from(destination or EXAMPLE) or [])
    local = pacs.host == "localhost" or not destination
    with suppress(ValueError):
        local |= ipaddress.ip_address(str(pacs.host)).is_loopback
    values = {
        name: json.dumps(value) for name, value in (dict(pacs) | {"allow_research": allow_research}).items()
    }
    text = Template((Path(__file__).parents[1] / "settings/template.toml").read_text()).substitute(
        values, listen="127.0.0.1" if local else "0.0.0.0", pacs="" if destination else "# "
    )
    try:
        with file.open("x") as output:
            output.write(text)
    except FileExistsError as error:
        raise UserError(f"{file} exists, and is left as it is. Name another file.") from error
    first = "" if destination else "Name your PACS in it, under [[destinations]]. "
    click.echo(
        f"Wrote {file}. {first}Then:\n  scopenode doctor --config {file}\n  scopenode serve --config {file}"
    )
