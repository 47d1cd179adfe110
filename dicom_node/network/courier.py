"""The storage SCU, which empties the outbox of one destination."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from pydicom import dcmread
from pydicom.errors import InvalidDicomError
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian, RLELossless, SegmentationStorage
from pynetdicom import build_context
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from dicom_node.ledger import audit, outbox
from dicom_node.ledger.database import Ledger, cause
from dicom_node.ledger.outbox import Refusal
from dicom_node.ledger.tables import Delivery, Result
from dicom_node.network import dimse
from dicom_node.service import PausedError
from dicom_node.settings import Destination, Settings


class UnavailableError(Exception):
    """The destination takes nothing for now, whichever result is offered."""


@dataclass(frozen=True)
class Courier:
    settings: Settings
    ledger: Ledger
    destination: Destination
    stopping: threading.Event

    def __call__(self) -> None:
        with self.ledger.read() as session:
            deliveries = outbox.due(session, self.destination)
        if not deliveries:
            return
        try:
            self._deliver(deliveries)
        except UnavailableError as error:
            with self.ledger.write() as session:
                outbox.postpone(session, self.destination, str(error))
            raise PausedError(f"{self.destination} is unavailable: {error}.") from error

    def _deliver(self, deliveries: Sequence[Delivery]) -> None:
        association = self._associate({delivery.result.sop_class_uid for delivery in deliveries})
        try:
            with self.ledger.write() as session:
                audit.record(session, "association.opened", destination=str(self.destination))
            with self.ledger.read() as session:
                audit.checkpoint(session, self.settings.data_dir)
            for delivery in deliveries:
                if self.stopping.is_set():
                    break
                refusal = self._store(association, delivery.result)
                with self.ledger.write() as session:
                    outbox.settle(session, delivery.result_id, self.destination, refusal)
        finally:
            association.release()

    def _associate(self, sop_classes: set[str]) -> Association:
        contexts = [
            build_context(each, [ExplicitVRLittleEndian, ImplicitVRLittleEndian]) for each in sop_classes
        ]
        if SegmentationStorage in sop_classes:
            contexts.append(build_context(SegmentationStorage, RLELossless))
        peer = self.destination
        try:
            association = dimse.application_entity(self.settings.ae_title).associate(
                peer.host, peer.port, contexts, peer.ae_title, evt_handlers=[dimse.NO_DELAY]
            )
        except OSError as error:
            raise UnavailableError(f"its host cannot be found ({cause(error)}); check the name") from error
        if association.is_rejected:
            raise UnavailableError(
                f"it rejects the association; check its AE title, and that it knows {self.settings.ae_title}"
            )
        if not association.is_established and not association.rejected_contexts:
            raise UnavailableError("it does not answer; check its host and port, and that it is running")
        return association

    def _store(self, association: Association, result: Result) -> Refusal | None:
        accepted = [
            each for each in association.accepted_contexts if each.abstract_syntax == result.sop_class_uid
        ]
        if not accepted:
            return Refusal(f"it does not accept {UID(result.sop_class_uid).name}", final=True)
        try:
            dataset = dcmread(self.settings.spool / result.path)
        except (OSError, InvalidDicomError) as error:
            return Refusal(f"the result cannot be read from the spool ({cause(error)})")
        syntax = dataset.file_meta.TransferSyntaxUID
        if syntax.is_compressed and all(syntax not in context.transfer_syntax for context in accepted):
            dataset.decompress(generate_instance_uid=False)
        if not association.is_established:
            raise UnavailableError("it broke off the association; check its log")
        status = association.send_c_store(dataset).get("Status")
        if status is None:
            with self.ledger.write() as session:
                outbox.send_last(session, result.id, self.destination)
            raise UnavailableError("it did not answer a C-STORE; check its log")
        if status & 0xFF00 == dimse.OUT_OF_RESOURCES:
            raise UnavailableError("it is out of resources; check its free space")
        return (
            None if code_to_category(status) in ("Success", "Warning") else Refusal(f"status 0x{status:04X}")
        )
