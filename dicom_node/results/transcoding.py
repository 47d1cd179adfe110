"""Prepares a result for a PACS that does not take it in the transfer syntax in which it was written."""

from pathlib import Path

from pydicom import DataElement, Dataset, dcmread
from pydicom.dataelem import RawDataElement


def uncompressed(path: Path) -> Dataset:
    """Its text stays bytes. pydicom would decode and encode it for implicit VR, which can change an ID."""
    result = dcmread(path)
    for element in list(result.elements()):
        if isinstance(element, RawDataElement) and element.VR in ("LO", "PN", "SH"):
            result.add(DataElement(element.tag, element.VR, element.value))
    if result.file_meta.TransferSyntaxUID.is_compressed:
        result.decompress(generate_instance_uid=False)
    return result
