"""This module answers the C-STORE requests that come during a C-GET."""

from collections import deque
from typing import Any

from pydicom import Dataset
from pynetdicom import evt
from pynetdicom.events import Event
from pynetdicom.pdu import P_DATA_TF

from dicom_node.ledger.studies.intake import Origin
from dicom_node.network.ingest import Ingest
from dicom_node.network.messages import C_STORE, Assembler, Message, ProtocolError
from dicom_node.network.receipts import CANNOT_UNDERSTAND, SUCCESS


class GetStorageHandler:
    """This handler takes each data set out of its PDUs as they come, and streams it to the spool.

    Left to itself, pynetdicom keeps an object in memory or, told to use a file, aborts on a full disk and
    leaves the file behind.
    """

    def __init__(self, ingest: Ingest, origin: Origin) -> None:
        self.ingest = ingest
        self.assembler = Assembler(ingest.spool, ingest.settings.rules)
        self.origin = origin
        self.arrived: deque[Message] = deque()
        self.handlers: list[Any] = [
            (evt.EVT_PDU_RECV, self._divert),
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_CONN_CLOSE, lambda _: self.assembler.close()),
        ]

    def _divert(self, event: Event) -> None:
        """Pass a PDU's fragments to the assembler, and leave pynetdicom only an image's control bytes."""
        if not isinstance(event.pdu, P_DATA_TF):
            return
        for item in event.pdu.presentation_data_value_items:
            context_id = item.presentation_context_id or 0
            fragment = item.presentation_data_value or b"\0"
            [context] = (each for each in event.assoc.accepted_contexts if each.context_id == context_id)
            if self.assembler.unfinished and self.assembler.unfinished.incoming:
                item.presentation_data_value = fragment[:1]
            try:
                message = self.assembler.take(context_id, context.transfer_syntax[0], memoryview(fragment))
            except ProtocolError:  # What follows must not be joined to half an image.
                self.assembler.close()
                return
            if message and message.operation == C_STORE:
                self.arrived.append(message)

    def _store(self, _: Event) -> int | Dataset:
        while len(self.arrived) > 1:  # pynetdicom turned these requests down by itself.
            self.arrived.popleft().abandon()
        if not self.arrived:
            return CANNOT_UNDERSTAND
        message = self.arrived.popleft()
        message.finish()
        if not message.spooled:
            return CANNOT_UNDERSTAND
        receipt = self.ingest.store(message.spooled, self.origin)
        status = Dataset()
        status.Status = receipt.status
        status.ErrorComment = receipt.reason[:64]
        return status if receipt.status else SUCCESS
