"""This module prepares a result for a PACS that does not take the transfer syntax that it was written in."""

from pathlib import Path

from pydicom import DataElement, Dataset, dcmread
from pydicom.dataelem import RawDataElement


def uncompressed(path: Path) -> Dataset:
    """Read a result, with its pixels decompressed and its identifiers as bytes.

    For implicit VR, pydicom would decode and encode their text, which can change an ID.
    """
    result = dcmread(path)
    for element in list(result.elements()):
        if isinstance(element, RawDataElement) and element.VR in ("LO", "PN", "SH"):
            result.add(DataElement(element.tag, element.VR, element.value))
    if result.file_meta.TransferSyntaxUID.is_compressed:
        result.decompress(generate_instance_uid=False)
    return result
