"""`scopenode status`, `route`, `retry`, `clinical` and `audit`."""

import getpass
import json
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
from dicom_node.ledger import audit as audit_log
from dicom_node.ledger.database import Ledger, cause
from dicom_node.ledger.tables import AuditEvent, Delivery, Image, State, Study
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
    with _session(settings) as session:
        if study:
            found = _find(session, study)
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
@config_option
@data_dir_option
def route(
    study: str, pipeline: str, without_conflicts: bool, config: Path | None, data_dir: Path | None
) -> None:
    """Release a held STUDY to a pipeline."""
    with _session(Settings.load(config, data_dir=data_dir), write=True) as session:
        found = _find(session, study)
        actions.route(session, found, pipeline, _user(), without_conflicts)
    click.echo(f"Study {found.id} goes to the {pipeline} pipeline.")


@click.command()
@click.argument("study")
@config_option
@data_dir_option
def retry(study: str, config: Path | None, data_dir: Path | None) -> None:
    """Analyse STUDY again if it failed or its bundle changed, and send what is still undelivered."""
    with _session(Settings.load(config, data_dir=data_dir), write=True) as session:
        found = _find(session, study)
        actions.retry(session, found, _user())
    click.echo(f"Study {found.id} will be tried again.")


@click.command()
@click.argument("export", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@config_option
@data_dir_option
def clinical(export: Path, config: Path | None, data_dir: Path | None) -> None:
    """Import HPV, cytology and transformation zone from a CSV or Excel EXPORT.

    Rows are matched on accession number and Patient ID. Reported studies get a new report.
    """
    from dicom_node.imaging.clinical import (
        read_export,  # Imports pydicom, which the other commands do without.
    )
    from dicom_node.ledger.clinical import enter

    records = read_export(export)
    with _session(Settings.load(config, data_dir=data_dir), write=True) as session:
        changed, affected = enter(session, records, file_sha256(export), _user())
    click.echo(
        f"Records read: {len(records)}. New or changed: {changed}. Studies to be reported anew: {affected}."
    )


@click.group()
def audit() -> None:
    """Read and verify the audit log."""


@audit.command()
@click.argument("study", required=False)
@limit_option
@config_option
@data_dir_option
def show(study: str | None, limit: int, config: Path | None, data_dir: Path | None) -> None:
    """Follow one STUDY from its arrival on, or show the newest rows."""
    with _session(Settings.load(config, data_dir=data_dir)) as session:
        if study:
            events = audit_log.trail(session, study) or audit_log.trail(
                session, _find(session, study).study_uid
            )
        else:
            events = list(session.scalars(select(AuditEvent).order_by(AuditEvent.id.desc()).limit(limit)))[
                ::-1
            ]
        rows = [
            [event.id, _local(datetime.fromisoformat(event.at)), event.action, event.actor, _detail(event)]
            for event in events
        ]
    _print_table(["ROW", "TIME", "ACTION", "BY", "DETAIL"], rows)


@audit.command()
@config_option
@data_dir_option
def verify(config: Path | None, data_dir: Path | None) -> None:
    """Check the hash chain. Exits 0 only for an intact log."""
    settings = Settings.load(config, data_dir=data_dir)
    with _session(settings) as session:
        click.echo(f"The audit log is intact: {audit_log.verify(session, settings.data_dir)} rows.")


@contextmanager
def _session(settings: Settings, write: bool = False) -> Iterator[Session]:
    ledger = Ledger(settings)
    try:
        with ledger.write() if write else ledger.read() as session:
            yield session
    except DBAPIError as error:
        raise UserError(f"The database fails: {cause(error)}. Check it, or restore a backup.") from error


def _find(session: Session, name: str) -> Study:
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
            _local(study.received_at.replace(tzinfo=UTC)),
            study.accession_number or "-",
            study.route if study.route in PIPELINES else "-",
            session.scalar(select(func.count()).where(Image.study_id == study.id)),
            study.state,
            study.study_uid,
            study.reason or "",
        ]
        for study in listed
    ]
    _print_table(
        ["STUDY", "RECEIVED", "ACCESSION", "PIPELINE", "IMAGES", "STATE", "STUDY UID", "REASON"], rows
    )


def _print_results(session: Session, study: Study, spool: Path) -> None:
    for report in study.reports:
        click.echo(f"\nReport {report.version}: {report.summary}")
        rows = []
        for result in report.results:
            deliveries = session.scalars(select(Delivery).where(Delivery.result_id == result.id))
            fate = ", ".join(f"{delivery.destination} {delivery.state}" for delivery in deliveries)
            rows.append([result.kind, fate or "not sent", spool / result.path])
        _print_table(["RESULT", "DELIVERY", "FILE"], rows)


def _print_table(headings: list[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [headings, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def _detail(event: AuditEvent) -> str:
    return " ".join(f"{name}={json.dumps(value)}" for name, value in json.loads(event.detail).items())


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def _user() -> str:
    return f"user {getpass.getuser()}"
