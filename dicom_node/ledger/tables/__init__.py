"""The ledger's tables. Times are UTC. A change here needs a migration."""

from dicom_node.ledger.tables.accounts import Account, Credential
from dicom_node.ledger.tables.audit import AuditEvent
from dicom_node.ledger.tables.base import Base, now
from dicom_node.ledger.tables.registry import Activation, InstalledBundle, ShadowRun, Validation
from dicom_node.ledger.tables.review import Conclusion, Pseudonym, ReportedFrame, Review
from dicom_node.ledger.tables.studies import ClinicalRecord, Delivery, Image, Report, Result, State, Study
from dicom_node.ledger.tables.work import Heartbeat, Job

__all__ = [
    "Account",
    "Activation",
    "AuditEvent",
    "Base",
    "ClinicalRecord",
    "Conclusion",
    "Credential",
    "Delivery",
    "Heartbeat",
    "Image",
    "InstalledBundle",
    "Job",
    "Pseudonym",
    "Report",
    "ReportedFrame",
    "Result",
    "Review",
    "ShadowRun",
    "State",
    "Study",
    "Validation",
    "now",
]
