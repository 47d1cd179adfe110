"""This module defines `scopenode models`. SQL and torch are imported only by the commands that use them."""

import os
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from dicom_node.commands.options import config_option, data_dir_option
from dicom_node.errors import UserError
from dicom_node.settings import Settings
from models.card import BACKBONES, Backbone, Bundle, Card, copy_backbones
from models.plugins import PIPELINES, PipelineName, reference_folder
lazy from dicom_node.ledger.registry import bundle_store
lazy from models.install import install as install_backbone
lazy from models.install import install_from_hub
lazy from models.model import load_model
lazy from models.nets.added_backbones import add_file
lazy from models.nets.backbones import is_published
lazy from models.runtime import Runtime
lazy from training.bundle_files import BACKBONE_FOLDER, pack, unpacked
lazy from training.commands.node_bundles import NodeBundles, describe_checks
lazy from training.data.manifest import read_manifest
lazy from training.data.set_aside import manifest_to_score
lazy from training.evaluate import validation
lazy from training.scoring.thresholds import Thresholds, template

HUB_PREFIX = "hf-hub:"
bundle_argument = click.argument("name", metavar="BUNDLE")


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options --config and --data-dir, and pass it the settings that they name."""

    @config_option
    @data_dir_option
    @wraps(command)
    def run(config: Path | None, data_dir: Path | None, **arguments: Any) -> None:
        command(Settings.load(config, data_dir=data_dir), **arguments)

    return run


def _some_text(_: click.Context, __: click.Parameter, written: str) -> str:
    if not (line := " ".join(written.split())) or len(line) > 200:
        raise click.BadParameter("write 1 to 200 characters.")
    return line


@click.group()
def models() -> None:
    """Install, validate, activate and roll back models. A running node follows without a restart.

    BUNDLE is a name, NAME:VERSION, the start of a checksum, or uc or colposcopy for the active bundle.
    """


@models.command("list")
@with_settings
def list_bundles(settings: Settings) -> None:
    """Show the node's bundles, their status and their held-out figures."""
    if _has_node(settings):
        click.echo(_node_bundles(settings).overview())
        return
    click.echo(f"There is no node in {settings.data_dir} yet. A new one starts with these bundles.")
    for bundle in _default_bundles(settings):
        card = bundle.card
        installed = all(backbone.path.is_file() for backbone in card.backbones)
        ready = "ready" if installed else "needs `scopenode models install`"
        click.echo(f"\n{card.pipeline}: {card.title} ({ready})\n  {bundle.folder}")
        for figure in card.figures:
            click.echo(f"  {figure}")


@models.command()
@bundle_argument
@with_settings
def show(settings: Settings, name: str) -> None:
    """Show a BUNDLE's card, its validations and how it compares in shadow."""
    click.echo(_node_bundles(settings).describe(name))


@models.command()
@click.argument("sources", metavar="[FOLDER|ZIP|BACKBONE]...", nargs=-1)
@click.option(
    "--as", "name", metavar="ARCHITECTURE.TAG", help="Install a safetensors file as this timm backbone."
)
@with_settings
def install(settings: Settings, sources: tuple[str, ...], name: str | None) -> None:
    """Add a trained or exported bundle to the node, or download a public backbone.

    BACKBONE is a timm name, such as resnet18.a1_in1k, or hf-hub:OWNER/REPOSITORY.
    With no argument, download the backbones that the reference bundles need.
    """
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read when the hub's client is imported.
    if name:
        if len(sources) != 1:
            raise UserError("With --as, name one safetensors file.")
        sources = (add_file(Path(sources[0]), name).name,)
    sources = tuple(each if each in BACKBONES or Path(each).exists() else _from_hub(each) for each in sources)
    references = [] if sources else [Bundle.open(reference_folder(pipeline)) for pipeline in PIPELINES]
    backbones = {backbone for bundle in references for backbone in bundle.card.backbones}
    backbones |= {BACKBONES[source] for source in sources if source in BACKBONES}
    _download(backbones)
    if backbones and settings.broker_url:  # Workers on other machines take them from the spool.
        settings.spool.mkdir(0o700, parents=True, exist_ok=True)  # This may precede the node's first start.
        bundle_store.share(settings.spool, backbones)
    for source in sources:
        if source not in BACKBONES:
            _install_bundle(settings, Path(source))


@models.command()
@bundle_argument
@click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A new ZIP file.")
@with_settings
def export(settings: Settings, name: str, out: Path) -> None:
    """Pack a BUNDLE, or a bundle's folder, with its backbones, for a machine without internet."""
    if out.exists():
        raise UserError(f"{out} exists. Choose another name, or remove it.")
    bundle = _anywhere(settings, name)
    pack(bundle, out)
    click.echo(f"{bundle.card.title} is in {out} ({out.stat().st_size / 1e6:.0f} MB).")
    click.echo(f"On the other machine, run `scopenode models install {out.name}`.")


@models.command()
@bundle_argument
@with_settings
def thresholds(settings: Settings, name: str) -> None:
    """Print a file of thresholds for a BUNDLE's validation, to fill in."""
    click.echo(template(_anywhere(settings, name).card))


