"""Writes attributes as Explicit VR Little Endian (PS3.5 section 7), many times faster than via data sets."""

import struct
import unicodedata
from collections.abc import Mapping
from functools import cache
from typing import Any

from pydicom.datadict import dictionary_VR
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian

from dicom_node import IMPLEMENTATION_UID, IMPLEMENTATION_VERSION

ITEM, SEQUENCE_END = struct.pack("<HH", 0xFFFE, 0xE000), struct.pack("<HHI", 0xFFFE, 0xE0DD, 0)
UNDEFINED_LENGTH = 0xFFFFFFFF
EIGHT_BITS = {"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, "PixelRepresentation": 0}
NUMBER_FORMATS = {"AT": "H", "FL": "f", "UL": "I", "US": "H"}
LONG_LENGTH = {"OB", "SQ", "UT"}


def encode(**attributes: Any) -> bytes:
    """Bytes stand as they are. A sequence lists items, encoded or as dictionaries, and PixelData frames."""
    return b"".join(_element(keyword, attributes[keyword]) for keyword in sorted(attributes, key=_heading))


def dicom_file(attributes: Mapping[str, Any], transfer_syntax: str = ExplicitVRLittleEndian) -> bytes:
    return file_start(attributes, transfer_syntax) + encode(**attributes)


def file_start(attributes: Mapping[str, Any], transfer_syntax: str) -> bytes:
    """The preamble and the file meta information (PS3.10 7.1)."""
    meta = encode(
        FileMetaInformationVersion=b"\0\1",
        MediaStorageSOPClassUID=attributes["SOPClassUID"],
        MediaStorageSOPInstanceUID=attributes["SOPInstanceUID"],
        TransferSyntaxUID=transfer_syntax,
        ImplementationClassUID=IMPLEMENTATION_UID,
        ImplementationVersionName=IMPLEMENTATION_VERSION,
    )
    return bytes(128) + b"DICM" + encode(FileMetaInformationGroupLength=len(meta)) + meta


def _element(keyword: str, value: Any) -> bytes:
    _, vr, start = _heading(keyword)
    if keyword == "PixelData":
        fragments = [_even(frame, b"\0") for frame in value]
        return start + struct.pack("<I", UNDEFINED_LENGTH) + _items([b"", *fragments]) + SEQUENCE_END
    if vr == "SQ":
        content = _items([encode(**item) if isinstance(item, dict) else item for item in value])
    else:
        content = _even(_value(vr, value), b"\0" if vr == "UI" else b" ")
    return start + struct.pack("<I" if vr in LONG_LENGTH else "<H", len(content)) + content


@cache
def _heading(keyword: str) -> tuple[int, str, bytes]:
    """The tag, the VR, and both encoded."""
    tag, vr = Tag(keyword), "OB" if keyword == "PixelData" else dictionary_VR(keyword)
    start = struct.pack("<HH2s", tag.group, tag.element, vr.encode())
    return int(tag), vr, start + bytes(2) if vr in LONG_LENGTH else start


def _value(vr: str, value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    values = value if isinstance(value, list | tuple) else [value]
    if vr == "AT":
        values = divmod(Tag(value), 0x10000)
    if vr in NUMBER_FORMATS:
        return struct.pack(f"<{len(values)}{NUMBER_FORMATS[vr]}", *values)
    return _ascii("\\".join(map(str, values)))


def _ascii(words: str) -> bytes:
    """Results keep their source's character set, and ASCII is what all of those share."""
    if not words.isascii():
        words = "".join(
            each for each in unicodedata.normalize("NFKD", words) if not unicodedata.combining(each)
        )
    return words.encode("ascii", "replace")


def _items(items: list[bytes]) -> bytes:
    return b"".join(part for item in items for part in (ITEM, struct.pack("<I", len(item)), item))


def _even(content: bytes, padding: bytes) -> bytes:
    return content + padding if len(content) % 2 else content
