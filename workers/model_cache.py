"""This module loads the bundles that the ledger names, so that all workers change over without a restart."""

import logging
import threading
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from sqlalchemy.orm import Session

from dicom_node.ledger import heartbeats
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.registry import bundle_store, bundles
from dicom_node.settings import Settings
from models.card import BundleError, backbone_cache
from models.plugins import PipelineName
from workers.analyst import Analyst
lazy from models.runtime import Runtime

NOT_LOADED = "it has yet to load the active bundle"
NICENESS = 10
"""When cores are short, intake comes before inference. Only the heavy work lowers its priority: a thread that
writes to the ledger must finish soon, since intake waits for its lock."""

log = logging.getLogger(__name__)


class ActiveBundle(NamedTuple):
    """This record names the active bundle of a pipeline, and says whether the site has validated it."""

    checksum: str | None
    validated: bool


def active_bundle(session: Session, pipeline: PipelineName) -> ActiveBundle:
    active = bundles.active(session, pipeline)
    return ActiveBundle(active.checksum, bool(active.validation)) if active else ActiveBundle(None, False)


def another_can_serve(session: Session, pipeline: PipelineName) -> bool:
    """Tell whether some worker has loaded the active bundle, or has yet to try.

    A worker that cannot load it asks this, or it would replace the other's findings with "not assessed".
    """
    active = bundles.active(session, pipeline)
    states = {each.bundle for each in heartbeats.alive(session, pipeline)}
    return active is not None and bool(states & {active.title, NOT_LOADED})


def load(settings: Settings, pipeline: PipelineName, checksum: str, runtime: Runtime) -> Analyst:
    """Load an installed bundle. If that fails, the analyst's `fault` says why."""
    spool = settings.spool
    fault = None
    try:
        bundle_store.ready(spool, checksum)
    except BundleError as error:
        fault = str(error)
    except OSError as error:
        fault = f"Cannot copy a backbone to {backbone_cache()}: {error.strerror}. Make that folder writable."
    analyst = Analyst(pipeline, bundle_store.folder(spool, checksum), settings.video_sample_rate, runtime)
    if fault:
        analyst.bundle = None
        analyst.model = None
        analyst.fault = fault
    return analyst


class ModelCache:
    """A model cache loads each bundle once.

    It tries an unusable bundle again each time, so that mending one needs no restart.
    """

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.settings = settings
        self.ledger = ledger
        self.analysts: dict[PipelineName, dict[str, Analyst]] = {}
        self._loading = threading.Lock()

    @cached_property
    def runtime(self) -> Runtime:
        """Return the runtime that all of this worker's bundles share."""
        return replace(Runtime.from_settings(self.settings), niceness=NICENESS)

    def active(self, pipeline: PipelineName) -> tuple[Analyst, ActiveBundle]:
        """Return the analyst of a pipeline's active bundle, and that bundle's state in the ledger."""
        with self.ledger.read() as session:
            current = active_bundle(session, pipeline)
        if current.checksum is None:
            with suppress(BundleError), self.ledger.write() as session:
                bundle_store.active(session, self.settings, pipeline, "worker")
                current = active_bundle(session, pipeline)
        if current.checksum is None:  # The settings name no bundle, and the analyst will say why.
            return Analyst(pipeline, self.settings.bundle_folder(pipeline), runtime=self.runtime), current
        return self.analyst(pipeline, current.checksum), current

    def analyst(self, pipeline: PipelineName, checksum: str) -> Analyst:
        """Return the analyst of an installed bundle, and load it if need be."""
        with self._loading:
            return self._loaded(pipeline, checksum)

    def _loaded(self, pipeline: PipelineName, checksum: str) -> Analyst:
        known = self.analysts.get(pipeline, {}).get(checksum)
        if known and not known.fault:
            return known
        self._forget_retired(pipeline)
        analyst = load(self.settings, pipeline, checksum, self.runtime)
        self.analysts[pipeline][checksum] = analyst
        if analyst.bundle and analyst.model:
            analyst.model.warm_up()
            log.info("The worker has loaded %s", analyst.bundle.card.title)
        elif not known:
            log.warning(
                "%s Until then, this worker cannot assess %s studies with it.", analyst.fault, pipeline
            )
        return analyst

    def state(self, session: Session, pipeline: PipelineName) -> str:
        """Return the active bundle's title, or why this worker does not serve it, for the heartbeat."""
        if not (analyst := self._tried(session, pipeline)):
            return NOT_LOADED
        return analyst.bundle.card.title if analyst.bundle else str(analyst.fault)

    def defers_to_other_workers(self, pipeline: PipelineName) -> bool:
        """Tell whether to leave a pipeline to other workers, because this one cannot load its bundle."""
        with self.ledger.read() as session:
            tried = self._tried(session, pipeline)
            if not (tried and tried.fault and another_can_serve(session, pipeline)):
                return False
        return bool(self.active(pipeline)[0].fault)  # It may have been mended.

    def _tried(self, session: Session, pipeline: PipelineName) -> Analyst | None:
        active = bundles.active(session, pipeline)
        return self.analysts.get(pipeline, {}).get(active.checksum) if active else None

    def _forget_retired(self, pipeline: PipelineName) -> None:
        with self.ledger.read() as session:
            in_use = bundles.active(session, pipeline), bundles.in_shadow(session, pipeline)
            checksums = {bundle.checksum for bundle in in_use if bundle}
        loaded = self.analysts.get(pipeline, {})
        self.analysts[pipeline] = {checksum: loaded[checksum] for checksum in checksums & loaded.keys()}
