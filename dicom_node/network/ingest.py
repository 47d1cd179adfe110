"""This module enters a received object in the ledger, whichever protocol and process it came by."""

import errno
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from dicom_node.imaging.headers import identity_of
from dicom_node.imaging.routing import Route
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.group_commit import DoubtfulCommitError, GroupCommit
from dicom_node.ledger.spool import Spool, StoredFile
from dicom_node.ledger.studies import intake, orders
from dicom_node.ledger.studies.intake import Admission, IncomingImage, Origin
from dicom_node.network.duplicates import compare
from dicom_node.network.receipts import Receipt
from dicom_node.network.spooling import (
    IgnoredObject,
    ObjectWriter,
    RoutedImage,
    SpooledObject,
    UnroutedObject,
)
from dicom_node.settings import Settings

Router = Callable[[str], Route]
"""A router gives one image's route for any ordered indication."""

log = logging.getLogger(__name__)


class Ingest:
    """An ingest holds the settings, ledger and spool that all incoming objects of a node share."""

    def __init__(self, settings: Settings, ledger: Ledger, spool: Spool) -> None:
        self.settings = settings
        self.ledger = ledger
        self.spool = spool
        self.group_commit = GroupCommit(ledger)

    def record(self, action: str, study_uid: str | None = None, **detail: Any) -> int:
        """Write an audit row in a transaction of its own, and return its ID."""
        with self.ledger.write() as session:
            return audit.record(session, action, study_uid, **detail)

    def store(self, spooled: SpooledObject, origin: Origin) -> Receipt:
        """Enter a spooled object in the ledger, keep or delete its file, and return its receipt."""
        receipt, file, content = spooled
        if file and content:
            settle = self.spool.discard
            try:
                if self._enter(receipt, file, content, origin):
                    settle = self.spool.unmark
            except DoubtfulCommitError as doubt:
                receipt.refuse(doubt.fault)
                return self._report_refusal(receipt, origin)  # The file stays, in case the ledger names it.
            except Exception as error:
                receipt.refuse(error)
            with suppress(OSError):  # The marker then stays, by which the file is tidied later.
                settle(file.path)
        return self._report_refusal(receipt, origin) if receipt.status else receipt

    def admit(self, incoming: IncomingImage, route_with: Router | None = None) -> bool:
        """Enter an image in the ledger, and tell whether its file is needed.

        `route_with` routes it again in the transaction, since an order may arrive at the same time.
        """
        while True:
            admission = self.group_commit.write(partial(self._admit, incoming, route_with))
            if not admission.compare_with:
                return admission.needs_file
            compared = {known.path: compare(self.spool, incoming, known) for known in admission.compare_with}
            incoming = replace(incoming, comparisons={**incoming.comparisons, **compared})

    def _enter(
        self,
        receipt: Receipt,
        file: StoredFile,
        content: RoutedImage | IgnoredObject | UnroutedObject,
        origin: Origin,
    ) -> bool:
        """Admit or ignore an object, and tell whether its file is needed."""
        route_with = None
        if isinstance(content, UnroutedObject):
            with self.ledger.read() as session:
                ordered = orders.indication_for(session, identity_of(content.dataset))
            route_with = cache(content.route)
            content = content.decide(ordered)
            route_with(ordered)  # The transaction then need not, unless the order has changed.
        if isinstance(content, IgnoredObject):
            detail = {"sop_instance_uid": receipt.sop_instance_uid, "reason": content.reason}
            self._record("object.ignored", receipt, origin, **detail)
            return False
        return self.admit(IncomingImage(content.header, content.route, file, origin), route_with)

    def _admit(self, incoming: IncomingImage, route_with: Router | None, session: Session) -> Admission:
        # Tidying and erasing delete only within a transaction, so a file that is here now stays.
        if not (self.spool.root / incoming.file.path).exists():
            raise FileNotFoundError(errno.ENOENT, "its file was removed while it arrived")
        if route_with:
            indication = orders.indication_for(session, incoming.header.identity)
            incoming = replace(incoming, route=route_with(indication))
        return intake.admit(session, self.spool, self.settings, incoming)

    def _report_refusal(self, receipt: Receipt, origin: Origin) -> Receipt:
        log.error(
            "Refused an image from %s: %s. The sender keeps it, and may send it again.",
            origin.actor,
            receipt.reason,
        )
        with suppress(SQLAlchemyError):  # A full disk has no room for this row either.
            self._record("image.refused", receipt, origin, reason=receipt.reason)
        return receipt

    def _record(self, action: str, receipt: Receipt, origin: Origin, **detail: Any) -> None:
        self.record(action, receipt.study_uid or None, actor=origin.actor, **origin.detail, **detail)


class IncomingObject(ObjectWriter):
    """An incoming object is written to the spool and entered in the ledger by one process."""

    def __init__(self, ingest: Ingest) -> None:
        super().__init__(ingest.spool, ingest.settings.rules)
        self.ingest = ingest

    def finish(self, origin: Origin, study_uid: str | None = None) -> Receipt:
        """Store the object. `study_uid` is the study that the sender announced, if it did."""
        called = self.ingest.settings.pipeline_ae_titles.get(origin.called_ae_title)
        return self.ingest.store(self.close(called, study_uid), origin)
