"""`scopenode status` shows studies and their results."""

from collections.abc import Sequence
from datetime import UTC
from pathlib import Path

import click
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from dicom_node.commands.ledger_access import find, opened
from dicom_node.commands.options import config_option, data_dir_option, limit_option
from dicom_node.commands.output import local_time, print_table
from dicom_node.ledger.studies import identity
from dicom_node.ledger.tables import Delivery, Image, State, Study
from dicom_node.settings import Settings
from models.plugins import PIPELINES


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
            _print_identities(session, found)
            _print_results(session, found, settings.spool)
            return
        counts = session.execute(select(Study.state, func.count()).group_by(Study.state)).all()
        click.echo(", ".join(f"{count} {name}" for name, count in counts) or "No studies yet.")
        newest = select(Study).order_by(Study.id.desc()).limit(limit)
        if listed := session.scalars(newest.where(Study.state == state) if state else newest).all():
            click.echo()
            _print_studies(session, listed)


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
            study.explanation or "",
        ]
        for study in listed
    ]
    print_table(
        ["STUDY", "RECEIVED", "ACCESSION", "PIPELINE", "IMAGES", "STATE", "STUDY UID", "REASON"], rows
    )


def _print_identities(session: Session, study: Study) -> None:
    """Show whom the images name, if they do not all name the same."""
    if len(study.identities) < 2:
        return
    counts = identity.image_counts(session, study)
    rows = [
        [
            each.status,
            counts.get(each.id, 0),
            each.patient_id,
            each.values.stated_issuer,
            each.name,
            each.birth_date,
            each.sex,
            each.accession_number,
        ]
        for each in study.identities
    ]
    click.echo()
    print_table(["IDENTITY", "IMAGES", "PATIENT ID", "ISSUER", "NAME", "BORN", "SEX", "ACCESSION"], rows)


def _print_results(session: Session, study: Study, spool: Path) -> None:
    for report in study.reports:
        click.echo(f"\nReport {report.version}{' (withdrawn)' if report.retracted else ''}: {report.summary}")
        rows = []
        for result in report.results:
            deliveries = session.scalars(select(Delivery).where(Delivery.result_id == result.id))
            states = ", ".join(f"{delivery.destination} {delivery.state}" for delivery in deliveries)
            rows.append(
                [result.kind, states or "not sent", "purged" if result.purged else spool / result.path]
            )
        if rows:
            print_table(["RESULT", "DELIVERY", "FILE"], rows)
