"""`scopenode clinical` imports a laboratory's export."""

from pathlib import Path

import click

from dicom_node.commands.ledger_access import opened, user
from dicom_node.commands.options import config_option, data_dir_option
from dicom_node.settings import Settings
from models.card import file_sha256


@click.command()
@click.argument("export", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@config_option
@data_dir_option
def clinical(export: Path, config: Path | None, data_dir: Path | None) -> None:
    """Import HPV, cytology, transformation zone and histology from a CSV or Excel EXPORT.

    Rows are matched on accession number and Patient ID. Reported studies get a new report.
    """
    # These import pydicom, which the other commands do without.
    from dicom_node.clinical.records import read_export
    from dicom_node.ledger.studies.clinical import enter

    records = read_export(export)
    with opened(Settings.load(config, data_dir=data_dir), write=True) as session:
        changed, affected = enter(session, records, file_sha256(export), user())
    click.echo(
        f"Records read: {len(records)}. New or changed: {changed}. Studies to be reported anew: {affected}."
    )
