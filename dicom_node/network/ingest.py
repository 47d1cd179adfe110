"""One incoming object, by whichever protocol. It streams to disk, and succeeds once it is there to stay."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from dicom_node.errors import cause
from dicom_node.imaging.headers import Header, HeaderError, reason_to_ignore, text
from dicom_node.imaging.image_file import MAX_BYTES, open_image
from dicom_node.imaging.routing import route
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.group_commit import DoubtfulCommitError, GroupCommit
from dicom_node.ledger.spool import Draft, Spool, Stored
from dicom_node.ledger.studies import intake
from dicom_node.ledger.studies.intake import Origin
from dicom_node.settings import Settings

# Statuses of PS3.4 B.2.3, which STOW-RS shares.
SUCCESS = 0x0000
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000

CHECK_ROOM_EVERY = 1 << 24
_SYNCS = ThreadPoolExecutor(32, "sync")

log = logging.getLogger(__name__)


@dataclass
class Receipt:
    status: int = SUCCESS
    reason: str = ""
    study_uid: str = ""
    sop_class_uid: str = ""
    sop_instance_uid: str = ""


class Ingest:
    def __init__(self, settings: Settings, ledger: Ledger, spool: Spool) -> None:
        self.settings, self.ledger, self.spool, self.group_commit = (
            settings,
            ledger,
            spool,
            GroupCommit(ledger),
        )

    def record(self, action: str, study_uid: str | None = None, **detail: Any) -> int:
        with self.ledger.write() as session:
            return audit.record(session, action, study_uid, **detail)


class IncomingObject:
    def __init__(self, ingest: Ingest) -> None:
        self.ingest, self.receipt = ingest, Receipt()
        self.draft: Draft | None = None
        self.syncing: Future[Stored] | None = None
        self.checked_up_to = 0

    def write(self, content: bytes | memoryview) -> None:
        """After a fault it drops the rest, so that the sender can be told the cause at the end."""
        if self.receipt.status:
            return
        try:
            self.draft = self.draft or Draft(self.ingest.spool, "images/")
            if self.draft.size + len(content) > MAX_BYTES:
                raise HeaderError(f"size is over {MAX_BYTES // 10**9} GB")
            if self.draft.size >= self.checked_up_to:
                self.ingest.spool.check_room()
                self.checked_up_to += CHECK_ROOM_EVERY
            self.draft.write(content)
        except (OSError, HeaderError) as error:
            self._fail(error)

    def finish(self, origin: Origin, study_uid: str | None = None) -> Receipt:
        """`study_uid` is the study that the sender announced, if it did."""
        self.write(b"")
        if self.draft:
            try:
                self._admit(self.draft, origin, study_uid)
            except Exception as error:  # pydicom has no one error for a malformed data set.
                self._fail(error)
        if (receipt := self.receipt).status:
            log.error(
                "Refused an image from %s: %s. The sender keeps it, and may send it again.",
                origin.actor,
                receipt.reason,
            )
            with suppress(SQLAlchemyError):  # A full disk has no room for this row either.
                self._record("image.refused", origin, reason=receipt.reason)
        return receipt

    def abandon(self) -> None:
        if self.syncing:
            wait([self.syncing])
        if self.draft:
            self.draft.abandon()
        self.draft = None

    def _admit(self, draft: Draft, origin: Origin, announced: str | None) -> None:
        settings, spool, receipt = self.ingest.settings, self.ingest.spool, self.receipt
        draft.flush()
        self.syncing = _SYNCS.submit(draft.finish)  # The disk works while the header is read.
        with open_image(spool.root / draft.path) as image:
            receipt.study_uid, receipt.sop_class_uid, receipt.sop_instance_uid = (
                text(image.header, keyword)[:64]
                for keyword in ("StudyInstanceUID", "SOPClassUID", "SOPInstanceUID")
            )
            if announced not in (None, receipt.study_uid):
                raise HeaderError("StudyInstanceUID is not the one announced")
            if reason := reason_to_ignore(image.header):
                self._record(
                    "object.ignored", origin, sop_instance_uid=receipt.sop_instance_uid, reason=reason
                )
                return self.abandon()
            header = Header.of(image.header, image.pixel_sha256())
            image_route = route(
                image.header, settings.rules, settings.pipeline_ae_titles.get(origin.called_ae_title)
            )
        file = self.syncing.result()
        try:
            needed = self.ingest.group_commit.write(
                lambda session: intake.admit(
                    session, header, image_route, file, settings.quiet_period, origin
                )
            )
        except DoubtfulCommitError as doubt:
            self.draft = None  # The file must stay, in case the ledger names it.
            raise doubt.fault from None
        self.draft = None
        return (spool.entered if needed else spool.discard)(file.path)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, SQLAlchemyError) or (isinstance(error, OSError) and error.errno):
            self.receipt.status, self.receipt.reason = OUT_OF_RESOURCES, f"cannot store it: {cause(error)}"
        else:
            reason = (
                str(error)
                if isinstance(error, HeaderError)
                else f"the data set is malformed ({cause(error)})"
            )
            self.receipt.status, self.receipt.reason = CANNOT_UNDERSTAND, reason
        self.abandon()

    def _record(self, action: str, origin: Origin, **detail: Any) -> None:
        study_uid = self.receipt.study_uid or None
        self.ingest.record(action, study_uid, actor=origin.actor, **origin.detail, **detail)
