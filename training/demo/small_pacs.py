"""This module has just enough of a PACS for the demo."""

import threading
from collections.abc import Sequence
from typing import Any

from pydicom import Dataset
from pydicom.uid import (
    ComprehensiveSRStorage,
    JPEGBaseline8Bit,
    RLELossless,
    SecondaryCaptureImageStorage,
    SegmentationStorage,
)
from pynetdicom import DEFAULT_TRANSFER_SYNTAXES, build_context, evt
from pynetdicom.events import Event

from dicom_node.errors import UserError
from dicom_node.network.clients.association import CONNECTION_HANDLER, application_entity
from dicom_node.network.receipts import SUCCESS
from dicom_node.settings import Settings
from dicom_node.settings.peers import Destination


class SmallPacs:
    """The small PACS sends studies to a node, and keeps what comes back in memory."""

    def __init__(self) -> None:
        self.received: list[Dataset] = []
        self._arrival = threading.Condition()
        self.entity = application_entity("DEMOPACS")
        for sop_class in ComprehensiveSRStorage, SegmentationStorage, SecondaryCaptureImageStorage:
            self.entity.add_supported_context(
                sop_class, [*DEFAULT_TRANSFER_SYNTAXES, JPEGBaseline8Bit, RLELossless]
            )
        handlers: list[Any] = [CONNECTION_HANDLER, (evt.EVT_C_STORE, self._on_store)]
        server: Any = self.entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
        self.destination = Destination(
            ae_title="DEMOPACS", host="127.0.0.1", port=server.server_address[1], allow_research=True
        )

    def send(self, images: Sequence[Dataset], node: Settings) -> None:
        kinds = {(image.SOPClassUID, image.file_meta.TransferSyntaxUID) for image in images}
        contexts = [build_context(*kind) for kind in kinds]
        association = self.entity.associate(
            node.host, node.port, contexts, node.ae_title, evt_handlers=[CONNECTION_HANDLER]
        )
        try:
            for image in images:
                if not association.is_established or association.send_c_store(image).get("Status") != SUCCESS:
                    raise UserError("The node did not take an image. Its log says why.")
        finally:
            association.release()

    def results(self, study_uid: str, timeout: float) -> list[Dataset]:
        """Wait for a study's report, which a node sends last."""

        def arrived() -> list[Dataset]:
            return [result for result in self.received if result.StudyInstanceUID == study_uid]

        with self._arrival:
            if not self._arrival.wait_for(lambda: any(each.Modality == "SR" for each in arrived()), timeout):
                raise UserError(f"No report came back in {timeout:.0f} seconds. The node's log says why.")
            return arrived()

    def close(self) -> None:
        self.entity.shutdown()

    def _on_store(self, event: Event) -> int:
        result = event.dataset
        result.file_meta = event.file_meta
        with self._arrival:
            self.received.append(result)
            self._arrival.notify_all()
        return SUCCESS