@models.command()
@bundle_argument
@click.option(
    "--data", required=True, type=click.Path(exists=True, path_type=Path), help="A manifest, or an export."
)
@click.option(
    "--thresholds",
    "file",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="What it must reach, in TOML.",
)
@click.option("--approver", required=True, callback=_some_text, help="Who answers for its clinical use.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="A folder for a page about it.")
@with_settings
def validate(settings: Settings, name: str, data: Path, file: Path, approver: str, out: Path | None) -> None:
    """Score a BUNDLE on patients that are new to it. Passing lifts "research use"; failing exits 1."""
    node_bundles = _node_bundles(settings)
    bundle = node_bundles.open(name)
    required = Thresholds.read(file, bundle.card)
    samples = read_manifest(manifest_to_score(data))
    if left_out := required.left_out(bundle.card):
        whole = bundle.card.title
        bundle = node_bundles.install_without(bundle, left_out)
        click.echo(
            f"The thresholds leave out {' and '.join(sorted(left_out))}, so they cannot validate {whole}. "
            f"The rest of it is installed and scored as {bundle.card.name}:{bundle.card.version}."
        )
    scored = validation.validate(
        settings, node_bundles.ledger, bundle, samples, required, approver, node_bundles.actor, out
    )
    click.echo("\n".join(describe_checks(scored)))
    if out:
        click.echo(f"The page is {out / 'index.html'}")
    if scored.state != "passed":
        raise UserError(f"{bundle.card.title} has not met every requirement, and is for research use.")
    click.echo(f"{bundle.card.title} is validated, approved by {approver}.")
    if bundle.card.pipeline == "uc" and not required.is_by_examination:
        click.echo(
            "No threshold was by examination, so this does not show how often its call, subscore or extent "
            'for a whole examination is right here. Yet its reports drop "research use" for those too.',
            err=True,
        )


@models.command()
@bundle_argument
@click.option("--reason", required=True, callback=_some_text, help="For the audit log.")
@with_settings
def withdraw(settings: Settings, name: str, reason: str) -> None:
    """End a BUNDLE's validation, so that its new reports say "research use" again."""
    click.echo(_node_bundles(settings).withdraw(name, reason))


@models.command()
@bundle_argument
@with_settings
def activate(settings: Settings, name: str) -> None:
    """Have all workers use a BUNDLE from now on."""
    click.echo(_node_bundles(settings).activate(name))


@models.command()
@click.argument("pipeline", type=click.Choice(PIPELINES))
@with_settings
def rollback(settings: Settings, pipeline: PipelineName) -> None:
    """Return a pipeline to the bundle that was active before."""
    click.echo(_node_bundles(settings).roll_back(pipeline))


@models.command()
@bundle_argument
@click.option(
    "--past", default=0, type=click.IntRange(0, 10_000), help="Also run it on so many recent studies."
)
@click.option("--stop", is_flag=True, help="Stop it. The comparison is kept.")
@with_settings
def shadow(settings: Settings, name: str, past: int, stop: bool) -> None:
    """Run a BUNDLE beside the active one, and compare the two. It reports and sends nothing."""
    node_bundles = _node_bundles(settings)
    click.echo(node_bundles.stop_shadow(name) if stop else node_bundles.start_shadow(name, past))


def _from_hub(source: str) -> str:
    """Download a backbone that this machine does not know yet, and return its name for recipes."""
    if not source.startswith(HUB_PREFIX) and not is_published(source):
        raise UserError(
            f"{source} is no folder or file, nor one of the backbones {', '.join(BACKBONES)} "
            "or another that timm publishes."
        )
    repository = source.removeprefix(HUB_PREFIX) if source.startswith(HUB_PREFIX) else f"timm/{source}"
    return install_from_hub(repository).name


def _install_bundle(settings: Settings, source: Path) -> None:
    with unpacked(source) as bundle:
        copy_backbones(bundle.card.backbones, source=bundle.folder / BACKBONE_FOLDER)
        _download(
            each for each in bundle.card.backbones if each in BACKBONES.values() and not each.path.exists()
        )
        _try_out(bundle)
        if not _has_node(settings):
            click.echo(f"There was no node in {settings.data_dir}, so its database is new.")
        click.echo(_node_bundles(settings, create=True).install(bundle))


def _try_out(bundle: Bundle) -> None:
    """Load a bundle once, so that one which cannot load is never there to be activated."""
    load_model(bundle, Runtime.create("cpu"))  # The settings may name a GPU that only the workers have.


def _download(backbones: Iterable[Backbone]) -> None:
    for backbone in backbones:
        install_backbone(backbone)
        click.echo(f"{backbone.name} is installed at {backbone.path}")


def _anywhere(settings: Settings, name: str) -> Bundle:
    """Find a bundle in a folder, in the node or, on a machine without one, among the default bundles."""
    if name not in PIPELINES and Path(name).is_dir():
        return Bundle.open(Path(name))
    if not _has_node(settings):
        for bundle in _default_bundles(settings):
            if name in _names(bundle.card):
                return bundle
    return _node_bundles(settings).open(name)


def _names(card: Card) -> set[str]:
    return {card.pipeline, card.name, card.title, f"{card.name}:{card.version}"}


def _default_bundles(settings: Settings) -> list[Bundle]:
    return [Bundle.open(settings.bundle_folder(pipeline), pipeline) for pipeline in PIPELINES]


def _has_node(settings: Settings) -> bool:
    return bool(settings.database_url) or (settings.data_dir / "scopenode.db").is_file()


def _node_bundles(settings: Settings, create: bool = False) -> NodeBundles:
    return NodeBundles(settings, create)
