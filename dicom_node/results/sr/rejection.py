"""This module writes an IOCM rejection note: a Key Object Selection that tells a PACS to hide results."""

from collections.abc import Sequence

from highdicom import ko
from pydicom import Dataset
from pydicom.sr.coding import Code

from dicom_node.results.encoder import FORMATS, PLACEHOLDERS, ResultEncoder, ResultFile

SERIES_NUMBER = 9002
WRONG = Code("113037", "DCM", "Rejected for Patient Safety Reasons")
SUPERSEDED = Code("113001", "DCM", "Rejected for Quality Reasons")
IMAGE_CLASSES = {FORMATS["SEG"].sop_class, FORMATS["overlay"].sop_class}


def rejection_note(encoder: ResultEncoder, title: Code, rejected: Sequence[Dataset]) -> ResultFile:
    """Write a note that lists the rejected results, and gives the encoder's statement as its reason."""
    evidence = [encoder.evidence(result) for result in rejected]
    for result in evidence:
        if result.SOPClassUID in IMAGE_CLASSES:
            # highdicom knows an image by these.
            result.Rows = None
            result.Columns = None
    selection = ko.KeyObjectSelection(title, evidence, description=encoder.study.statement)
    selection[0].ContinuityOfContent = "SEPARATE"
    note = ko.KeyObjectSelectionDocument(evidence, selection, **PLACEHOLDERS)
    for item in note.ContentSequence:
        if "ReferencedSOPSequence" in item:
            del item.ConceptNameCodeSequence  # TID 2010 forbids a purpose of reference.
    return encoder.file("rejection", note, "rejection note", SERIES_NUMBER)
