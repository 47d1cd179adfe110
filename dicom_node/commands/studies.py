"""`scopenode route`, `retry` and `retract` act on studies."""

from pathlib import Path

import click

from dicom_node.commands.ledger_access import find, opened, user
from dicom_node.commands.options import config_option, data_dir_option
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import actions
from dicom_node.settings import Settings
from models.card import PIPELINES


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
            from dicom_node.ledger.studies.retraction import adopt_correction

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
    from dicom_node.ledger.studies import retraction  # Imports pydicom, which the other commands do without.

    settings = Settings.load(config, data_dir=data_dir)
    with opened(settings, write=True) as session:
        found = find(session, study)
        count = retraction.retract(session, Spool(settings.spool), found, reason, user(), superseded)
    others = "Others keep them, marked as replaced." if superseded else "Others get a report that says so."
    click.echo(
        f"Reports withdrawn from study {found.id}: {count}. "
        f"Destinations with iocm get a rejection note. {others}"
    )
