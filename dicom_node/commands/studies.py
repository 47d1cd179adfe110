"""`scopenode route`, `retry`, `resend`, `retract` and `discard` act on one study or many."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from dicom_node.commands.ledger_access import find, open_ledger, user
from dicom_node.commands.options import config_option, data_dir_option, yes_option
from dicom_node.errors import UserError
from dicom_node.ledger.audit import reasons
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import actions, selection
from dicom_node.ledger.studies.refusals import RefusedActionError
from dicom_node.ledger.studies.selection import Action, Selection
from dicom_node.ledger.tables import State
from dicom_node.settings import Settings
from dicom_node.typed_dates import typed_days
from models.plugins import PIPELINES
lazy from dicom_node.ledger.studies import retraction
lazy from dicom_node.results.writer import load_standard


@dataclass(frozen=True)
class StudyArguments:
    """These arguments of a command line name the studies to act on."""

    ledger: Ledger
    names: tuple[str, ...]
    states: tuple[str, ...]
    days: str | None
    yes: bool

    def apply(self, verb: str, action: Action, is_final: bool = False) -> None:
        """Apply an action to the studies, and print what became of each.

        It asks first if the studies were not named one by one, or if the action cannot be undone
        (`is_final`).
        """
        with self.ledger.read() as session:
            selected = Selection(
                ids=[find(session, name).id for name in self.names],
                states=list(map(State, self.states)),
                days=typed_days(self.days) if self.days else None,
                spare_training=is_final and not self.names,
            )
            ids = selected.find(session)
        if not ids:
            click.echo("No study fits.")
            return
        if not self.yes and (is_final or not self.names):
            subject = f"study {ids[0]}" if len(ids) == 1 else f"{len(ids)} studies"
            click.confirm(f"{verb} {subject}?", abort=True)
        outcome = selection.apply(self.ledger, selected, ids, action)
        for sentence in outcome.done.values():
            click.echo(sentence)
        if outcome.refused:
            lines = list(map(_with_hint, outcome.refused.values()))
            if len(ids) > 1:
                lines.insert(0, f"{len(outcome.refused)} of {len(ids)} studies were left as they are:")
            raise UserError("\n  ".join(lines))


def _with_hint(refusal: UserError) -> str:
    if isinstance(refusal, RefusedActionError):
        return f"{refusal} {refusal.command_line_hint}"
    return str(refusal)


def acts_on_studies(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the arguments that choose studies, and pass it the choice."""

    @click.argument("names", metavar="[STUDY]...", nargs=-1)
    @click.option(
        "--state",
        "states",
        multiple=True,
        type=click.Choice([str(state) for state in State], case_sensitive=False),
        help="All studies in this state. May be repeated.",
    )
    @click.option("--date", "days", metavar="DAY[..DAY]", help="All studies received on this day, or these.")
    @yes_option
    @config_option
    @data_dir_option
    @wraps(command)
    def with_studies(
        names: tuple[str, ...],
        states: tuple[str, ...],
        days: str | None,
        yes: bool,
        config: Path | None,
        data_dir: Path | None,
        **options: Any,
    ) -> None:
        with open_ledger(Settings.load(config, data_dir=data_dir)) as ledger:
            command(StudyArguments(ledger, names, states, days, yes), **options)

    return with_studies


@click.command()
@click.option("--as", "pipeline", required=True, type=click.Choice(PIPELINES))
@click.option("--without-conflicts", is_flag=True, help="Leave out images that contradict earlier ones.")
@click.option("--corrected", is_flag=True, help="Use the patient and the images that arrived last.")
@acts_on_studies
def route(studies: StudyArguments, pipeline: str, without_conflicts: bool, corrected: bool) -> None:
    """Release each held or retracted STUDY to a pipeline."""
    keep: actions.Keep | None = None
    if corrected:
        keep = "corrected"
    elif without_conflicts:
        keep = "first"
    studies.apply("Route", partial(actions.route, pipeline=pipeline, actor=user(), keep=keep))


@click.command()
@acts_on_studies
def retry(studies: StudyArguments) -> None:
    """Analyse each STUDY again if it failed or its bundle changed, and send what is still undelivered."""
    studies.apply("Retry", partial(actions.retry, actor=user()))


@click.command()
@acts_on_studies
def resend(studies: StudyArguments) -> None:
    """Send the newest report of each STUDY again, with the same UIDs."""
    studies.apply("Resend", partial(actions.resend, actor=user()))


@click.command()
@click.option("--reason", required=True, help="Why. Readers see it in the PACS.")
@click.option("--superseded", is_flag=True, help="Keep the newest report, and withdraw those before it.")
@click.option(
    "--send-nothing", is_flag=True, help="Tell no destination, as for a study that the PACS has deleted."
)
@acts_on_studies
def retract(studies: StudyArguments, reason: str, superseded: bool, send_nothing: bool) -> None:
    """Withdraw the results of each STUDY from every destination that has them."""
    load_standard()  # Otherwise the first notice would load it while the write lock is held.
    action = partial(
        retraction.retract,
        spool=studies.ledger.open_spool(),
        reason=reasons.normalise(reason),
        actor=user(),
        superseded=superseded,
        send_nothing=send_nothing,
    )
    studies.apply("Retract", action)


@click.command()
@acts_on_studies
def discard(studies: StudyArguments) -> None:
    """Stop all work on each STUDY, and delete its images and results from the node.

    What a PACS already has stays there. By --state or --date, studies kept for training are spared.
    """
    action = partial(actions.discard, spool=studies.ledger.open_spool(), actor=user())
    studies.apply("Delete the images and results of", action, is_final=True)
