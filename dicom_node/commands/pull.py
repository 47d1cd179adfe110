"""`scopenode pull` fetches studies from a PACS, by accession number or by date."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from dicom_node.commands.ledger_access import user
from dicom_node.commands.options import config_option, data_dir_option, destination_option, destinations_from
from dicom_node.errors import UserError
from dicom_node.imaging.headers import text
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import pulls
from dicom_node.network import retrieval
from dicom_node.network.clients.base import Client, RetrievalError, UnavailableError
from dicom_node.network.clients.connect import client_for
from dicom_node.network.ingest import Ingest
from dicom_node.settings import Settings
from dicom_node.settings.peers import MODALITIES, Destination
from dicom_node.typed_dates import typed_days


@click.command()
@click.option("--accession", "accessions", multiple=True, metavar="NUMBER", help="A study. May be repeated.")
@click.option("--date", "dates", metavar="DAY[..DAY]", help="The studies of a day, or of a range of days.")
@click.option(
    "--modality",
    "modalities",
    multiple=True,
    default=MODALITIES,
    help="With --date: which studies [ES and XC].",
)
@click.option("--from", "source", metavar="AE", help="The destination to pull from, if there are several.")
@click.option("--for-training", is_flag=True, help="Keep the studies for training, and send no results.")
@click.option("--dry-run", is_flag=True, help="List the studies, and fetch nothing.")
@destination_option
@config_option
@data_dir_option
def pull(
    accessions: tuple[str, ...],
    dates: str | None,
    modalities: tuple[str, ...],
    source: str | None,
    for_training: bool,
    dry_run: bool,
    destination: str | None,
    config: Path | None,
    data_dir: Path | None,
) -> None:
    """Fetch studies from the PACS. They are analysed whenever no live study waits."""
    if bool(accessions) == bool(dates):
        raise click.UsageError("Name the studies with either --accession or --date.")
    if invalid := [each for each in accessions if not each.strip() or set(each) & set("*?\\,")]:
        raise UserError(
            f'"{invalid[0]}" is no accession number. Give each in full, with an --accession of its own.'
        )
    days = typed_days(dates) if dates else None
    settings = Settings.load(config, data_dir=data_dir, destinations=destinations_from(destination))
    client = client_for(settings, _source(settings, source))
    failures = []
    try:
        if days:
            studies = retrieval.studies_by_date(client, *days, [each.upper() for each in modalities])
            found = {study_uid: text(study, "AccessionNumber") for study_uid, study in studies.items()}
        else:
            found = dict(_by_accession(client, [each.strip() for each in accessions]))
            failures = [f"{each}: not found" for each in accessions if each.strip() not in found.values()]
        ledger = None if dry_run else Ledger(settings)
        ingest = ledger and Ingest(settings, ledger, ledger.open_spool())
        for study_uid, accession_number in found.items():
            name = accession_number or study_uid
            try:
                status = _fetch(client, ingest, study_uid, for_training) if ingest else "found"
                click.echo(f"{name}: {status}")
            except RetrievalError as error:
                failures.append(f"{name}: {error}")
    except UnavailableError as error:
        raise UserError(
            f"Cannot pull from {client.peer}: {error}. A second run goes on from here."
        ) from error
    if failures:
        raise UserError("\n  ".join(["Some studies were not pulled:", *failures]))
    click.echo(
        f"Studies found: {len(found)}." + (" `scopenode status` follows them." if found and ingest else "")
    )


def _source(settings: Settings, title: str | None) -> Destination:
    """Return the destination to pull from: the one with this AE title, or the only one."""
    match [each for each in settings.dicom_destinations if title in (None, each.ae_title)]:
        case [source]:
            return source
        case _ if not settings.dicom_destinations:
            raise UserError(
                "No PACS is configured. Name the node's settings with --config, or use --destination."
            )
        case _:
            titles = ", ".join(each.ae_title for each in settings.dicom_destinations)
            raise UserError(f"Name the PACS with --from. The destinations are: {titles}.")


def _by_accession(client: Client, accessions: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the Study Instance UID and the accession number of each study that matches exactly."""
    for accession_number in accessions:
        for study in client.find(AccessionNumber=accession_number):
            # A PACS may match loosely, and another patient's study must not come with it.
            if text(study, "AccessionNumber").casefold() == accession_number.casefold():
                yield text(study, "StudyInstanceUID"), accession_number


def _fetch(client: Client, ingest: Ingest, study_uid: str, for_training: bool) -> str:
    """Retrieve a study unless the node has all of it, and return what to tell the user."""
    peer = client.peer
    with ingest.ledger.write() as session:
        is_here = pulls.begin(session, study_uid, peer.ae_title, for_training)
    if not is_here and (parts := retrieval.parts_to_fetch(retrieval.list_series(client, study_uid))):
        client.retrieve(study_uid, ingest, parts)
    with ingest.ledger.write() as session:
        study = pulls.finish(session, study_uid, for_training)
        if study is None:
            return "it holds no image of a kind that is analysed"
        if not is_here or (for_training and not study.for_training):
            study.for_training |= for_training
            audit.record(
                session, "study.pulled", study_uid, user(), destination=str(peer), for_training=for_training
            )
    return f"{'already here' if is_here else 'pulled'}, as study {study.id}"
