"""`scopenode erase` removes a patient from the node."""

from pathlib import Path

import click

from dicom_node.commands.ledger_access import open_ledger, user
from dicom_node.commands.options import config_option, data_dir_option, yes_option
from dicom_node.ledger.studies import erasure
from dicom_node.settings import Settings


@click.command()
@click.option("--patient", required=True, metavar="ID", help="The Patient ID, with any leading zeros.")
@click.option("--issuer", metavar="NAME", help='Its issuer, if the ID is known under several. "" means none.')
@click.option("--reason", required=True, help="Why, such as the number of the request.")
@yes_option
@config_option
@data_dir_option
def erase(
    patient: str, issuer: str | None, reason: str, yes: bool, config: Path | None, data_dir: Path | None
) -> None:
    """Remove a patient's studies, labels and clinical data from the ledger and the spool, for good.

    The audit log stays whole. Results in a PACS stay there: retract them first if they are wrong.
    """
    with open_ledger(Settings.load(config, data_dir=data_dir)) as ledger:
        spool = ledger.open_spool()
        if not yes:
            with ledger.read() as session:
                identities = erasure.find_patient(session, patient, issuer)
            names = " or ".join(sorted({each.name for each in identities if each.name})) or patient
            studies = len({each.study_id for each in identities})
            click.confirm(f"Erase {names} for good? Studies: {studies}.", abort=True)
        erased = erasure.erase(ledger, spool, patient, issuer, reason, user())
    click.echo("\n".join(erased.sentences()))
