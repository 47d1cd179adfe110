"""This module reads and writes HL7 v2 messages, with their delimiters, escapes and character sets."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from enum import IntEnum

import hl7
from hl7.mllp.streams import CARRIAGE_RETURN, END_BLOCK

END = END_BLOCK + CARRIAGE_RETURN
MAX_BYTES = 4 * 10**6
MAX_DELIMITERS = 20_000
"""Each delimiter becomes an object in memory."""
MAX_HEADER_BYTES = 4096
NULL = '""'
"""A field with this content deletes a value, while an empty one leaves it as it is."""

# These names come from HL7 table 0211. Senders also write those of IANA.
CHARACTER_SETS = {
    "ASCII": "ascii",
    "ISO IR6": "ascii",
    **{
        f"{prefix}{part}": f"iso8859-{part}"
        for prefix in ("8859/", "ISO-8859-")
        for part in (*range(1, 10), 15)
    },
    **dict.fromkeys(["UNICODE UTF-8", "UNICODE", "UTF-8"], "utf-8"),
    "WINDOWS-1252": "cp1252",
    "ISO IR87": "iso2022_jp",
    "GB 18030-2000": "gb18030",
    "KS X 1001": "euc_kr",
    "BIG-5": "big5",
}
_HEADER = re.compile(rb"MSH([!-/:-@\[-`{-~])([!-/:-@\[-`{-~]{4,5})\1[^\r\n]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_TIME = re.compile(r"\d{8}(\d\d(\d\d(\d\d(\.\d{1,6})?)?)?)?([+-]\d{4})?", re.ASCII)


class Condition(IntEnum):
    """A condition says why a message is refused. The values come from HL7 table 0357."""

    SEGMENT_SEQUENCE_ERROR = 100
    REQUIRED_FIELD_MISSING = 101
    DATA_TYPE_ERROR = 102
    TABLE_VALUE_NOT_FOUND = 103
    UNSUPPORTED_MESSAGE_TYPE = 200
    UNSUPPORTED_PROCESSING_ID = 202
    UNSUPPORTED_VERSION_ID = 203
    UNKNOWN_KEY_IDENTIFIER = 204
    APPLICATION_RECORD_LOCKED = 206
    APPLICATION_INTERNAL_ERROR = 207


class MessageError(Exception):
    """A message is in error. The text names no patient, and only the sender is told the `detail`."""

    def __init__(self, condition: Condition, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.condition = condition
        self.detail = detail


class RejectedError(MessageError):
    """A message is rejected, whatever it says of a patient."""


@dataclass(frozen=True)
class Segment:
    """A segment gives the text of its fields, which are numbered from 1 as in the standard."""

    parsed: hl7.Segment
    message: Message

    @property
    def name(self) -> str:
        return str(self.parsed[0])

    def raw(self, field: int) -> str:
        """Return a field as it was written, with its delimiters and escapes."""
        return str(self.parsed[field]) if field < len(self.parsed) else ""

    def repetitions(self, field: int) -> range:
        return range(1, len(self.parsed[field]) + 1) if self.raw(field) else range(0)

    def text(self, field: int, component: int = 1, subcomponent: int = 1, *, repetition: int = 1) -> str:
        """Return one part of a field as a printable line, which is empty if the part is absent or null."""
        part = self.parsed[field] if field < len(self.parsed) else ""
        for position in repetition, component, subcomponent:
            parts = [part] if isinstance(part, str) else part
            part = parts[position - 1] if position <= len(parts) else ""
        return " ".join(self._lines(field, str(part)))

    def lines(self, field: int) -> list[str]:
        """Return the lines of a free text. Delimiters that its sender has failed to escape stay in it."""
        repetitions = self.parsed[field] if self.raw(field) else []
        return [line for each in repetitions for line in self._lines(field, str(each))]

    def day(self, field: int) -> date | None:
        """Return the day of a date or time as it is written, whatever its zone."""
        moment = self._datetime(field)
        return moment.date() if moment else None

    def moment(self, field: int) -> datetime | None:
        """Return a time in UTC without a zone. One that states no zone is local."""
        moment = self._datetime(field)
        return moment.astimezone(UTC).replace(tzinfo=None) if moment else None

    def _datetime(self, field: int) -> datetime | None:
        if not (written := self.text(field)):
            return None
        with suppress(ValueError):
            if _TIME.fullmatch(written):
                moment: datetime = hl7.parse_datetime(written)
                moment.utcoffset()  # This checks the zone.
                if 1000 <= moment.year < 3000:
                    return moment
        raise MessageError(Condition.DATA_TYPE_ERROR, f"{self.name}-{field} is no date of the form YYYYMMDD")

    def _lines(self, field: int, escaped: str) -> list[str]:
        unescaped = "" if escaped == NULL else self.message.unescape(escaped)
        if _UNDECODED.search(unescaped):
            raise MessageError(
                Condition.DATA_TYPE_ERROR, f"{self.name}-{field} is not in the character set of MSH-18"
            )
        printable = (re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line) for line in unescaped.splitlines())
        return [" ".join(line.split()) for line in printable if line.strip()]


class Message:
    """A message is a parsed HL7 message. Bytes that cannot be decoded matter only in a field that is read."""

    def __init__(self, text: str, encoding: str) -> None:
        self.encoding = encoding
        self.parsed = hl7.parse("\r".join(line for line in re.split("[\r\n]", text) if line.strip()))
        mark = re.escape(self.parsed.esc)
        self._escapes = re.compile(
            rf"{mark}(?P<plain>[FSTREHN]|\.(br|ce|fi|nf)){mark}"
            rf"|{mark}\.(?P<spacing>sp|in|ti|sk) ?[+-]?\d*{mark}"
            rf"|(?P<bytes>({mark}X([0-9A-Fa-f]{{2}})+{mark})+)|{mark}(?P<switch>[CM][0-9A-Fa-f]{{4,6}}){mark}"
        )

    # Segments refer to their message. Keeping them here would make a cycle, which frees its memory late.
    @property
    def segments(self) -> list[Segment]:
        return [Segment(each, self) for each in self.parsed]

    @property
    def header(self) -> Segment:
        return Segment(self.parsed[0], self)

    def named(self, name: str) -> list[Segment]:
        return [each for each in self.segments if each.name == name]

    def unescape(self, escaped: str) -> str:
        """Undo a text's escapes. An escape character that starts none stays as it is.

        The library is given only the simple ones: it logs the text of any that it does not know, and takes
        escaped bytes for Latin 1.
        """
        return self._escapes.sub(self._unescaped, escaped)

    def escape(self, text: str) -> str:
        """Escape a text's delimiters and line breaks. Other letters are left to the character set."""
        lines = "\r".join(re.sub(r"[\x00-\x1f\x7f]", " ", line) for line in text.splitlines())
        return re.sub(r"[ -~\r]+", lambda ascii_run: self.parsed.escape(ascii_run[0]), lines)

    def field(self, *components: str) -> str:
        """Write a field from the texts of its components."""
        separator = self.header.raw(2)[0]
        return separator.join(map(self.escape, components)).rstrip(separator)

    def segment(self, name: str, fields: Mapping[int, str]) -> str:
        """Write a segment with this message's delimiters, from fields that are already escaped."""
        first = 1
        if name == "MSH":
            fields = {**fields, 2: self.header.raw(2)}
            first = 2
        written = [fields.get(number, "") for number in range(first, max(fields) + 1)]
        return self.header.raw(1).join([name, *written]).rstrip(self.header.raw(1)) + "\r"

    def _unescaped(self, found: re.Match[str]) -> str:
        if found["plain"]:
            return str(self.parsed.unescape(found[0], {"H": "", "N": ""}))
        if found["spacing"]:
            return "\r" if found["spacing"] == "sp" else " "
        if found["switch"]:
            return "\udcff"  # What follows is in another character set, and so counts as not decoded.
        digits = re.sub("[^0-9A-Fa-f]", "", found["bytes"])
        return bytes.fromhex(digits).decode(self.encoding, "surrogateescape")


