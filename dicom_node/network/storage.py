"""Answers C-STORE requests on one association, as an SCP or during a C-GET."""

from collections import deque
from dataclasses import replace
from io import BytesIO
from typing import Any

from pydicom import Dataset
from pydicom.filereader import read_dataset
from pynetdicom import evt
from pynetdicom.events import Event
from pynetdicom.pdu import P_DATA_TF

from dicom_node.ledger.intake import Origin
from dicom_node.network.arrival import CANNOT_UNDERSTAND, SUCCESS, Arrival, Reception
from dicom_node.results.encoding import file_start

# PS3.8 E.2 and PS3.7 E.1.
IS_COMMAND, IS_LAST = 1, 2
COMMAND_FIELD, SOP_CLASS, SOP_INSTANCE = 0x0100, 0x0002, 0x1000
C_STORE_REQUEST = b"\x01\x00"
MAX_COMMAND_BYTES = 1 << 16


class Storage:
    """Takes each data set out of its PDUs as they come. Left to itself, pynetdicom keeps an object in
    memory or, told to use a file, aborts on a full disk and leaves the file behind."""

    def __init__(self, reception: Reception, origin: Origin) -> None:
        self.reception, self.origin = reception, origin
        self.command = b""
        self.arriving: Arrival | None = None
        self.arrived: deque[Arrival] = deque()
        self.handlers: list[Any] = [
            (evt.EVT_PDU_RECV, self._divert),
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_CONN_CLOSE, self._abandon),
        ]

    def _divert(self, event: Event) -> None:
        for item in event.pdu.presentation_data_value_items if isinstance(event.pdu, P_DATA_TF) else ():
            fragment = item.presentation_data_value or b"\0"
            if fragment[0] & IS_COMMAND:
                self.command = (self.command + fragment[1:])[:MAX_COMMAND_BYTES]
                if fragment[0] & IS_LAST:
                    self._begin(event, item.presentation_context_id)
            elif self.arriving:
                self.arriving.write(memoryview(fragment)[1:])
                item.presentation_data_value = fragment[:1]
                if fragment[0] & IS_LAST:
                    self.arrived.append(self.arriving)
                    self.arriving = None

    def _begin(self, event: Event, context_id: int | None) -> None:
        if self.arriving:
            self.arriving.abandon()
        command, self.command, self.arriving = read_dataset(BytesIO(self.command), True, True), b"", None
        if _raw(command, COMMAND_FIELD) == C_STORE_REQUEST:
            [context] = (each for each in event.assoc.accepted_contexts if each.context_id == context_id)
            self.arriving = Arrival(self.reception)
            uids = {"SOPClassUID": _raw(command, SOP_CLASS), "SOPInstanceUID": _raw(command, SOP_INSTANCE)}
            self.arriving.write(file_start(uids, context.transfer_syntax[0]))

    def _store(self, event: Event) -> int | Dataset:
        request, status = event.request, Dataset()
        while len(self.arrived) > 1:  # pynetdicom turned these requests down by itself.
            self.arrived.popleft().abandon()
        if not self.arrived:
            return CANNOT_UNDERSTAND
        pulled = request.MoveOriginatorApplicationEntityTitle == self.reception.settings.ae_title  # type: ignore[union-attr]
        receipt = self.arrived.popleft().finish(replace(self.origin, bulk=True) if pulled else self.origin)
        status.Status, status.ErrorComment = receipt.status, receipt.reason[:64]
        return status if receipt.status else SUCCESS

    def _abandon(self, _: Event) -> None:
        if self.arriving:
            self.arriving.abandon()


def _raw(command: Dataset, tag: int) -> bytes:
    element = command.get_item(tag)
    return element.value or b"" if element else b""
