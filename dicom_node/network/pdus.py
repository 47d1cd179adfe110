"""This module reads PDUs (PS3.8 9.3), and cleans an A-ASSOCIATE-RQ or -AC of what pynetdicom cannot read.

Peers pad names with NUL, and add items that PS3.8 9.3.1 says to ignore. DCMTK takes both.
"""

import re
import struct
from collections.abc import Iterator
from io import BufferedIOBase

from dicom_node.network.messages import ProtocolError

MAX_PDU_BYTES = 1 << 20
TOLERATED_PDU_BYTES = 64 << 20
"""Some senders ignore the limit that was agreed."""
IDLE_SECONDS = 300

PDU_HEADER = struct.Struct(">BxI")
ITEM_HEADER = struct.Struct(">BxH")
VALUE_HEADER = struct.Struct(">IB")
"""Each presentation data value in a P-DATA-TF starts with its length and its context ID."""
FIXED_BYTES = 74

# These are the types of PDU and of item (PS3.8 9.3, and PS3.7 D.3.3).
ASSOCIATE_RQ = 1
ASSOCIATE_AC = 2
REJECT = 3
DATA = 4
RELEASE = 5
RELEASED = 6
ABORT = 7
APPLICATION_CONTEXT = 0x10
PROPOSED_CONTEXT = 0x20
ANSWERED_CONTEXT = 0x21
ABSTRACT_SYNTAX = 0x30
TRANSFER_SYNTAX = 0x40
USER_INFORMATION = 0x50
MAXIMUM_LENGTH = 0x51
ROLE_SELECTION = 0x54


def read(stream: BufferedIOBase, limit: int) -> tuple[int, bytes]:
    """Return the type and the body of the next PDU, which may have `limit` bytes."""
    kind, length = PDU_HEADER.unpack(_read_exactly(stream, PDU_HEADER.size))
    if length > limit:
        raise ProtocolError(f"it announces a PDU of {length:,} bytes")
    return kind, _read_exactly(stream, length)


def cleaned(pdu: bytes) -> bytes:
    """Return the PDU with only what the node reads, or raise a ProtocolError that names a bad field."""
    if len(pdu) < FIXED_BYTES:
        raise ProtocolError("its request for an association is malformed: the fixed fields are cut short")
    is_request = pdu[0] == ASSOCIATE_RQ
    titles = b" " * 32  # Those of an answer are not to be tested.
    if is_request:
        titles = _ae_title(pdu[10:26], "Called AE Title") + _ae_title(pdu[26:42], "Calling AE Title")
    body = pdu[6:10] + titles + bytes(32)
    for kind, value in _items(pdu[FIXED_BYTES:], "Variable Items"):
        if kind == APPLICATION_CONTEXT:
            body += _item(kind, _uid(value, "Application Context Name"))
        elif kind == PROPOSED_CONTEXT and is_request:
            body += _item(kind, _proposed_context(value))
        elif kind == ANSWERED_CONTEXT and not is_request:
            body += _item(kind, _answered_context(value))
        elif kind == USER_INFORMATION:
            body += _item(kind, _user_information(value))
    return PDU_HEADER.pack(pdu[0], len(body)) + body


def _read_exactly(stream: BufferedIOBase, length: int) -> bytes:
    if len(content := stream.read(length)) < length:
        raise ConnectionResetError
    return content


def _proposed_context(value: bytes) -> bytes:
    if len(value) < 4 or value[0] % 2 == 0:
        raise ProtocolError("a Presentation Context ID is missing or even")
    content = value[:1] + bytes(3)
    sub_items = list(_items(value[4:], "Presentation Context"))
    for wanted, field in (ABSTRACT_SYNTAX, "Abstract Syntax"), (TRANSFER_SYNTAX, "Transfer Syntax"):
        names = [_uid(name, field) for kind, name in sub_items if kind == wanted]
        if not names:
            raise ProtocolError(f"Presentation Context {value[0]} has no {field}")
        content += b"".join(_item(wanted, name) for name in names)
    return content


def _answered_context(value: bytes) -> bytes:
    sub_items = _items(value[4:], "Presentation Context")
    names = [name.rstrip(b"\0 ") for kind, name in sub_items if kind == TRANSFER_SYNTAX]
    return value[:4] + _item(TRANSFER_SYNTAX, names[0] if names else b"")


def _user_information(value: bytes) -> bytes:
    """Keep the largest PDU and the roles. The peer's implementation and its version decide nothing."""
    content = b""
    for kind, field in _items(value, "User Information"):
        if kind == MAXIMUM_LENGTH:
            if len(field) != 4:
                raise ProtocolError("its Maximum Length is malformed")
            content += _item(kind, field)
        elif kind == ROLE_SELECTION:
            sop_class = _uid(field[2:-2], "Role Selection")
            content += _item(kind, len(sop_class).to_bytes(2) + sop_class + field[-2:])
    return content


def _items(content: bytes, field: str) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start < len(content):
        end = start + ITEM_HEADER.size + int.from_bytes(content[start + 2 : start + 4])
        if end > len(content):
            raise ProtocolError(f"an item of type 0x{content[start]:02X} does not fit its {field}")
        yield content[start], content[start + ITEM_HEADER.size : end]
        start = end


def _item(kind: int, value: bytes) -> bytes:
    return ITEM_HEADER.pack(kind, len(value)) + value


def _ae_title(value: bytes, field: str) -> bytes:
    title = value.partition(b"\0")[0].strip(b" ")
    if not re.fullmatch(rb"[ -\[\]-~]+", title):
        raise ProtocolError(f"its {field} is empty, or has a character that is not allowed")
    return title.ljust(16)


def _uid(value: bytes, field: str) -> bytes:
    uid = value.rstrip(b"\0 ")
    if not re.fullmatch(rb"[!-~]{1,64}", uid):
        raise ProtocolError(f"its {field} is no UID")
    return uid
