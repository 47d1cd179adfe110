"""This module answers a message, in the original or the enhanced mode (HL7 v2.5 section 2.9)."""

import secrets
from datetime import datetime

from anyascii import anyascii

from dicom_node.network.hl7.message import Condition, Message, MessageError, RejectedError

UNSUPPORTED = {
    Condition.UNSUPPORTED_MESSAGE_TYPE,
    Condition.UNSUPPORTED_PROCESSING_ID,
    Condition.UNSUPPORTED_VERSION_ID,
}
MAX_TEXT_LENGTH = 250


def acknowledgements(message: Message, ae_title: str, error: MessageError | None) -> list[bytes]:
    """Write the acknowledgements that a message asks for. `message` is what `read_header` gave."""
    if message.header.raw(9).startswith("ACK"):
        return []
    return [_written(message, ae_title, code, error) for code in _codes(message, error)]


def _codes(message: Message, error: MessageError | None) -> list[str]:
    application = "AA"
    accept = "CA"
    if error:
        application = "AR" if isinstance(error, RejectedError) else "AE"
        accept = "CR" if error.condition in UNSUPPORTED else "CE"
    accept_request = message.header.raw(15).upper()
    application_request = message.header.raw(16).upper()
    if not {accept_request, application_request} & {"AL", "NE", "ER", "SU"}:
        return [application]
    wanted = ("AL", "ER" if error else "SU")
    codes = [accept] if accept_request in wanted else []
    # A message that was not accepted never reaches the application.
    if application_request in wanted and not (error and codes):
        codes.append(application)
    return codes


def _written(message: Message, ae_title: str, code: str, error: MessageError | None) -> bytes:
    theirs = message.header.raw
    _, _, rest = theirs(9).partition(theirs(2)[0])
    header = {
        3: theirs(5) or message.escape(ae_title),
        4: theirs(6),
        5: theirs(3),
        6: theirs(4),
        7: message.escape(f"{datetime.now().astimezone():%Y%m%d%H%M%S%z}"),
        9: message.field("ACK", rest[:3] if rest[:3].isalnum() else "", "ACK"),
        10: secrets.token_hex(10),
        11: theirs(11) or "P",
        12: theirs(12) or "2.5.1",
        18: theirs(18),
    }
    text = message.segment("MSH", header)
    if not error:
        return (text + message.segment("MSA", {1: code, 2: theirs(10)})).encode("latin-1")
    cause = anyascii(f"{error}: {error.detail}" if error.detail else str(error))[:MAX_TEXT_LENGTH]
    name = error.condition.name.replace("_", " ").capitalize()
    condition = message.field(str(error.condition.value), name, "HL70357")
    text += message.segment("MSA", {1: code, 2: theirs(10), 3: message.escape(cause)})
    text += message.segment("ERR", {3: condition, 4: "E", 8: message.escape(cause)})
    return text.encode("latin-1")
