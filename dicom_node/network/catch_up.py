"""This module compares the node with a PACS, and fetches the images that never arrived."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from dicom_node.imaging.headers import number
from dicom_node.ledger import node_status
from dicom_node.ledger.studies import gaps
from dicom_node.network import retrieval
from dicom_node.network.clients.base import Client, NotTakenError, RetrievalError, UnavailableError
from dicom_node.network.ingest import Ingest
from dicom_node.network.retrieval import Series
from dicom_node.periodic import PeerError, report_progress

log = logging.getLogger(__name__)


@dataclass
class CatchUpTask:
    """A catch-up task fetches what one destination has of the last days, and the node lacks.

    What it fetches is bulk work, so it waits for live studies.
    """

    client: Client
    ingest: Ingest
    stopping: threading.Event
    complete: dict[str, int] = field(default_factory=dict)
    """The PACS counted so many instances in each study when nothing was left to fetch of it."""

    def __call__(self) -> None:
        peer = self.client.peer
        with self.ingest.ledger.read() as session:
            if node_status.read(session).restore:  # The ledger may not know of the latest erasures.
                return
        with self.ingest.ledger.exclusive(f"catch-up {peer.ae_title}") as locked:
            try:
                if locked:
                    self._compare()
            except UnavailableError as error:
                raise PeerError(f"Cannot compare the node with {peer}: {error}.") from error

    def _compare(self) -> None:
        peer = self.client.peer
        today = datetime.now().astimezone().date()
        first = today - timedelta(days=peer.catch_up_days)
        last = today + timedelta(days=1)  # The scopes' time zone may be ahead of the node's.
        studies = retrieval.studies_by_date(self.client, first, last, peer.catch_up_modalities)
        self.complete = {uid: size for uid, size in self.complete.items() if uid in studies}
        for study_uid, match in studies.items():
            if self.stopping.is_set():
                return
            size = number(match, "NumberOfStudyRelatedInstances")
            is_unchanged = size and self.complete.get(study_uid) == size
            if not is_unchanged and self._may_fetch(study_uid) and self._catch_up(study_uid):
                self.complete[study_uid] = size
            report_progress()

    def _catch_up(self, study_uid: str) -> bool:
        """Fetch what the node lacks of a study, and tell whether there is certainly nothing to fetch."""
        peer = self.client.peer
        listed = retrieval.list_series(self.client, study_uid)
        seen, lacking = self._seen_and_lacking(study_uid, listed)
        with self.ingest.ledger.read() as session:
            if not lacking or gaps.is_given_up(session, study_uid, lacking):
                return bool(listed) and all(series.is_listed_whole for series in listed)
        self.ingest.spool.check_room()  # A full disk must not use up the study's tries.
        if not self._may_fetch(study_uid):  # It may have been erased while the PACS was asked.
            return False
        reason = "it lists images that it does not send"
        try:
            self.client.retrieve(study_uid, self.ingest, retrieval.parts_to_fetch(listed, seen))
        except NotTakenError:
            raise
        except (RetrievalError, UnavailableError) as error:
            self.client.echo()  # Nor must an outage of the PACS.
            reason = str(error)
        now_seen, still_lacking = self._seen_and_lacking(study_uid, listed)
        with self.ingest.ledger.write() as session:
            if fetched := len(now_seen - seen):
                gaps.record_fetch(session, study_uid, peer, fetched)
                log.info("Fetched %d images from %s that had not been sent", fetched, peer.ae_title)
            if still_lacking:
                gaps.record_failure(session, study_uid, peer, still_lacking, reason)
                log.warning("Cannot fetch all of a study from %s: %s.", peer.ae_title, reason)
        return False

    def _seen_and_lacking(self, study_uid: str, listed: Sequence[Series]) -> tuple[set[str], set[str]]:
        """Return the UIDs that the node has seen and those it lacks.

        A study whose images the PACS does not list stands for them, until any of them has come.
        """
        with self.ingest.ledger.read() as session:
            seen = gaps.seen_uids(session, study_uid)
        lacking = {uid for series in listed for uid in series.image_uids} - seen
        if not seen and not (listed and all(series.is_listed_whole for series in listed)):
            lacking.add(study_uid)
        return seen, lacking

    def _may_fetch(self, study_uid: str) -> bool:
        with self.ingest.ledger.read() as session:
            return gaps.may_fetch(session, study_uid)
