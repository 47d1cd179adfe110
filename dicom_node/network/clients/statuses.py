"""This module reads the status with which a destination answers a result, by C-STORE or STOW-RS."""

from pathlib import Path

from pydicom import dcmread

from dicom_node.ledger.studies.outbox import Answer, Refusal, StorageWarning
from dicom_node.ledger.tables import Result
from dicom_node.network.clients.base import NotTakenError
from dicom_node.network.receipts import OUT_OF_RESOURCES, PROCESSING_FAILURE

RESOURCE_LIMITATION = 0x0213
PYNETDICOM_HANDLER_FAILED = 0xC211
TRANSIENT = {PROCESSING_FAILURE, RESOURCE_LIMITATION, PYNETDICOM_HANDLER_FAILED}

# dcm4chee refuses single objects with statuses from the range that the standard calls "out of resources".
DCM4CHEE_REFUSALS = range(0xA770, 0xA77C)
DUPLICATE_REJECTION_NOTE = 0xA770
NO_SUCH_INSTANCE = 0xA772
ALREADY_REJECTED = 0xA774
MEANINGS = {
    DUPLICATE_REJECTION_NOTE: "it has this rejection note already",
    0xA771: "it has rejected this object before",
    NO_SUCH_INSTANCE: "it lacks an object that the note rejects",
    0xA773: "it knows a rejected object under another class",
    ALREADY_REJECTED: "it has rejected an object of the note before",
    0xA775: "it does not allow this kind of rejection",
    0xA776: "the study's retention period has not ended",
    0xA777: "the Patient ID is missing",
    0xA778: "it has the study under another Patient ID",
    0xA779: "it has other attributes for this patient",
}


def read_failure(status: int, result: Result, path: Path) -> Answer:
    """Return what a failure status means for a result, or raise NotTakenError if it holds for all."""
    reason = f"status 0x{status:04X}"
    if status in MEANINGS:
        reason += f" ({MEANINGS[status]})"
    if result.kind == "rejection" and _leaves_nothing_to_reject(status, path):
        return StorageWarning(reason)
    if status in DCM4CHEE_REFUSALS:
        return Refusal(reason, final=True)
    if status & 0xFF00 == OUT_OF_RESOURCES:
        raise NotTakenError("it is out of resources; check its free space")
    return Refusal(reason, transient=status in TRANSIENT)


def _leaves_nothing_to_reject(status: int, note: Path) -> bool:
    """Tell whether the refusal of a rejection note shows that none of its results is left to see."""
    if status in (NO_SUCH_INSTANCE, ALREADY_REJECTED):
        return sum("ReferencedSOPSequence" in item for item in dcmread(note).ContentSequence) == 1
    return status == DUPLICATE_REJECTION_NOTE
