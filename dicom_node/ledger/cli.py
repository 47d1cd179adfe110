"""`scopenode status`, `route`, `retry`, `retract` and `clinical`."""

import getpass
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import click
from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger import actions
from dicom_node.ledger.database import Ledger, cause
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.tables import Delivery, Image, State, Study
from dicom_node.settings import Settings, config_option, data_dir_option
from models.card import PIPELINES, file_sha256

limit_option = click.option(
    "--limit", default=50, type=click.IntRange(1, 10**9), help="The most rows to show [50]."
)


@click.command()
@click.argument("study", required=False)
@click.option(
    "--state", type=click.Choice([str(state) for state in State]), help="Only studies in this state."
)
@limit_option
@config_option
@data_dir_option
def status(
    study: str | None, state: str | None, limit: int, config: Path | None, data_dir: Path | None
) -> None:
    """Show the newest studies and their states, or one STUDY and its results.

    STUDY is a number from the list, an accession number or a Study Instance UID.
    """
    settings = Settings.load(config, data_dir=data_dir)
    with opened(settings) as session:
        if study:
            found = find(session, study)
            _print_studies(session, [found])
            _print_results(session, found, settings.spool)
            return
        counts = session.execute(select(Study.state, func.count()).group_by(Study.state)).all()
        click.echo(", ".join(f"{count} {name}" for name, count in counts) or "No studies yet.")
        newest = select(Study).order_by(Study.id.desc()).limit(limit)
        if listed := session.scalars(newest.where(Study.state == state) if state else newest).all():
            click.echo()
            _print_studies(session, listed)


@click.command()
@click.argument("study")
@click.option("--as", "pipeline", required=True, type=click.Choice(PIPELINES))
@click.option("--without-conflicts", is_flag=True, help="Leave out images that contradict earlier ones.")
@click.option("--corrected", is_flag=True, help="Use the patient and the images that arrived last.")
@config_option
@data_dir_option
def route(
    study: str,
    pipeline: str,
    without_conflicts: bool,
    corrected: bool,
    config: Path | None,
    data_dir: Path | None,
) -> None:
    """Release a held or retracted STUDY to a pipeline."""
    settings = Settings.load(config, data_dir=data_dir)
    with opened(settings, write=True) as session:
        found = find(session, study)
        if corrected:
            from dicom_node.ledger.retraction import adopt_correction

            adopt_correction(session, Spool(settings.spool), found, user())
        actions.route(session, found, pipeline, user(), without_conflicts or corrected)
    click.echo(f"Study {found.id} goes to the {pipeline} pipeline.")


@click.command()
@click.argument("study")
@config_option
@data_dir_option
def retry(study: str, config: Path | None, data_dir: Path | None) -> None:
    """Analyse STUDY again if it failed or its bundle changed, and send what is still undelivered."""
    with opened(Settings.load(config, data_dir=data_dir), write=True) as session:
        found = find(session, study)
        actions.retry(session, found, user())
    click.echo(f"Study {found.id} will be tried again.")


@click.command()
@click.argument("study")
@click.option("--reason", required=True, help="Why. Readers see it in the PACS.")
@click.option("--superseded", is_flag=True, help="Keep the newest report, and withdraw those before it.")
@config_option
@data_dir_option
def retract(study: str, reason: str, superseded: bool, config: Path | None, data_dir: Path | None) -> None:
    """Withdraw the results of STUDY from every destination that has them."""
    from dicom_node.ledger import retraction  # Imports pydicom, which the other commands do without.

    settings = Settings.load(config, data_dir=data_dir)
    with opened(settings, write=True) as session:
        found = find(session, study)
        count = retraction.retract(session, Spool(settings.spool), found, reason, user(), superseded)
    others = "Others keep them, marked as replaced." if superseded else "Others get a report that says so."
    click.echo(
        f"Reports withdrawn from study {found.id}: {count}. "
        f"Destinations with iocm get a rejection note. {others}"
    )


@click.command()
@click.argument("export", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@config_option
@data_dir_option
def clinical(export: Path, config: Path | None, data_dir: Path | None) -> None:
    """Import HPV, cytology, transformation zone and histology from a CSV or Excel EXPORT.

    Rows are matched on accession number and Patient ID. Reported studies get a new report.
    """
    from dicom_node.imaging.clinical import (
        read_export,  # Imports pydicom, which the other commands do without.
    )
    from dicom_node.ledger.clinical import enter

    records = read_export(export)
    with opened(Settings.load(config, data_dir=data_dir), write=True) as session:
        changed, affected = enter(session, records, file_sha256(export), user())
    click.echo(
        f"Records read: {len(records)}. New or changed: {changed}. Studies to be reported anew: {affected}."
    )


@contextmanager
def opened(settings: Settings, write: bool = False) -> Iterator[Session]:
    ledger = Ledger(settings)
    try:
        with ledger.write() if write else ledger.read() as session:
            yield session
    except DBAPIError as error:
        raise UserError(f"The database fails: {cause(error)}. Check it, or restore a backup.") from error


def find(session: Session, name: str) -> Study:
    matches = (Study.study_uid == name) | (Study.accession_number == name)
    if name.isdecimal() and len(name) < 10:
        matches |= Study.id == int(name)
    match session.scalars(select(Study).where(matches).limit(10)).all():
        case [study]:
            return study
        case []:
            raise UserError(f"There is no study {name}. `scopenode status` lists them.")
        case several:
            uids = ", ".join(study.study_uid for study in several)
            raise UserError(f"{name} fits several studies. Name one by its UID: {uids}")


def _print_studies(session: Session, listed: Sequence[Study]) -> None:
    rows = [
        [
            study.id,
            local_time(study.received_at.replace(tzinfo=UTC)),
            study.accession_number or "-",
            study.route if study.route in PIPELINES else "-",
            session.scalar(select(func.count()).where(Image.study_id == study.id)),
            study.state,
            study.study_uid,
            study.reason or "",
        ]
        for study in listed
    ]
    print_table(
        ["STUDY", "RECEIVED", "ACCESSION", "PIPELINE", "IMAGES", "STATE", "STUDY UID", "REASON"], rows
    )


def _print_results(session: Session, study: Study, spool: Path) -> None:
    for report in study.reports:
        click.echo(f"\nReport {report.version}{' (withdrawn)' if report.retracted else ''}: {report.summary}")
        rows = []
        for result in report.results:
            deliveries = session.scalars(select(Delivery).where(Delivery.result_id == result.id))
            fate = ", ".join(f"{delivery.destination} {delivery.state}" for delivery in deliveries)
            rows.append([result.kind, fate or "not sent", "purged" if result.purged else spool / result.path])
        print_table(["RESULT", "DELIVERY", "FILE"], rows)


def print_table(headings: list[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [headings, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def user() -> str:
    return f"user {getpass.getuser()}"
