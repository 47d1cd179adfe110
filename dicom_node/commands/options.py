"""This module defines the options that several commands share."""

import re
from pathlib import Path
from typing import Any

import click

from dicom_node.errors import UserError

config_option = click.option(
    "--config", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A TOML file of settings."
)


data_dir_option = click.option(
    "--data-dir", type=click.Path(file_okay=False, path_type=Path), help="The node's folder [scopenode-data]."
)


destination_option = click.option(
    "--destination", metavar="AE@HOST:PORT", help="The PACS that has the studies and gets results."
)


def destinations_from(flag: str | None, allow_research: bool = False) -> list[dict[str, Any]] | None:
    """Parse `--destination` into a value for the `destinations` setting, or None if it was not given."""
    if not flag:
        return None
    if not (parts := re.fullmatch(r"(?P<ae_title>.+)@\[?(?P<host>[^@\]]+)\]?:(?P<port>\d+)", flag)):
        raise UserError(f"--destination {flag} is not AE@HOST:PORT. Write it like PACS@10.0.0.5:104.")
    return [parts.groupdict() | {"allow_research": allow_research}]


limit_option = click.option(
    "--limit", default=50, type=click.IntRange(1, 10**9), help="The most rows to show [50]."
)
yes_option = click.option("--yes", is_flag=True, help="Do not ask first.")
