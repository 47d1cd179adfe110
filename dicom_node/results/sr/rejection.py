"""An IOCM rejection note: a Key Object Selection that tells a PACS to hide the results that it lists."""

from collections.abc import Sequence

from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import ComprehensiveSRStorage

from dicom_node.results.encoding import encode
from dicom_node.results.filing import Filing, ResultFile
from dicom_node.results.sr import content

SERIES_NUMBER = 9002
WRONG = Code("113037", "DCM", "Rejected for Patient Safety Reasons")
SUPERSEDED = Code("113001", "DCM", "Rejected for Quality Reasons")
DESCRIPTION = Code("113012", "DCM", "Key Object Description")


def rejection_note(filing: Filing, title: Code, rejected: Sequence[Dataset]) -> ResultFile:
    """Write a note that gives the filing's statement as its reason."""
    items = [
        encode(
            RelationshipType=content.CONTAINS,
            ValueType="COMPOSITE" if each.SOPClassUID == ComprehensiveSRStorage else "IMAGE",
            ReferencedSOPSequence=[content.reference(each)],
        )
        for each in rejected
    ]
    return filing.file(
        "rejection",
        "rejection note",
        None,
        SeriesNumber=SERIES_NUMBER,
        ReferencedPerformedProcedureStepSequence=[],
        CurrentRequestedProcedureEvidenceSequence=content.evidence(
            filing.shared["StudyInstanceUID"], rejected
        ),
        **content.root(title, [content.text(DESCRIPTION, filing.statement), *items], template="2010"),
    )
