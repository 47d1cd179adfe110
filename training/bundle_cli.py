"""`scopenode models`."""

import os

import click

from models.card import BACKBONES, PIPELINES, Bundle, reference_folder


@click.group()
def models() -> None:
    """Install and list the reference models."""


@models.command("install")
@click.argument("names", metavar="[BACKBONE]...", nargs=-1, type=click.Choice(list(BACKBONES)))
def install_backbones(names: tuple[str, ...]) -> None:
    """Download the public backbones that the reference bundles need, or the named ones."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read when the hub's client is imported.
    from models.install import install

    needed = {backbone for bundle in _reference_bundles() for backbone in bundle.card.backbones}
    for backbone in [BACKBONES[name] for name in names] or needed:
        install(backbone)
        click.echo(f"{backbone.name} is installed at {backbone.path}")


@models.command("list")
def list_bundles() -> None:
    """Show the reference bundles and their held-out figures."""
    for bundle in _reference_bundles():
        card = bundle.card
        installed = all(backbone.path.is_file() for backbone in card.backbones)
        ready = "ready" if installed else "needs `scopenode models install`"
        click.echo(f"{card.pipeline}: {card.title} ({ready})\n  {bundle.folder}")
        for figure in card.figures:
            click.echo(f"  {figure}")


def _reference_bundles() -> list[Bundle]:
    return [Bundle.open(reference_folder(pipeline), pipeline) for pipeline in PIPELINES]