def read_header(block: bytes) -> Message:
    """Parse the MSH segment alone, byte for byte, so that even a message that is refused can be answered."""
    found = _HEADER.match(_trimmed(block)[:MAX_HEADER_BYTES])
    if not found or len(set(found[1] + found[2])) <= len(found[2]):
        raise RejectedError(
            Condition.SEGMENT_SEQUENCE_ERROR, "it does not start with MSH and five different delimiters"
        )
    return Message(found[0].decode("latin-1"), "latin-1")


def read(block: bytes, default_encoding: str = "utf-8") -> Message:
    """Parse a message in the character set that it names, or else in the default."""
    header = read_header(block).header
    names = [header.text(18, repetition=each).upper() for each in header.repetitions(18)]
    name = next(filter(None, reversed(names)), "")
    if name and name not in CHARACTER_SETS:
        raise RejectedError(Condition.TABLE_VALUE_NOT_FOUND, "the character set of MSH-18 is not supported")
    encoding = CHARACTER_SETS.get(name, default_encoding)
    try:
        text = _trimmed(block).decode(encoding, "surrogateescape")
    except UnicodeError as error:
        raise MessageError(Condition.DATA_TYPE_ERROR, "it is not in the character set of MSH-18") from error
    if sum(map(text.count, f"\r\n{header.raw(1)}{header.raw(2)}")) > MAX_DELIMITERS:
        raise RejectedError(Condition.DATA_TYPE_ERROR, f"it has over {MAX_DELIMITERS} delimiters")
    if re.search(r"[\r\n](MSH|BHS|FHS)", text):
        raise RejectedError(Condition.SEGMENT_SEQUENCE_ERROR, "it holds several messages. Send each alone")
    return Message(text, encoding)


def standard() -> Message:
    """Return an empty message, with which to write in the standard delimiters and UTF-8."""
    return Message("MSH|^~\\&|", "utf-8")


def groups(segments: list[Segment], *first: str) -> Iterator[list[Segment]]:
    """Split segments into groups, each of which starts with one of these. What precedes them is left out."""
    starts = [index for index, segment in enumerate(segments) if segment.name in first]
    for start, end in zip(starts, [*starts[1:], len(segments)], strict=False):
        yield segments[start:end]


def _trimmed(block: bytes) -> bytes:
    return block.removeprefix(b"\xef\xbb\xbf").lstrip()
