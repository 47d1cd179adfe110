"""`scopenode backup` writes a backup, restores one, and lets the restored node send again."""

from pathlib import Path

import click

from dicom_node.commands.ledger_access import open_ledger, opened, user
from dicom_node.commands.options import (
    config_option,
    data_dir_option,
    destination_option,
    destinations_from,
    yes_option,
)
from dicom_node.errors import UserError
from dicom_node.ledger.backup import write_backup
from dicom_node.ledger.restore import restore_backup
from dicom_node.ledger.studies import lifecycle, reconciliation
from dicom_node.periodic import PeerError
from dicom_node.settings import Settings
lazy from dicom_node.network.clients.connect import client_for
lazy from dicom_node.network.reconciliation import reconcile as reconcile_study


@click.group()
def backup() -> None:
    """Write or restore a backup of the ledger, the spool, the bundles and the keys. It holds patient data."""


@backup.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@config_option
@data_dir_option
def write(folder: Path, config: Path | None, data_dir: Path | None) -> None:
    """Bring the backup in FOLDER up to date. The node may keep running."""
    summary = write_backup(Settings.load(config, data_dir=data_dir), folder, user())
    if summary.damaged:
        click.echo(
            f"Warning: files that are damaged or missing in the spool were left out: {summary.damaged}.",
            err=True,
        )
    click.echo(f"{folder} holds the ledger and {summary.files} files of the spool.")


@backup.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@config_option
@data_dir_option
def restore(folder: Path, config: Path | None, data_dir: Path | None) -> None:
    """Fill an empty node from the backup in FOLDER, and verify its audit log.

    With database_url set, a backup of SQLite moves into that PostgreSQL database.
    """
    restored = restore_backup(Settings.load(config, data_dir=data_dir), folder, user())
    if restored.missing:
        click.echo(f"Warning: the backup lacks {restored.missing} files that its ledger names.", err=True)
    if restored.unknown:
        click.echo(
            f"Warning: the spool already held {restored.unknown} files that the ledger does not name. "
            "They are left as they are, and never expire.",
            err=True,
        )
    click.echo(
        f"Restored the node as it was at {restored.as_of}, with an intact audit log. It sends nothing yet.\n"
        "  1. Repeat any retraction, correction, erasure or removal of a login since then.\n"
        "  2. Run `scopenode backup reconcile`, which compares the node with the PACS.\n"
        "  3. Have the PACS send the studies since then again, or fetch them with `scopenode pull`."
    )


@backup.command()
@destination_option
@config_option
@data_dir_option
def reconcile(destination: str | None, config: Path | None, data_dir: Path | None) -> None:
    """After a restore, compare each study with its destinations, and let the node send those that agree.

    A study of which a destination knows more is held. The node goes on checking each new study.
    """
    settings = Settings.load(config, data_dir=data_dir, destinations=destinations_from(destination))
    if not settings.destinations:
        raise UserError(
            "No PACS is configured. Name the node's settings with --config, or use --destination."
        )
    clients = {each: client_for(settings, each) for each in settings.destinations}
    with open_ledger(settings) as ledger:
        with ledger.read() as session:
            reconciliation.check_restored(session)
            ids = [study.id for study in reconciliation.waiting(session, with_files=True)]
        held = 0
        for study_id in ids:
            try:
                hold = reconcile_study(ledger, clients, study_id)
            except PeerError as error:
                raise UserError(str(error)) from error
            if hold:
                click.echo(f"Study {study_id} is held: {lifecycle.HOLDS[hold]}.")
                held += 1
        with ledger.write() as session:
            reconciliation.keep_reconciling(session, user())
    click.echo(
        f"Studies compared: {len(ids)}. Held: {held}. The node compares each new study too.\n"
        "Once all studies since the backup have come again, `scopenode backup resume` ends that."
    )


@backup.command()
@yes_option
@config_option
@data_dir_option
def resume(yes: bool, config: Path | None, data_dir: Path | None) -> None:
    """After a restore, let the node send results without first asking the PACS what it has."""
    settings = Settings.load(config, data_dir=data_dir)
    with opened(settings) as session:
        reconciliation.check_restored(session)
    if not yes:
        click.confirm(
            "A report that was replaced or retracted after the backup may be sent again. Resume?", abort=True
        )
    with opened(settings, write=True) as session:
        reconciliation.resume(session, user())
    click.echo("The node sends results as usual.")
