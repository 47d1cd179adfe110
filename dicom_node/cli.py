"""This module defines the `scopenode` command.

It imports a subcommand only to run it, so that start-up stays quick.
"""

import gc
import pkgutil
from typing import Any

import click

from dicom_node import __version__
from dicom_node.logs import protect_patient_data
from models.errors import ScopeNodeError

COMMANDS = {
    "demo": ("training.demo.command:demo", "Send studies through a node and a small PACS."),
    "init": ("dicom_node.commands.init:init", "Write a commented settings file."),
    "doctor": ("dicom_node.commands.doctor:doctor", "Check the set-up, and say how to mend it."),
    "serve": ("dicom_node.commands.serve:serve", "Receive studies, analyse them and deliver the results."),
    "analyze": ("workers.offline.analyze:analyze", "Analyse DICOM files, with no server."),
    "pull": ("dicom_node.commands.pull:pull", "Fetch studies from the PACS, behind live work."),
    "status": ("dicom_node.commands.status:status", "Show studies and their states."),
    "route": ("dicom_node.commands.studies:route", "Release a held study to a pipeline."),
    "retry": ("dicom_node.commands.studies:retry", "Analyse or deliver a study again."),
    "resend": ("dicom_node.commands.studies:resend", "Send a report again."),
    "retract": ("dicom_node.commands.studies:retract", "Withdraw wrong or superseded results."),
    "discard": ("dicom_node.commands.studies:discard", "Stop work on studies, and delete their files."),
    "erase": ("dicom_node.commands.erase:erase", "Remove a patient from the node, for good."),
    "clinical": ("dicom_node.commands.clinical:clinical", "Import HPV, cytology, zone and histology."),
    "users": ("dicom_node.commands.users:users", "Manage the console's logins and API tokens."),
    "backup": ("dicom_node.commands.backup:backup", "Write or restore a backup of the ledger and its files."),
    "audit": ("dicom_node.commands.audit:audit", "Search, export and verify the audit log."),
    "models": ("training.commands.bundles:models", "Install, validate, activate and roll back models."),
    "dataset": ("training.commands.learning:dataset", "Export, check, import and generate data sets."),
    "evaluate": ("training.commands.train_evaluate:evaluate", "Measure a bundle, and write a page about it."),
    "experiment": (
        "training.commands.learning:experiment",
        "Compare the order-guided UC method with its baselines.",
    ),
    "train": ("training.commands.train_evaluate:train", "Train a bundle on labelled images."),
}


class LazyGroup(click.Group):
    """A lazy group imports each subcommand on demand, and prints expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(COMMANDS[cmd_name][0]) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ScopeNodeError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # click ends quietly, as `scopenode status | head` expects.
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            remedy = "Check the path, its permissions and the free space."
            raise click.ClickException(f"{cause}. {remedy}") from error


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="scopenode")
def main() -> None:
    """An AI node for hospital PACS: colonoscopy and colposcopy studies in, DICOM SR and SEG out."""
    protect_patient_data()
    # Collecting garbage among the libraries' own objects would slow a command that loads torch.
    gc.set_threshold(20_000)
