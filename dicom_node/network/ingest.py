"""This module takes in one object, by any protocol. It streams to disk, and succeeds once it is synced."""

import errno
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from pydicom import Dataset
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from dicom_node.errors import cause, is_outage, log_bug
from dicom_node.imaging.headers import (
    MAX_UID_LENGTH,
    Header,
    HeaderError,
    identity_of,
    reason_to_ignore,
    text,
)
from dicom_node.imaging.image_file import MAX_BYTES, ImageFile, open_image
from dicom_node.imaging.routing import Route, ignoring_rule, reads_orders, route
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.group_commit import DoubtfulCommitError, GroupCommit
from dicom_node.ledger.spool import NewFile, Spool, StoredFile
from dicom_node.ledger.studies import intake, orders
from dicom_node.ledger.studies.intake import Admission, IncomingImage, Origin
from dicom_node.network.duplicates import compare
from dicom_node.settings import Settings

# STOW-RS shares these statuses, which come from PS3.4 B.2.3 and PS3.7 annex C.
SUCCESS = 0x0000
PROCESSING_FAILURE = 0x0110
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000

BYTES_BETWEEN_ROOM_CHECKS = 1 << 24
_SYNCS = ThreadPoolExecutor(32, "sync")

Router = Callable[[str], Route]
"""A router gives one image's route for any ordered indication."""

log = logging.getLogger(__name__)


@dataclass
class Receipt:
    """A receipt holds what the sender of an object is told."""

    status: int = SUCCESS
    reason: str = ""
    study_uid: str = ""
    sop_class_uid: str = ""
    sop_instance_uid: str = ""


class Ingest:
    """An ingest holds the settings, ledger and spool that all incoming objects of a process share."""

    def __init__(self, settings: Settings, ledger: Ledger, spool: Spool) -> None:
        self.settings = settings
        self.ledger = ledger
        self.spool = spool
        self.group_commit = GroupCommit(ledger)

    def record(self, action: str, study_uid: str | None = None, **detail: Any) -> int:
        """Write an audit row in a transaction of its own, and return its ID."""
        with self.ledger.write() as session:
            return audit.record(session, action, study_uid, **detail)

    def ordered_indication(self, dataset: Dataset) -> str:
        """Return what was ordered for an image's study, if any routing rule asks for it."""
        if not reads_orders(self.settings.rules):
            return ""
        with self.ledger.read() as session:
            return orders.indication_for(session, identity_of(dataset))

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

    def _admit(self, incoming: IncomingImage, route_with: Router | None, session: Session) -> Admission:
        # Tidying and erasing delete only within a transaction, so a file that is here now stays.
        if not (self.spool.root / incoming.file.path).exists():
            raise FileNotFoundError(errno.ENOENT, "its file was removed while it arrived")
        if route_with and reads_orders(self.settings.rules):
            indication = orders.indication_for(session, incoming.header.identity)
            incoming = replace(incoming, route=route_with(indication))
        return intake.admit(session, self.spool, self.settings, incoming)


