"""This module defines what the sender of an object is told."""

from dataclasses import dataclass

from dicom_node.errors import cause, is_outage, log_bug
from dicom_node.imaging.headers import HeaderError

# STOW-RS shares these statuses, which come from PS3.4 B.2.3 and PS3.7 annex C.
SUCCESS = 0x0000
PROCESSING_FAILURE = 0x0110
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000


@dataclass
class Receipt:
    """A receipt holds the status of one object, and the UIDs that could be read from it."""

    status: int = SUCCESS
    reason: str = ""
    study_uid: str = ""
    sop_class_uid: str = ""
    sop_instance_uid: str = ""

    def refuse(self, error: Exception) -> None:
        """Set the status and the reason that an error calls for, and log it if it is a bug."""
        if isinstance(error, HeaderError):
            self.status = CANNOT_UNDERSTAND
            self.reason = str(error)
        elif is_outage(error):
            self.status = OUT_OF_RESOURCES
            self.reason = f"cannot store it: {cause(error)}"
        else:
            log_bug("Receiving an image", error)
            self.status = PROCESSING_FAILURE
            self.reason = "the node failed, through no fault of the image"
