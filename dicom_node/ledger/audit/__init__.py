"""The audit log records every step in a hash chain."""

from dicom_node.ledger.audit.log import GENESIS, head, record, row_after, trail, verify

__all__ = ["GENESIS", "head", "record", "row_after", "trail", "verify"]
