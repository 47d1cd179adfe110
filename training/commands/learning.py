"""This module defines `scopenode experiment` and `dataset`.

Torch takes seconds to import, so each command checks its input first.
"""

from collections import Counter
from pathlib import Path

import click

from dicom_node.commands.options import config_option
from dicom_node.errors import UserError
from dicom_node.settings import Settings
from models.findings import counted
from models.plugins import PIPELINES, TRAINABLE_PIPELINES, PipelineName
from training.commands.bundles import with_settings
from training.data.manifest import VALIDATION_FILE, Sample, read_manifest, write_manifest
from training.data.requirements import lacking_columns
from training.data.set_aside import patients_to_set_aside
from training.recipe import Recipe
lazy from dicom_node.commands.ledger_access import user
lazy from dicom_node.ledger.database import Ledger
lazy from models.runtime import Runtime
lazy from training.data.export import Export, describe
lazy from training.data.importers import IMPORTERS
lazy from training.data.pictures import lesions_of, read_picture
lazy from training.synthetic.generated import write_examinations
lazy from training.uc.experiment import Experiment

COUNTED_COLUMNS = (
    "uc",
    "mayo",
    "examination_mayo",
    "location",
    "stain",
    "histology",
    "hpv",
    "cytology",
    "zone",
    "split",
    "device",
)
EXISTING = click.Path(exists=True, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
pipeline_argument = click.argument("pipeline", type=click.Choice(TRAINABLE_PIPELINES))
data_option = click.option("--data", required=True, type=EXISTING, help="A manifest, or its folder.")
out_option = click.option("--out", required=True, type=FOLDER, help="The folder to write to.")


@click.command()
@data_option
@out_option
@click.option("--recipe", default="paper", show_default=True, help="A UC recipe's name, or a file.")
@click.option(
    "--labelled", default=0.1, type=click.FloatRange(0, 1, min_open=True, max_open=True), show_default=True
)
@click.option("--seeds", default=3, type=click.IntRange(2), show_default=True)
@config_option
def experiment(data: Path, out: Path, recipe: str, labelled: float, seeds: int, config: Path | None) -> None:
    """Compare the order-guided UC method with its baselines and ablations, on a share of the labels."""
    chosen = Recipe.read("uc", recipe)
    samples = read_manifest(data)
    runtime = runtime_of(config)

    click.echo(Experiment(samples, chosen, labelled, out, runtime).run(seeds))
    click.echo(f"The tables and the prediction strips are in {out}")


@click.group()
def dataset() -> None:
    """Export, check, import and generate data sets."""


@dataset.command()
@click.argument("pipeline", type=click.Choice(PIPELINES))
@out_option
@click.option(
    "--set-aside",
    default=0.25,
    type=click.FloatRange(0, 1),
    show_default=True,
    help="The share of new patients to reserve for validation, in this and every later export.",
)
@click.option("--labelled-only", is_flag=True, help="Only studies with a review or histology.")
@click.option("--keep", is_flag=True, help="Spare these studies from the purge, as reviewed ones are.")
@click.option(
    "--outlines-from",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="An earlier export, whose corrected outlines to take over.",
)
@with_settings
def export(
    settings: Settings,
    pipeline: PipelineName,
    out: Path,
    set_aside: float,
    labelled_only: bool,
    keep: bool,
    outlines_from: Path | None,
) -> None:
    """Write the node's studies and their reviews as a data set, under pseudonyms."""
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty. Choose another folder, or remove it.")

    ledger = Ledger(settings)
    exported = Export(ledger, ledger.open_spool(), pipeline, out, outlines_from).run(
        labelled_only, set_aside, keep, user()
    )
    for purpose, name, samples in (
        ("training", "manifest.csv", exported.training),
        ("validation", VALIDATION_FILE, exported.validation),
    ):
        if samples:
            click.echo(f"For {purpose}, in {out / name}: ", nl=False)
            _describe(read_manifest(out / name))
    for label, device in exported.devices.items():
        click.echo(f"{label} is {device or 'unnamed'}")
    if exported.left_out:
        click.echo(f"Left out: {describe(exported.left_out)}")
    click.echo(
        "Text within the field of view stays. Look through the pictures before they leave the hospital."
    )


@dataset.command()
@click.argument("manifest", type=EXISTING)
@click.option(
    "--for",
    "pipeline",
    type=click.Choice(TRAINABLE_PIPELINES),
    help="Name the columns that its recipe lacks.",
)
@click.option("--recipe", default="small-data", show_default=True, help="With --for: a name, or a file.")
def check(manifest: Path, pipeline: PipelineName | None, recipe: str) -> None:
    """Open every image and outline of MANIFEST, name each bad row, and count the labels."""
    chosen = Recipe.read(pipeline, recipe) if pipeline else None
    samples = read_manifest(
        manifest, lambda each: lesions_of(each, read_picture(each.image, each.frame).shape)
    )
    _describe(samples)
    if pipeline and chosen:
        lacking = lacking_columns(pipeline, chosen, samples)
        for network, columns in lacking.items():
            click.echo(f"The {network} of {recipe} finds no {', no '.join(columns)}.")
        if not lacking:
            click.echo(f"The recipe {recipe} lacks no column.")


@dataset.command("set-aside")
@click.argument("manifest", type=EXISTING)
@out_option
@click.option(
    "--share", default=0.25, type=click.FloatRange(0, 1, min_open=True, max_open=True), show_default=True
)
def set_aside_patients(manifest: Path, out: Path, share: float) -> None:
    """Divide MANIFEST into patients for training and patients for validation, as an export does."""
    samples = read_manifest(manifest)
    reserved = patients_to_set_aside(samples, share)
    if not reserved:
        raise UserError(f"A share of {share:g} of these patients is none. Add patients, or raise --share.")
    if (out / VALIDATION_FILE).exists():
        raise UserError(f"{out / VALIDATION_FILE} exists. Choose another folder, or remove it.")
    for path, is_reserved in (_new_manifest(out), False), (out / VALIDATION_FILE, True):
        part = [each for each in samples if (each.patient in reserved) == is_reserved]
        write_manifest(path, part)
        click.echo(f"In {path}: ", nl=False)
        _describe(part)


@dataset.command("import")
@click.argument("name", type=click.Choice(["limuc", "hyperkvasir", "annocerv"], case_sensitive=False))
@click.argument("download", type=click.Path(exists=True, file_okay=False, path_type=Path))
@out_option
def import_download(name: str, download: Path, out: Path) -> None:
    """Write a manifest for the unpacked DOWNLOAD of a public data set. Its images stay where they are."""
    manifest = _new_manifest(out)
    samples = list(IMPORTERS[name](download, out))
    if not samples:
        raise UserError(
            f"{download} holds no {name} images. Name the folder into which the download was unpacked."
        )
    write_manifest(manifest, samples)
    _describe(samples)


@dataset.command()
@pipeline_argument
@out_option
@click.option("--patients", default=240, type=click.IntRange(1), show_default=True)
@click.option(
    "--rows", default=128, type=click.IntRange(96, 4096), show_default=True, help="Each picture's height."
)
@click.option("--seed", default=0, type=click.IntRange(0), show_default=True)
@click.option(
    "--hard", is_flag=True, help="Colonoscopies that are more like the disease, to compare methods."
)
def generate(pipeline: PipelineName, out: Path, patients: int, rows: int, seed: int, hard: bool) -> None:
    """Generate labelled examinations, to try training without patients."""
    if hard and pipeline != "uc":
        raise UserError(f"There are no hard {pipeline} examinations. Leave out --hard.")

    manifest = _new_manifest(out)
    samples = write_examinations(pipeline, patients, rows, seed, out / "images", hard)
    write_manifest(manifest, samples)
    _describe(samples)


def runtime_of(config: Path | None) -> Runtime:
    settings = Settings.load(config)

    return Runtime.from_settings(settings)


def _new_manifest(folder: Path) -> Path:
    if (manifest := folder / "manifest.csv").exists():
        raise UserError(f"{manifest} exists. Choose another folder, or remove it.")
    return manifest


def _describe(samples: list[Sample]) -> None:
    click.echo(f"{len(samples)} images of {len({each.patient for each in samples})} patients")
    for column in COUNTED_COLUMNS:
        labels = [(getattr(each, column), each.patient) for each in samples]
        images = Counter(value for value, _ in labels if value not in (None, ""))
        patients = Counter(value for value, _ in set(labels))
        counts = [
            f"{value} {count} ({counted(patients[value], 'patient')})"
            for value, count in sorted(images.items())
        ]
        if counts:
            click.echo(f"  {column}: {', '.join(counts)}")
    if outlined := sum(each.region is not None for each in samples):
        click.echo(f"  region: {outlined}")
    if drafts := sum(each.draft for each in samples):
        click.echo(
            f"  the model's outlines, unused until corrected or ticked as checked in labelme: {drafts}"
        )
