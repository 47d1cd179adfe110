"""This module writes an incoming object to the spool, and reads its header.

It needs no database, so that any receiver process can do this work.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydicom import Dataset

from dicom_node.errors import cause, is_outage
from dicom_node.imaging.headers import MAX_UID_LENGTH, Header, HeaderError, reason_to_ignore, text
from dicom_node.imaging.image_file import MAX_BYTES, read_image
from dicom_node.imaging.routing import Route, ignoring_rule, reads_orders, route
from dicom_node.ledger.spool import NewFile, Spool, StoredFile
from dicom_node.network.receipts import Receipt
from dicom_node.settings import Rule
from models.plugins import PipelineName

BYTES_BETWEEN_ROOM_CHECKS = 1 << 24


class IgnoredObject(NamedTuple):
    """An ignored object is acknowledged and audited, but not kept."""

    reason: str


class RoutedImage(NamedTuple):
    """A routed image has all that the ledger needs to file it."""

    header: Header
    route: Route


@dataclass(frozen=True)
class UnroutedObject:
    """An unrouted object holds a whole header, and the rules that will decide on it."""

    dataset: Dataset
    pixel_sha256: str
    rules: Sequence[Rule]
    called: PipelineName | None

    def decide(self, ordered_indication: str = "") -> RoutedImage | IgnoredObject:
        """Route the object, or give the reason to ignore it. A malformed UID raises HeaderError."""
        dataset = self.dataset
        if reason := reason_to_ignore(dataset) or ignoring_rule(dataset, self.rules, ordered_indication):
            return IgnoredObject(reason)
        return RoutedImage(Header.of(dataset, self.pixel_sha256), self.route(ordered_indication))

    def route(self, ordered_indication: str) -> Route:
        return route(self.dataset, self.rules, self.called, ordered_indication)


class SpooledObject(NamedTuple):
    """A spooled object is synced to disk, and waits for the ledger. One that was refused has no file."""

    receipt: Receipt
    file: StoredFile | None = None
    content: RoutedImage | IgnoredObject | UnroutedObject | None = None
    """It is left unrouted where the rules ask for an order, which only the ledger knows."""


class ObjectWriter:
    """An object writer streams one object to the spool as it arrives."""

    def __init__(self, spool: Spool, rules: Sequence[Rule]) -> None:
        self.spool = spool
        self.rules = rules
        self.receipt = Receipt()
        self.file: NewFile | None = None
        self.room_checked_up_to = 0

    def write(self, content: bytes | memoryview) -> None:
        """Append to the file. After a fault it drops the rest, and the sender is told why at the end."""
        if self.receipt.status:
            return
        try:
            self.file = self.file or NewFile(self.spool, "images/")
            if self.file.size + len(content) > MAX_BYTES:
                raise HeaderError(f"size is over {MAX_BYTES // 10**9} GB")
            if self.file.size >= self.room_checked_up_to:
                self.spool.check_room()
                self.room_checked_up_to += BYTES_BETWEEN_ROOM_CHECKS
            self.file.write(content)
        except Exception as error:
            self._fail(error)

    def close(self, called: PipelineName | None, study_uid: str | None = None) -> SpooledObject:
        """Sync the file and read its header. From then on, the caller must keep or delete the file.

        `called` is the pipeline of the AE title that the sender called, and `study_uid` the study that it
        announced, if any.
        """
        self.write(b"")
        if file := self.file:
            try:
                with file.finishing() as written:
                    unrouted = UnroutedObject(*self._parse(written), self.rules, called)
                    if study_uid not in (None, self.receipt.study_uid):
                        raise HeaderError("StudyInstanceUID is not the one announced")
                    content = unrouted if reads_orders(self.rules) else unrouted.decide()
            except Exception as error:
                self._fail(error)
            else:
                self.file = None
                return SpooledObject(self.receipt, file.stored, content)
        return SpooledObject(self.receipt)

    def abandon(self) -> None:
        """Delete what has been written so far."""
        if self.file:
            self.file.abandon()
        self.file = None

    def _parse(self, file: io.BufferedIOBase) -> tuple[Dataset, str]:
        """Return the header and the pixels' hash. Only an error in this step is put down to the sender."""
        try:
            with read_image(file) as image:
                pixel_sha256 = image.pixel_sha256()
        except Exception as error:  # pydicom has no one error for a malformed data set.
            if isinstance(error, HeaderError) or is_outage(error):
                raise
            raise HeaderError(f"the data set is malformed ({cause(error)})") from error
        self.receipt.study_uid = text(image.header, "StudyInstanceUID")[:MAX_UID_LENGTH]
        self.receipt.sop_class_uid = text(image.header, "SOPClassUID")[:MAX_UID_LENGTH]
        self.receipt.sop_instance_uid = text(image.header, "SOPInstanceUID")[:MAX_UID_LENGTH]
        return image.header, pixel_sha256

    def _fail(self, error: Exception) -> None:
        self.receipt.refuse(error)
        self.abandon()
