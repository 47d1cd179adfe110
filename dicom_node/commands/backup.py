"""`scopenode backup`."""

from pathlib import Path

import click

from dicom_node.commands.ledger_access import user
from dicom_node.commands.options import config_option, data_dir_option
from dicom_node.ledger.backup import restore_backup, write_backup
from dicom_node.settings import Settings


@click.group()
def backup() -> None:
    """Write or restore a backup of the ledger, the spool, the bundles and the keys. It holds patient data."""


@backup.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@config_option
@data_dir_option
def write(folder: Path, config: Path | None, data_dir: Path | None) -> None:
    """Bring the backup in FOLDER up to date. The node may keep running."""
    files = write_backup(Settings.load(config, data_dir=data_dir), folder, user())
    click.echo(f"{folder} holds the ledger and {files} files of the spool.")


@backup.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@config_option
@data_dir_option
def restore(folder: Path, config: Path | None, data_dir: Path | None) -> None:
    """Fill an empty node from the backup in FOLDER, and verify its audit log."""
    restored = restore_backup(Settings.load(config, data_dir=data_dir), folder, user())
    if restored.missing:
        click.echo(f"Warning: the backup lacks {restored.missing} files that its ledger names.", err=True)
    click.echo(f"Restored the node as it was at {restored.as_of}, with an intact audit log.")
    click.echo("Have the PACS send the studies since then again, or fetch them with `scopenode pull`.")
