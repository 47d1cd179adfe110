"""This module keeps bundles' files in the spool, where workers on any machine find them."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sqlalchemy.orm import Session

from dicom_node.ledger.registry import bundles
from dicom_node.ledger.tables import InstalledBundle
from dicom_node.settings import Settings
from models.card import Backbone, Bundle, BundleError, copy_backbones
from models.plugins import PIPELINES, PipelineName


def folder(spool: Path, checksum: str) -> Path:
    """Return the spool's folder for one bundle."""
    return spool / "bundles" / checksum


def backbones(spool: Path) -> Path:
    """Return the spool's folder for the backbones that bundles share."""
    return spool / "bundles" / "backbones"


def keep(spool: Path, bundle: Bundle) -> None:
    """Copy a bundle into the spool, or mend a damaged copy. Do this before the ledger names the bundle."""
    (spool / "bundles").mkdir(exist_ok=True)
    bundle.copy_to(folder(spool, bundle.checksum))


def share(spool: Path, public: Iterable[Backbone]) -> None:
    """Copy backbones from this machine's cache to the spool, for workers on other machines."""
    (spool / "bundles").mkdir(exist_ok=True)
    copy_backbones(public, target=backbones(spool))


def ready(spool: Path, checksum: str) -> Bundle:
    """Open and check an installed bundle, and fetch from the spool any backbone that this machine lacks."""
    bundle = Bundle.open(folder(spool, checksum), checksum=checksum)
    missing = (backbone for backbone in bundle.card.backbones if not backbone.path.is_file())
    copy_backbones(missing, source=backbones(spool))
    return bundle


def adopt(session: Session, settings: Settings, pipeline: PipelineName, actor: str) -> InstalledBundle:
    """Make the bundle of these settings the one that serves while nobody has activated another."""
    bundle = Bundle.open(settings.bundle_folder(pipeline), pipeline)
    keep(settings.spool, bundle)
    entry = bundles.register(session, bundle, actor)
    bundles.make_default(session, entry, actor)
    return entry


def active(session: Session, settings: Settings, pipeline: PipelineName, actor: str) -> InstalledBundle:
    """Return the pipeline's active bundle. The session must be a writing one.

    Where no node has yet started, the settings of the first process to ask name the default.
    """
    return bundles.active(session, pipeline) or adopt(session, settings, pipeline, actor)


def start_node(session: Session, settings: Settings) -> list[InstalledBundle]:
    """Make the bundles of the node's settings the defaults, and return the active bundles.

    The node's settings decide, whatever a worker's say.
    """
    in_use = []
    for pipeline in PIPELINES:
        default = adopt(session, settings, pipeline, "node")
        in_use.append(bundles.active(session, pipeline) or default)
        with suppress(BundleError):  # A worker that meets it says so, and images must still be received.
            if settings.broker_url:
                shared = backbones(settings.spool)
                absent = (each for each in default.card.backbones if not (shared / each.path.name).is_file())
                share(settings.spool, absent)
            else:
                ready(settings.spool, in_use[-1].checksum)
    return in_use
