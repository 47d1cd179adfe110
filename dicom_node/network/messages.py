"""This module assembles DIMSE messages from their fragments (PS3.8 annex E).

An image goes straight to the spool.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO

from pydicom import Dataset
from pydicom.filereader import data_element_generator, read_dataset
from pydicom.uid import UID

from dicom_node import IMPLEMENTATION_UID, IMPLEMENTATION_VERSION
from dicom_node.imaging.parsing import MAX_HEADER_BYTES
from dicom_node.ledger.spool import Spool
from dicom_node.network.spooling import ObjectWriter, SpooledObject
from dicom_node.settings import Rule
from models.plugins import PipelineName

# These are the bits of a fragment's control byte.
IS_COMMAND = 1
IS_LAST = 2

MAX_COMMAND_BYTES = 1 << 16
MAX_UID_BYTES = 1024

# These are the tags of a command's elements (PS3.7 E.1).
SOP_CLASS = 0x0002
COMMAND_FIELD = 0x0100
MESSAGE_ID = 0x0110
RESPONDING_TO = 0x0120
DATA_SET_TYPE = 0x0800
STATUS = 0x0900
ERROR_COMMENT = 0x0902
SOP_INSTANCE = 0x1000
EVENT_TYPE = 0x1002
MOVE_ORIGINATOR = 0x1030

# These are values of the Command Field, and of the Command Data Set Type.
C_STORE = 0x0001
C_ECHO = 0x0030
N_EVENT_REPORT = 0x0100
C_CANCEL = 0x0FFF
IS_RESPONSE = 0x8000
NO_DATA_SET = b"\x01\x01"


class ProtocolError(Exception):
    """The peer breaks the protocol. The message says how, and holds no patient data."""


@dataclass
class Message:
    """A message is one DIMSE command, with its data set if it has one."""

    context_id: int
    syntax: UID
    command: dict[int, bytes]
    incoming: ObjectWriter | None = None
    spooled: SpooledObject | None = None
    """This takes the place of `incoming`, once the message is finished."""
    content: bytearray = field(default_factory=bytearray)
    """This holds the data set, except that of a C-STORE request, which `incoming` writes to the spool."""

    @property
    def operation(self) -> int:
        """Return the Command Field, which names the operation."""
        return int.from_bytes(self.command.get(COMMAND_FIELD, b""), "little")

    def data_set(self) -> Dataset:
        """Parse the data set of a message other than a C-STORE request."""
        with _parsing("a data set"):
            return read_dataset(
                BytesIO(self.content), self.syntax.is_implicit_VR, self.syntax.is_little_endian
            )

    def finish(self, called: PipelineName | None = None) -> None:
        """Sync and parse the object of a C-STORE request. `called` is the called AE title's pipeline."""
        if self.incoming:
            self.spooled = self.incoming.close(called)
        self.incoming = None

    def abandon(self) -> None:
        """Delete what has arrived of the message's object."""
        if self.incoming:
            self.incoming.abandon()

    def response(self, status: int, comment: str = "") -> bytes:
        """Encode the command that answers this request."""
        elements = {tag: self.command.get(tag) for tag in (SOP_CLASS, SOP_INSTANCE, EVENT_TYPE)} | {
            COMMAND_FIELD: struct.pack("<H", self.operation & 0xFFFF | IS_RESPONSE),
            RESPONDING_TO: self.command.get(MESSAGE_ID),
            DATA_SET_TYPE: NO_DATA_SET,
            STATUS: struct.pack("<H", status),
            ERROR_COMMENT: comment.ljust(len(comment) + len(comment) % 2)[:64].encode("ascii", "replace"),
        }
        body = b"".join(
            struct.pack("<HHI", 0, tag, len(value)) + value
            for tag, value in sorted(elements.items())
            if value
        )
        return struct.pack("<HHII", 0, 0, 4, len(body)) + body


