"""`scopenode train`."""

from datetime import UTC, datetime
from pathlib import Path

import click

from dicom_node.errors import UserError
from dicom_node.toml_file import explaining_faults, read_toml
from models.card import CARD_FILE, PIPELINES, PipelineName
from training.recipe import About, Recipe

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("pipeline", type=click.Choice(PIPELINES))
@click.option(
    "--data", required=True, type=click.Path(exists=True, path_type=Path), help="A manifest, or its folder."
)
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The new bundle's folder."
)
@click.option("--recipe", type=FILE, help="A recipe to use in place of small-data.")
@click.option("--about", type=FILE, help="The bundle's name, version and data credits, in TOML.")
def train(pipeline: PipelineName, data: Path, out: Path, recipe: Path | None, about: Path | None) -> None:
    """Train a bundle on labelled images, and measure it by cross-validation."""
    if (out / CARD_FILE).exists():
        raise UserError(f"{out} already holds a bundle. Choose another folder, or remove that one.")
    with explaining_faults(f"Bad values in {about}", "It may hold name, version, sources and limits."):
        defaults = {"name": f"{pipeline}-site", "version": f"{datetime.now(UTC):%Y.%m.%d.%H%M}"}
        described = About.model_validate(defaults | (read_toml(about) if about else {}))
    chosen = Recipe.read(pipeline, recipe)

    from training import trainer  # Imports torch.

    card = trainer.train(pipeline, data, chosen, described, out)
    click.echo(
        "\n".join([f"{card.title} is in {out}. On held-out images:", *(f"  {each}" for each in card.figures)])
    )
    click.echo(f'To serve it, set {pipeline} = "{out.resolve()}" under [bundles] in the settings.')
