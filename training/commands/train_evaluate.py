"""This module defines `scopenode train` and `scopenode evaluate`.

Torch takes seconds to import, so each command checks its input first.
"""

from datetime import UTC, datetime
from pathlib import Path

import click

from dicom_node.commands.options import config_option
from dicom_node.errors import UserError
from dicom_node.settings.toml_file import explaining_faults, read_toml
from models.card import CARD_FILE, Bundle
from models.plugins import PIPELINES, PipelineName, reference_folder
from training.bundle_files import patients_of, write_patients
from training.commands.learning import EXISTING, data_option, out_option, pipeline_argument, runtime_of
from training.data.manifest import VALIDATION_FILE, read_manifest, read_manifests
from training.data.set_aside import manifest_to_score
from training.recipe import About, Recipe
lazy from models.pipeline import load
lazy from training.evaluate import evaluation
lazy from training.fit.parent import Parent
lazy from training.fit.trainer import Trainer


@click.command()
@pipeline_argument
@click.option(
    "--data",
    required=True,
    multiple=True,
    type=EXISTING,
    help="A manifest, or its folder. Repeat it for more.",
)
@out_option
@click.option("--recipe", default="small-data", show_default=True, help="A recipe's name, or a file.")
@click.option("--seed", type=click.IntRange(0, 10**6), help="In place of the recipe's.")
@click.option(
    "--sensitivity",
    type=click.FloatRange(0, 1, min_open=True),
    help="Set a colposcopy classifier's thresholds for this sensitivity, such as 0.95.",
)
@click.option(
    "--from",
    "start",
    metavar="BUNDLE",
    help="Fine-tune this bundle's networks, and keep those without labels: a folder, reference, or none. "
    "Without it, networks start afresh, and the reference bundle's others are kept.",
)
@click.option(
    "--decline",
    multiple=True,
    type=EXISTING,
    help="A manifest of other anatomy, which the bundle learns to decline.",
)
@click.option(
    "--stain-colours", type=EXISTING, help="A table of colours, from which to learn the stains afresh."
)
@click.option("--about", type=EXISTING, help="The bundle's name, version and data credits, in TOML.")
@config_option
def train(
    pipeline: PipelineName,
    data: tuple[Path, ...],
    out: Path,
    recipe: str,
    seed: int | None,
    sensitivity: float | None,
    start: str | None,
    decline: tuple[Path, ...],
    stain_colours: Path | None,
    about: Path | None,
    config: Path | None,
) -> None:
    """Train a bundle and measure it on held-out patients. Run it again to resume after an interruption."""
    if (out / CARD_FILE).exists():
        raise UserError(f"{out} already holds a bundle. Choose another folder, or remove that one.")
    with explaining_faults(f"Bad values in {about}", "It may hold name, version, sources and limits."):
        defaults = {"name": f"{pipeline}-site", "version": f"{datetime.now(UTC):%Y.%m.%d.%H%M}"}
        described = About.model_validate(defaults | (read_toml(about) if about else {}))
    changes: dict[str, object] = {} if seed is None else {"seed": seed}
    chosen = Recipe.read(pipeline, recipe, **changes)
    if sensitivity:
        if pipeline != "colposcopy" or "classifier" not in chosen.networks:
            raise UserError("Only a colposcopy's case classifier takes --sensitivity. Leave it out.")
        chosen = Recipe.read(
            pipeline, recipe, networks={"classifier": {"sensitivity": sensitivity}}, **changes
        )
    folder = reference_folder(pipeline) if start in (None, "reference") else Path(str(start))
    earlier = None if start == "none" else Bundle.open(folder)
    if earlier and earlier.card.pipeline != pipeline:
        raise UserError(f"{start} is a {earlier.card.pipeline} bundle. Start from a {pipeline} one.")
    samples = read_manifests(data)
    others = read_manifests(decline)
    runtime = runtime_of(config)

    parent = Parent(earlier, fine_tunes=start is not None) if earlier else None
    card = Trainer(pipeline, samples, others, chosen, out, runtime, stain_colours, parent).train(described)
    patients = {each.patient for each in samples} | (patients_of(earlier) if earlier else set())
    write_patients(out, patients - set(card.training_data.pseudonyms))
    click.echo(
        "\n".join([f"{card.title} is in {out}. {card.method}", *(f"  {each}" for each in card.figures)])
    )
    click.echo(f"To add it to a node, run `scopenode models install {out}`.")


@click.command()
@click.argument("bundle")
@data_option
@out_option
@click.option("--stress", is_flag=True, help="Measure it under colour shifts and with inputs missing, too.")
@config_option
def evaluate(bundle: str, data: Path, out: Path, stress: bool, config: Path | None) -> None:
    """Measure BUNDLE on patients that it has not seen.

    BUNDLE is a folder, or uc or colposcopy for a reference bundle.
    """
    opened = Bundle.open(reference_folder(bundle) if bundle in PIPELINES else Path(bundle))
    manifest = manifest_to_score(data)
    samples = read_manifest(manifest)
    if manifest.name == VALIDATION_FILE:
        click.echo(
            f"{manifest} lists the patients set aside. Agree on thresholds before you see their scores.",
            err=True,
        )
    runtime = runtime_of(config)

    for figure in evaluation.evaluate(opened, load(opened, runtime), samples, stress, out):
        click.echo(figure)
    click.echo(f"The page is {out / 'index.html'}")
