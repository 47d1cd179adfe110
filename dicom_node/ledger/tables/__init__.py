"""This package defines the ledger's tables. Times are in UTC. A change here needs a migration."""

from dicom_node.ledger.tables.accounts import Account, Credential
from dicom_node.ledger.tables.audit import AuditEvent, TypedReason
from dicom_node.ledger.tables.base import Base, now
from dicom_node.ledger.tables.clinical import ClinicalRecord
from dicom_node.ledger.tables.hl7 import AppliedMessage, Merge, Order
from dicom_node.ledger.tables.outbox import Delivery, TrainingPull
from dicom_node.ledger.tables.registry import Activation, InstalledBundle, ShadowRun, Validation
from dicom_node.ledger.tables.review import Conclusion, Pseudonym, ReportedFrame, Review
from dicom_node.ledger.tables.sign_offs import SignOff
from dicom_node.ledger.tables.studies import Arrival, Hold, Image, Report, Result, State, Study, StudyIdentity
from dicom_node.ledger.tables.work import Heartbeat, Job, NodeStatus

__all__ = [
    "Account",
    "Activation",
    "AppliedMessage",
    "Arrival",
    "AuditEvent",
    "Base",
    "ClinicalRecord",
    "Conclusion",
    "Credential",
    "Delivery",
    "Heartbeat",
    "Hold",
    "Image",
    "InstalledBundle",
    "Job",
    "Merge",
    "NodeStatus",
    "Order",
    "Pseudonym",
    "Report",
    "ReportedFrame",
    "Result",
    "Review",
    "ShadowRun",
    "SignOff",
    "State",
    "Study",
    "StudyIdentity",
    "TrainingPull",
    "TypedReason",
    "Validation",
    "now",
]