class IncomingObject:
    """An incoming object is written to the spool as it arrives, and then entered in the ledger."""

    def __init__(self, ingest: Ingest) -> None:
        self.ingest = ingest
        self.receipt = Receipt()
        self.file: NewFile | None = None
        self.syncing: Future[StoredFile] | None = None
        self.room_checked_up_to = 0

    def write(self, content: bytes | memoryview) -> None:
        """Append to the file. After a fault it drops the rest, and the sender is told why at the end."""
        if self.receipt.status:
            return
        try:
            self.file = self.file or NewFile(self.ingest.spool, "images/")
            if self.file.size + len(content) > MAX_BYTES:
                raise HeaderError(f"size is over {MAX_BYTES // 10**9} GB")
            if self.file.size >= self.room_checked_up_to:
                self.ingest.spool.check_room()
                self.room_checked_up_to += BYTES_BETWEEN_ROOM_CHECKS
            self.file.write(content)
        except Exception as error:
            self._fail(error)

    def finish(self, origin: Origin, study_uid: str | None = None) -> Receipt:
        """Store the object. `study_uid` is the study that the sender announced, if it did."""
        self.write(b"")
        if self.file:
            try:
                self._admit(self.file, origin, study_uid)
            except Exception as error:
                self._fail(error)
        receipt = self.receipt
        if receipt.status:
            log.error(
                "Refused an image from %s: %s. The sender keeps it, and may send it again.",
                origin.actor,
                receipt.reason,
            )
            with suppress(SQLAlchemyError):  # A full disk has no room for this row either.
                self._record("image.refused", origin, reason=receipt.reason)
        return receipt

    def abandon(self) -> None:
        """Delete what has been written so far."""
        if self.syncing:
            wait([self.syncing])
        if self.file:
            self.file.abandon()
        self.file = None

    def _admit(self, file: NewFile, origin: Origin, announced: str | None) -> None:
        settings = self.ingest.settings
        spool = self.ingest.spool
        receipt = self.receipt
        file.flush()
        self.syncing = _SYNCS.submit(file.finish)  # The disk works while the header is read.
        with self._parsed(file) as (image, pixel_sha256):
            receipt.study_uid = text(image.header, "StudyInstanceUID")[:MAX_UID_LENGTH]
            receipt.sop_class_uid = text(image.header, "SOPClassUID")[:MAX_UID_LENGTH]
            receipt.sop_instance_uid = text(image.header, "SOPInstanceUID")[:MAX_UID_LENGTH]
            if announced not in (None, receipt.study_uid):
                raise HeaderError("StudyInstanceUID is not the one announced")
            ordered = self.ingest.ordered_indication(image.header)
            if reason := reason_to_ignore(image.header) or ignoring_rule(
                image.header, settings.rules, ordered
            ):
                self._record(
                    "object.ignored", origin, sop_instance_uid=receipt.sop_instance_uid, reason=reason
                )
                self.abandon()
                return
            header = Header.of(image.header, pixel_sha256)
            called = settings.pipeline_ae_titles.get(origin.called_ae_title)
            route_with = cache(partial(route, image.header, settings.rules, called))
            image_route = route_with(ordered)
        try:
            incoming = IncomingImage(header, image_route, self.syncing.result(), origin)
            is_needed = self.ingest.admit(incoming, route_with)
        except DoubtfulCommitError as doubt:
            self.file = None  # The file must stay, in case the ledger names it.
            raise doubt.fault from None
        self.file = None
        with suppress(OSError):  # The image is stored either way, and its marker is tidied later.
            (spool.unmark if is_needed else spool.discard)(file.path)

    @contextmanager
    def _parsed(self, file: NewFile) -> Iterator[tuple[ImageFile, str]]:
        """Open the file and hash its pixels. Only an error in this step is put down to the sender."""
        with ExitStack() as stack:
            try:
                image = stack.enter_context(open_image(self.ingest.spool.root / file.path))
                pixel_sha256 = image.pixel_sha256()
            except Exception as error:  # pydicom has no one error for a malformed data set.
                if isinstance(error, HeaderError) or is_outage(error):
                    raise
                raise HeaderError(f"the data set is malformed ({cause(error)})") from error
            yield image, pixel_sha256

    def _fail(self, error: Exception) -> None:
        if isinstance(error, HeaderError):
            self.receipt.status = CANNOT_UNDERSTAND
            self.receipt.reason = str(error)
        elif is_outage(error):
            self.receipt.status = OUT_OF_RESOURCES
            self.receipt.reason = f"cannot store it: {cause(error)}"
        else:
            log_bug("Receiving an image", error)
            self.receipt.status = PROCESSING_FAILURE
            self.receipt.reason = "the node failed, through no fault of the image"
        self.abandon()

    def _record(self, action: str, origin: Origin, **detail: Any) -> None:
        study_uid = self.receipt.study_uid or None
        self.ingest.record(action, study_uid, actor=origin.actor, **origin.detail, **detail)
