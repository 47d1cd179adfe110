"""This module appends to the audit log, and verifies it.

Each row's hash covers the row before, so an edit anywhere breaks the chain.
"""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger.tables import AuditEvent

GENESIS = "0" * 64

_HEAD = select(AuditEvent.id, AuditEvent.hash).order_by(AuditEvent.id.desc()).limit(1)
_as_json = json.JSONEncoder(default=repr).encode
_APPEND = insert(AuditEvent)
_HASHED = [
    AuditEvent.__table__.c[name]
    for name in ("id", "at", "action", "actor", "study_uid", "detail", "previous_hash")
]


def record(
    session: Session, action: str, study_uid: str | None = None, actor: str = "node", **detail: Any
) -> int:
    """Append a row in the writing transaction whose change it describes, and return its ID."""
    row = row_after(session.info.get("audit head") or head(session), action, study_uid, actor, detail)
    session.connection().execute(_APPEND, row)
    session.info["audit head"] = row["id"], row["hash"]  # A writing session has the lock, and ends with it.
    return int(row["id"])


def row_after(
    last: tuple[int, str], action: str, study_uid: str | None, actor: str, detail: Any
) -> dict[str, Any]:
    """Build the row that follows the one whose ID and hash are `last`."""
    at = datetime.now(UTC).isoformat(timespec="microseconds")
    last_id, last_hash = last
    values = [last_id + 1, at, action, actor, study_uid, json.dumps(detail), last_hash]
    row = {column.name: value for column, value in zip(_HASHED, values, strict=True)}
    return row | {"hash": _digest(values)}


def head(session: Session) -> tuple[int, str]:
    """Return the newest row's ID and hash."""
    last_id, last_hash = session.connection().execute(_HEAD).first() or (0, GENESIS)
    return last_id, last_hash


def verify(session: Session, checkpoints: dict[int, set[str]]) -> int:
    """Check the chain against its checkpoints, and return the number of rows.

    The error for a damaged log names the first damaged place.
    """
    lacks_checkpoints = not checkpoints
    has_run = False
    last_id = 0
    last_hash = GENESIS
    rows = select(*_HASHED, AuditEvent.hash).order_by(AuditEvent.id).execution_options(yield_per=5000)
    for *values, row_hash in session.connection().execute(rows):
        last_id += 1
        row_id, _, action, *_, previous_hash = values
        if row_id != last_id:
            raise damaged(f"row {last_id} is missing or out of place")
        if row_hash != _digest(values):
            raise damaged(f"row {last_id} was changed")
        if previous_hash != last_hash:
            raise damaged(f"row {last_id} does not follow from the row before it")
        if checkpoints.pop(last_id, {row_hash}) != {row_hash}:
            raise damaged(f"row {last_id} differs from its checkpoint, so rows up to it were rewritten")
        last_hash = row_hash
        has_run = has_run or action == "node.started"
    if checkpoints:
        raise damaged(f"it ends at row {last_id}, but once reached row {max(checkpoints)}")
    if lacks_checkpoints and has_run:
        raise UserError(
            "The audit log's checkpoints are missing, so its end may have been cut off. "
            "Run this where the node runs, with its settings, or restore them from a backup."
        )
    return last_id


def trail(session: Session, study_uid: str) -> list[AuditEvent]:
    """Return a study's audit rows, with those of the associations that brought its images."""
    events = list(session.scalars(select(AuditEvent).where(AuditEvent.study_uid == study_uid)))
    associations = {json.loads(event.detail).get("association") for event in events}
    events += session.scalars(select(AuditEvent).where(AuditEvent.id.in_(associations - {None})))
    return sorted(events, key=lambda event: event.id)


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(_as_json(values).encode()).hexdigest()


def damaged(place: str) -> UserError:
    """Return the error which says that the audit log is damaged, and where."""
    return UserError(f"The audit log is damaged: {place}. Compare the database with a backup.")
