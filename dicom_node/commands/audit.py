"""`scopenode audit` searches, exports and verifies the audit log."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TextIO

import click
from sqlalchemy import ColumnElement, Row, func, select
from sqlalchemy.orm import Session

from dicom_node.commands.ledger_access import find, opened, user
from dicom_node.commands.options import config_option, data_dir_option, limit_option
from dicom_node.commands.output import local_time, print_table
from dicom_node.ledger import audit as audit_log
from dicom_node.ledger.audit import reasons
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.tables import AuditEvent, Study, StudyIdentity
from dicom_node.settings import Settings
from dicom_node.typed_dates import typed_moment

COLUMNS = AuditEvent.__table__.columns


@click.group()
def audit() -> None:
    """Search, export and verify the audit log."""


def search_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the arguments that select rows of the audit log."""
    for option in (
        data_dir_option,
        config_option,
        click.option("--until", metavar="TIME", help="Up to this local time. A day counts whole."),
        click.option(
            "--since", metavar="TIME", help="From this local day or time, such as 2026-03-01 14:00."
        ),
        click.option("--peer", metavar="NAME", help="Rows by or for this AE title, address or user."),
        click.option("--patient", metavar="ID", help="Rows of this Patient ID's studies."),
        click.argument("study", required=False),
    ):
        command = option(command)
    return command


@audit.command()
@search_options
@limit_option
def show(limit: int, config: Path | None, data_dir: Path | None, **search: str | None) -> None:
    """Show the newest rows that match, or follow one STUDY from its arrival on."""
    with opened(Settings.load(config, data_dir=data_dir)) as session:
        newest = select(AuditEvent).where(*_conditions(session, **search)).order_by(AuditEvent.id.desc())
        events = session.scalars(newest if search["study"] else newest.limit(limit + 1)).all()
        has_more = len(events) > limit and not search["study"]
        if has_more:
            events = events[:limit]
        shown = events[::-1]
        rows = [
            [
                event.id,
                local_time(datetime.fromisoformat(event.at)),
                event.action,
                event.actor,
                _format_detail(detail),
            ]
            for event, detail in zip(shown, reasons.details(session, shown), strict=True)
        ]
    print_table(["ROW", "TIME", "ACTION", "BY", "DETAIL"], rows)
    if has_more:
        click.echo(f"These are the newest {limit} rows. --limit shows more.", err=True)


@audit.command()
@search_options
@click.option("--format", "kind", type=click.Choice(["csv", "jsonl"]), help="By --out's suffix, or jsonl.")
@click.option(
    "--out", type=click.File("w", "utf-8", atomic=True), default="-", help="A file [standard output]."
)
def export(
    kind: str | None, out: TextIO, config: Path | None, data_dir: Path | None, **search: str | None
) -> None:
    """Write all rows that match, with their hashes, as CSV or JSON Lines."""
    settings = Settings.load(config, data_dir=data_dir)
    with opened(settings, write=True) as session:
        conditions = _conditions(session, **search)
        audit_log.record(
            session, "audit.exported", None, user(), by=[name for name in search if search[name]]
        )
    with opened(settings) as session:
        query = select(*COLUMNS).where(*conditions).order_by(AuditEvent.id).execution_options(yield_per=5000)
        rows = session.connection().execute(query)
        if kind == "csv" or (not kind and out.name.lower().endswith(".csv")):
            csv.writer(out).writerows(_as_cells(iter(rows)))
        else:
            out.writelines(json.dumps(row._asdict()) + "\n" for row in rows)


@audit.command()
@click.option("--public-key", metavar="HEX", help="The key that signed the checkpoints [the node's own].")
@config_option
@data_dir_option
def verify(public_key: str | None, config: Path | None, data_dir: Path | None) -> None:
    """Check the hash chain and its signed checkpoints. Exits 0 only for an intact log."""
    if public_key and not re.fullmatch(r"[0-9a-fA-F]{64}", public_key):
        raise click.BadParameter("it has 64 hexadecimal digits, as `scopenode audit key` prints it.")
    settings = Settings.load(config, data_dir=data_dir)
    with opened(settings) as session:
        checkpoints = Checkpoints(settings).read(public_key)
        click.echo(f"The audit log is intact: {audit_log.verify(session, checkpoints)} rows.")


@audit.command()
@config_option
@data_dir_option
def key(config: Path | None, data_dir: Path | None) -> None:
    """Print the public key that checks this node's checkpoints. Keep a copy elsewhere."""
    click.echo(Checkpoints(Settings.load(config, data_dir=data_dir)).public_key)


def _conditions(
    session: Session,
    study: str | None,
    patient: str | None,
    peer: str | None,
    since: str | None,
    until: str | None,
) -> list[ColumnElement[bool]]:
    """Translate the search options into conditions on the audit log's rows."""
    conditions: list[ColumnElement[bool]] = []
    if study:
        trail = audit_log.trail(session, study) or audit_log.trail(session, find(session, study).study_uid)
        uid = next(event.study_uid for event in trail if event.study_uid)
        conditions.append(
            (AuditEvent.study_uid == uid)
            | AuditEvent.id.in_([each.id for each in trail if not each.study_uid])
        )
    if patient:
        conditions.append(
            AuditEvent.study_uid.in_(
                select(Study.study_uid).join(StudyIdentity).where(StudyIdentity.patient_id == patient.strip())
            )
        )
    if peer:
        # Only whole names match: PACS@10.0.0.5:104 is found by PACS and by 10.0.0.5, but not by 10.0.0.
        name = rf"(.*[@/ ])?{re.escape(peer.strip().lower())}([@:/ ].*)?"
        conditions.append(
            func.lower(AuditEvent.actor).regexp_match(f"^{name}$")
            | func.lower(AuditEvent.detail).regexp_match(
                '"destination": "' + name.replace(".*", '[^"]*') + '"'
            )
        )
    if since:
        conditions.append(AuditEvent.at >= _in_utc(typed_moment(since)[0]))
    if until:
        moment, whole_day = typed_moment(until)
        end = moment + (timedelta(days=1) if whole_day else timedelta(seconds=1))
        conditions.append(AuditEvent.at < _in_utc(end))
    return conditions


def _in_utc(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="microseconds")


def _as_cells(rows: Iterator[Row[Any]]) -> Iterator[list[object]]:
    """Yield the rows of a CSV file, with a quote before any cell that looks like a formula.

    A caller chooses its own AE title, and a spreadsheet would run it.
    """
    yield [column.name for column in COLUMNS]
    for row in rows:
        yield [f"'{cell}" if str(cell).lstrip().startswith(("=", "+", "-", "@")) else cell for cell in row]


def _format_detail(detail: dict[str, Any]) -> str:
    """Format a row's detail on one line. Letters of any script stay, and control characters are escaped."""
    return " ".join(
        f"{name}={json.dumps(value, ensure_ascii=not str(value).isprintable())}"
        for name, value in detail.items()
    )
