"""This module keeps the reasons that people type in erasable rows, tied to the audit log by hashes."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger.tables import AuditEvent, TypedReason

MAX_CHARACTERS = 500
ERASED = "[erased]"


def normalise(typed: str) -> str:
    """Return a reason as one line without a full stop, or say what is wrong with it."""
    printable = "".join(each if each.isprintable() else " " for each in typed)
    reason = " ".join(printable.split()).rstrip(".")
    if not 0 < len(reason) <= MAX_CHARACTERS:
        raise UserError(f"Give a reason of up to {MAX_CHARACTERS} characters.")
    return reason


def keep(session: Session, typed: str) -> TypedReason:
    """Store a reason. Its audit row then names it as `reason_sha256`."""
    text = normalise(typed)
    salt = secrets.token_hex(16)
    reason = TypedReason(text=text, salt=salt, sha256=_digest(salt, text))
    session.add(reason)
    session.flush()
    return reason


def erase(reason: TypedReason) -> None:
    """Blank a reason that rows still refer to. Without its salt, no guess can be tested against the hash."""
    reason.text = ERASED
    reason.salt = ""


def details(session: Session, events: Sequence[AuditEvent]) -> list[dict[str, Any]]:
    """Return each row's detail, with the words of its typed reason beside their hash."""
    found = [json.loads(event.detail) for event in events]
    for detail in found:
        if sha256 := detail.get("reason_sha256"):
            reason = session.scalar(select(TypedReason).filter_by(sha256=sha256))
            if not reason or not reason.salt:
                detail["reason"] = ERASED
            elif _digest(reason.salt, reason.text) == sha256:
                detail["reason"] = reason.text
            else:
                detail["reason"] = "[altered since it was typed]"
    return found


def _digest(salt: str, text: str) -> str:
    return hashlib.sha256(f"{salt}\n{text}".encode()).hexdigest()
