"""This module empties the outbox of one destination."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import outbox, repair
from dicom_node.ledger.studies.outbox import Refusal
from dicom_node.ledger.tables import Delivery, Result
from dicom_node.network import commitment
from dicom_node.network.clients.base import Client, NotTakenError, Store, UnavailableError
from dicom_node.periodic import PeerError, report_progress
from dicom_node.settings.peers import Destination


@dataclass(frozen=True)
class DeliveryTask:
    """A delivery task sends what is due to one destination, and asks it to commit to what it has stored."""

    client: Client
    ledger: Ledger
    spool: Spool
    checkpoints: Checkpoints
    stopping: threading.Event

    @property
    def destination(self) -> Destination:
        return self.client.peer

    def __call__(self) -> None:
        with self.ledger.read() as session:
            if not outbox.any_due(session, self.destination):
                return
        with self.ledger.exclusive(f"courier {self.destination.ae_title}") as locked:
            try:
                while locked and not self.stopping.is_set():
                    has_delivered = self._deliver()
                    has_asked = self._seek_commitment()
                    if not (has_delivered or has_asked):
                        break
                    report_progress()
            except UnavailableError as error:
                with self.ledger.write() as session:
                    outbox.postpone(session, self.destination, str(error))
                raise PeerError(f"{self.destination} is unavailable: {error}.") from error

    def _deliver(self) -> bool:
        """Send one batch, and tell whether anything was due."""
        with self.ledger.read() as session:
            due = outbox.due(session, self.destination)
            unwanted = self._unwanted(session, [delivery.result_id for delivery in due])
        if unwanted:
            with self.ledger.write() as session:
                # Ask again, since the study may have been corrected and dispatched anew meanwhile.
                outbox.drop(session, self.destination, self._unwanted(session, unwanted))
        if wanted := [delivery for delivery in due if delivery.result_id not in unwanted]:
            self._send(wanted)
        return bool(due)

    def _unwanted(self, session: Session, result_ids: Sequence[int]) -> list[int]:
        return outbox.unwanted(session, self.destination, self.client.settings.destinations, result_ids)

    def _send(self, deliveries: Sequence[Delivery]) -> None:
        stored: dict[int, Refusal | None] = {}
        try:
            with self.client.storing([delivery.result for delivery in deliveries]) as store:
                with self.ledger.write() as session:
                    audit.record(session, "association.opened", destination=str(self.destination))
                self.checkpoints.write(self.ledger)
                for delivery in deliveries:
                    # What follows a result that cannot go is decided anew, so that no SR overtakes it.
                    if self.stopping.is_set() or not self._release(delivery.result):
                        break
                    if self._store(store, delivery):
                        stored[delivery.result_id] = None
                    report_progress()
        finally:  # If this is lost, the results go again under the same UIDs.
            if stored:
                with self.ledger.write() as session:
                    outbox.settle(session, self.destination, stored)

    def _release(self, result: Result) -> bool:
        """Check a result's file and its patient at the last moment."""
        is_intact = self.spool.is_intact(result.path, result.sha256)
        with self.ledger.write() as session:
            if is_intact:
                return outbox.release(session, self.destination, result.id)
            repair.rebuild_result(session, self.spool, result.id, result.path)
            return False

    def _store(self, store: Store, delivery: Delivery) -> bool:
        """Send one result. Any outcome but success is recorded at once, since a retraction depends on it."""
        result_id = delivery.result_id
        try:
            refusal = store(delivery.result)
        except UnavailableError as error:
            with self.ledger.write() as session:
                outbox.send_last(session, self.destination, result_id)
                if isinstance(error, NotTakenError) and not delivery.sent:
                    outbox.note_not_taken(session, self.destination, result_id)
            raise
        if refusal:
            with self.ledger.write() as session:
                outbox.settle(session, self.destination, {result_id: refusal})
                if not delivery.sent:
                    outbox.note_not_taken(session, self.destination, result_id)
        return refusal is None

    def _seek_commitment(self) -> bool:
        """Ask for commitment to the results that are stored, and tell whether there were any."""
        with self.ledger.read() as session:
            stored = [delivery.result_id for delivery in outbox.due(session, self.destination, "stored")]
        if stored and self.destination.commitment:
            commitment.request(self.client.settings, self.ledger, self.destination, stored)
        elif stored:  # The setting was switched off meanwhile.
            with self.ledger.write() as session:
                outbox.settle(session, self.destination, dict.fromkeys(stored))
        return bool(stored)
