"""This module defines the command `scopenode analyze`."""

import json
from collections.abc import Mapping
from pathlib import Path

import click

from dicom_node.commands.options import config_option
from dicom_node.errors import UserError
from dicom_node.settings import Settings
from models.findings import Clinical
from models.plugins import PIPELINES, PipelineName
lazy from dicom_node.clinical.exports import read_export
lazy from models.runtime import Runtime
lazy from workers.analyst import Analyst
lazy from workers.offline.export import export_study
lazy from workers.offline.folders import sort_into_studies
lazy from workers.offline.laboratory import match_export


@click.command()
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder for results."
)
@click.option(
    "--as", "pipeline", type=click.Choice(PIPELINES), help="Use this pipeline, whatever the headers say."
)
@click.option(
    "--clinical",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A CSV or Excel export of HPV, cytology and zone.",
)
@click.option("--encoding", help="The encoding of a --clinical CSV file that is not Unicode, such as cp1252.")
@config_option
def analyze(
    paths: tuple[Path, ...],
    out: Path,
    pipeline: PipelineName | None,
    clinical: Path | None,
    encoding: str | None,
    config: Path | None,
) -> None:
    """Analyse DICOM files or folders, and write the results and findings.json."""
    settings = Settings.load(config)

    export = read_export(clinical, settings.laboratory, encoding) if clinical else None
    contents = sort_into_studies(paths, settings.rules, pipeline)
    skipped = contents.ignored | contents.unreadable
    for path, reason in skipped.items():
        click.echo(f"Skipped {path}: {reason}.", err=True)
    if not contents.studies:
        raise UserError(
            "Found no image to analyse. Name VL Endoscopic, VL Photographic or Secondary Capture files."
        )

    exported: Mapping[str, Clinical] = {}
    if export:
        exported, account = match_export(export, contents.studies, settings.laboratory)
        click.echo("\n".join(account), err=True)

    pipelines = {files.route.pipeline for files in contents.studies.values() if files.route.pipeline}
    analysts = _analysts(settings, pipelines) if pipelines else {}
    out.mkdir(parents=True, exist_ok=True)
    studies = []
    for uid, files in contents.studies.items():
        known = exported.get(uid, Clinical())
        studies.append(export_study(files, analysts.__getitem__, known, settings, out).findings)
        click.echo(f"{uid}: {studies[-1]['summary']}")
    findings = {
        "studies": studies,
        "skipped": [{"path": str(path), "reason": why} for path, why in skipped.items()],
    }
    (out / "findings.json").write_text(json.dumps(findings, indent=2) + "\n")
    click.echo(f"Results, for research use, are in {out}")
    if faults := {analyst.fault for analyst in analysts.values() if analyst.fault}:
        raise UserError(" ".join(faults))


def _analysts(settings: Settings, pipelines: set[PipelineName]) -> dict[PipelineName, Analyst]:
    runtime = Runtime.from_settings(settings)
    return {
        name: Analyst(name, settings.bundle_folder(name), settings.video_sample_rate, runtime)
        for name in pipelines
    }