class Assembler:
    """An assembler joins the fragments of one association into messages."""

    def __init__(self, spool: Spool, rules: Sequence[Rule]) -> None:
        self.spool = spool
        self.rules = rules
        self.command = b""
        self.unfinished: Message | None = None
        """This message's command has arrived, and its data set is on the way."""

    def take(self, context_id: int, syntax: UID, fragment: memoryview) -> Message | None:
        """Add a fragment, with its control byte first. Return the message that it completes, if any."""
        if bool(fragment[0] & IS_COMMAND) == bool(self.unfinished):
            raise ProtocolError("a command and a data set are out of order")
        message = self.unfinished
        if not message:
            self.command += fragment[1:]
            if len(self.command) > MAX_COMMAND_BYTES:
                raise ProtocolError("a command is too long")
            return self._begin(context_id, syntax) if fragment[0] & IS_LAST else None
        if message.incoming:
            message.incoming.write(fragment[1:])
        elif len(message.content) + len(fragment) > MAX_HEADER_BYTES:
            raise ProtocolError("a data set that is no image is too long")
        else:
            message.content += fragment[1:]
        if fragment[0] & IS_LAST:
            self.unfinished = None
        return None if self.unfinished else message

    def close(self) -> None:
        """Drop a message that has arrived only in part."""
        if self.unfinished:
            self.unfinished.abandon()
        self.unfinished = None

    def _begin(self, context_id: int, syntax: UID) -> Message | None:
        with _parsing("a command"):
            elements = data_element_generator(BytesIO(self.command), True, True)
            command = {int(each.tag): bytes(each.value or b"") for each in elements}
        self.command = b""
        message = Message(context_id, syntax, command)
        needs_id = message.operation != C_CANCEL and not message.operation & IS_RESPONSE
        if needs_id and MESSAGE_ID not in command:
            raise ProtocolError("a command is malformed: it has no Message ID")
        if command.get(DATA_SET_TYPE, NO_DATA_SET) == NO_DATA_SET:
            return message
        if message.operation == C_STORE:
            sop_class = command.get(SOP_CLASS, b"")
            sop_instance = command.get(SOP_INSTANCE, b"")
            message.incoming = ObjectWriter(self.spool, self.rules)
            if max(len(sop_class), len(sop_instance)) > MAX_UID_BYTES:
                raise ProtocolError("a command is malformed: a UID is too long")
            message.incoming.write(_file_start(sop_class, sop_instance, syntax))
        self.unfinished = message
        return None


def _file_start(sop_class: bytes, sop_instance: bytes, syntax: UID) -> bytes:
    """Return the preamble and the file meta information (PS3.10 7.1) for a data set that is on its way.

    A command may lack its UIDs, since the data set's own decide whether the image is taken. pydicom's writer
    would add a tenth to an image's time.
    """
    elements = b"".join(
        [
            struct.pack("<HH2sxxI", 2, 0x0001, b"OB", 2) + b"\0\1",
            _meta_element(0x0002, b"UI", sop_class.strip(b"\0 ")),
            _meta_element(0x0003, b"UI", sop_instance.strip(b"\0 ")),
            _meta_element(0x0010, b"UI", syntax.encode()),
            _meta_element(0x0012, b"UI", IMPLEMENTATION_UID.encode()),
            _meta_element(0x0013, b"SH", IMPLEMENTATION_VERSION.encode()),
        ]
    )
    return bytes(128) + b"DICM" + _meta_element(0x0000, b"UL", struct.pack("<I", len(elements))) + elements


def _meta_element(element: int, vr: bytes, value: bytes) -> bytes:
    """Encode an element of group 2 whose VR has a short length field (PS3.5 7.1.2)."""
    if len(value) % 2:
        value += b"\0" if vr == b"UI" else b" "
    return struct.pack("<HH2sH", 2, element, vr, len(value)) + value


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pydicom has no one error for malformed input.
        raise ProtocolError(f"{what} is malformed ({type(error).__name__})") from error
