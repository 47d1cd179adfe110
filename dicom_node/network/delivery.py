"""Empties the outbox of one destination."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from pydicom.errors import InvalidDicomError

from dicom_node.errors import cause
from dicom_node.ledger import audit
from dicom_node.ledger.audit.checkpoints import Checkpoints
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import outbox
from dicom_node.ledger.studies.outbox import Refusal
from dicom_node.ledger.tables import Result
from dicom_node.network import commitment
from dicom_node.network.clients.base import UnavailableError
from dicom_node.network.clients.connect import client_for
from dicom_node.periodic import PausedError
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination


@dataclass(frozen=True)
class DeliveryTask:
    settings: Settings
    ledger: Ledger
    checkpoints: Checkpoints
    destination: Destination
    stopping: threading.Event

    def __call__(self) -> None:
        with self.ledger.read() as session:
            if not outbox.any_due(session, self.destination):
                return
        with self.ledger.exclusive(f"courier {self.destination.ae_title}") as alone:
            try:
                while alone and not self.stopping.is_set() and (self._deliver() | self._seek_commitment()):
                    pass
            except UnavailableError as error:
                with self.ledger.write() as session:
                    outbox.postpone(session, self.destination, str(error))
                raise PausedError(f"{self.destination} is unavailable: {error}.") from error

    def _deliver(self) -> bool:
        """Returns whether anything was due."""
        with self.ledger.read() as session:
            due = [delivery.result for delivery in outbox.due(session, self.destination)]
        wanted = [result for result in due if outbox.is_for(self.destination, result)]
        if len(wanted) < len(due):
            with self.ledger.write() as session:
                outbox.drop(session, self.destination, (each.id for each in due if each not in wanted))
        if wanted:
            self._send(wanted)
        return bool(due)

    def _send(self, results: Sequence[Result]) -> None:
        answers: dict[int, Refusal | None] = {}
        sending = None
        try:
            with client_for(self.settings, self.destination).storing(results) as store:
                with self.ledger.write() as session:
                    audit.record(session, "association.opened", destination=str(self.destination))
                self.checkpoints.write(self.ledger)
                for result in results:
                    if self.stopping.is_set():
                        break
                    sending = result.id
                    try:
                        answers[result.id] = store(result)
                    except (OSError, InvalidDicomError) as error:
                        answers[result.id] = Refusal(f"it cannot be read from the spool ({cause(error)})")
        finally:  # If this is lost, the results go again under the same UIDs.
            if sending:
                with self.ledger.write() as session:
                    outbox.settle(session, self.destination, answers)
                    if sending not in answers:
                        outbox.send_last(session, self.destination, sending)

    def _seek_commitment(self) -> bool:
        with self.ledger.read() as session:
            stored = [delivery.result for delivery in outbox.due(session, self.destination, "stored")]
        if stored and self.destination.commitment:
            commitment.request(self.settings, self.ledger, self.destination, [each.id for each in stored])
        elif stored:  # The setting was switched off meanwhile.
            with self.ledger.write() as session:
                outbox.settle(session, self.destination, dict.fromkeys(result.id for result in stored))
        return bool(stored)
