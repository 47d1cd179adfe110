"""`scopenode clinical` imports a laboratory's export, and lists or removes the records that wait."""

from itertools import islice
from pathlib import Path

import click

from dicom_node.commands.ledger_access import open_ledger, user
from dicom_node.commands.options import config_option, data_dir_option, limit_option, yes_option
from dicom_node.commands.output import print_table
from dicom_node.ledger.database import Ledger
from dicom_node.settings import Settings
from models.card import file_sha256
lazy from dicom_node.clinical.exports import read_export
lazy from dicom_node.clinical.records import Record
lazy from dicom_node.ledger.studies import clinical as records
lazy from dicom_node.ledger.studies.clinical import import_export, waiting_records


@click.command()
@click.argument("export", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--encoding", help="The encoding of a CSV file that is not Unicode, such as cp1252.")
@click.option("--waiting", is_flag=True, help="List the records that belong to no colposcopy.")
@click.option(
    "--remove",
    multiple=True,
    metavar="NUMBER",
    type=click.IntRange(1, 2**31 - 1),
    help="Remove this waiting record. Repeat it for several.",
)
@click.option("--remove-waiting", is_flag=True, help="Remove all waiting records.")
@click.option("--patient", default="", metavar="ID", help="Limit --waiting or --remove-waiting to a patient.")
@limit_option
@yes_option
@config_option
@data_dir_option
def clinical(
    export: Path | None,
    encoding: str | None,
    waiting: bool,
    remove: tuple[int, ...],
    remove_waiting: bool,
    patient: str,
    limit: int,
    yes: bool,
    config: Path | None,
    data_dir: Path | None,
) -> None:
    """Import HPV, cytology, transformation zone and histology from a CSV or Excel EXPORT.

    A row has a Patient ID, and a sample date or the colposcopy's accession number. Reported studies get a
    new report.
    """
    if sum(map(bool, [export, waiting, remove, remove_waiting])) != 1:
        raise click.UsageError("Give one of EXPORT, --waiting, --remove and --remove-waiting.")
    with open_ledger(Settings.load(config, data_dir=data_dir)) as ledger:
        if export:
            _import(ledger, export, encoding)
        elif waiting:
            _list_waiting(ledger, patient, limit)
        else:
            ids = sorted(set(remove))
            if remove_waiting:
                with ledger.read() as session:
                    ids = [row.id for row, _ in records.waiting_records(session, patient)]
                if ids and not yes:
                    click.confirm(f"Remove {len(ids)} waiting records for good?", abort=True)
            removed = records.remove_waiting(ledger, ids, user())
            click.echo(f"Records removed: {removed}.")
            if removed < len(ids):
                raise click.ClickException("The others are gone, or belong to a study: correct those there.")


def _import(ledger: Ledger, path: Path, encoding: str | None) -> None:
    export = read_export(path, ledger.settings.laboratory, encoding)
    outcome = import_export(ledger, export, file_sha256(path), user())
    click.echo(
        f"Records read: {len(export.results)}. New or changed: {outcome.changed}. "
        f"Studies to be reported anew: {outcome.reopened}."
    )
    click.echo("\n".join([*export.notes, *export.account(outcome.matches)]))


def _list_waiting(ledger: Ledger, patient_id: str, limit: int) -> None:
    with ledger.read() as session:
        found = list(islice(waiting_records(session, patient_id), limit + 1))
    rows = []
    for row, match in found[:limit]:
        values = Record.model_validate_json(row.values).summary
        place = [row.patient_id, row.issuer, row.accession_number, row.sampled_on or ""]
        rows.append([row.id, *place, values, match.reason])
    if rows:
        print_table(
            ["Number", "Patient ID", "Issuer", "Accession", "Sampled", "Values", "Why it waits"], rows
        )
    else:
        click.echo("No record waits.")
    if len(found) > limit:
        click.echo("More are waiting. Raise --limit, or name a --patient.")
