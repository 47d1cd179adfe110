"""`scopenode models`."""

import os

import click

from models.card import PIPELINES, Bundle, reference_folder


@click.group()
def models() -> None:
    """Install and list the reference models."""


@models.command("install")
def install_backbones() -> None:
    """Download the public backbone that the reference bundles need (88 MB, once)."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read when the hub's client is imported.
    from models.install import install

    for backbone in {bundle.card.architecture.backbone for bundle in _reference_bundles()}:
        install(backbone)
        click.echo(f"{backbone.name} is installed at {backbone.path}")


@models.command("list")
def list_bundles() -> None:
    """Show the reference bundles and their held-out figures."""
    for bundle in _reference_bundles():
        card = bundle.card
        ready = "ready" if card.architecture.backbone.path.is_file() else "needs `scopenode models install`"
        click.echo(f"{card.pipeline}: {card.title} ({ready})\n  {bundle.folder}")
        for figure in card.figures:
            click.echo(f"  {figure}")


def _reference_bundles() -> list[Bundle]:
    return [Bundle.open(reference_folder(pipeline), pipeline) for pipeline in PIPELINES]
