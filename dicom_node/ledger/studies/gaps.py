"""This module tells which of a PACS's images the node may fetch by itself, and records each such fetch.

It reads the audit log, which alone remembers a study that was erased or an object that was ignored.
"""

import hashlib
import json
from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.tables import AuditEvent, Hold, Image, State, Study, TrainingPull
from dicom_node.settings.peers import Destination

MAX_FETCHES = 5
"""The same images of a study are asked for this often at most."""
DELETIONS = ["study.erased", "study.discarded", "study.expired", "study.purged"]


def may_fetch(session: Session, study_uid: str) -> bool:
    """Tell whether more images of a study are welcome now, without a person's asking for them."""
    training_pull = session.get(TrainingPull, study_uid)
    if training_pull or _details(session, study_uid, *DELETIONS):
        return False
    study = session.scalar(select(Study).filter_by(study_uid=study_uid))
    if study is None:
        return True
    return not (study.for_training or study.hold == Hold.RETRACTED or study.state == State.RECEIVING)


def seen_uids(session: Session, study_uid: str) -> set[str]:
    """Return the SOP Instance UIDs of a study that the node has taken in, or has ignored."""
    stored = select(Image.sop_instance_uid).join(Study).where(Study.study_uid == study_uid)
    ignored = {detail["sop_instance_uid"] for detail in _details(session, study_uid, "object.ignored")}
    return {*session.scalars(stored), *ignored}


def is_given_up(session: Session, study_uid: str, lacking: Collection[str]) -> bool:
    """Tell whether just these images have been asked for too often."""
    failures = _details(session, study_uid, "fetch.failed")
    digest = _digest(lacking)
    return sum(detail["lacking_sha256"] == digest for detail in failures) >= MAX_FETCHES


def record_fetch(session: Session, study_uid: str, source: Destination, images: int) -> None:
    audit.record(session, "fetch.succeeded", study_uid, destination=str(source), images=images)


def record_failure(
    session: Session, study_uid: str, source: Destination, lacking: Collection[str], reason: str
) -> None:
    detail = {"destination": str(source), "reason": reason, "lacking_sha256": _digest(lacking)}
    audit.record(session, "fetch.failed", study_uid, "node", **detail)


def _digest(uids: Collection[str]) -> str:
    return hashlib.sha256("\n".join(sorted(uids)).encode()).hexdigest()


def _details(session: Session, study_uid: str, *actions: str) -> list[dict[str, str]]:
    rows = select(AuditEvent.detail).where(AuditEvent.study_uid == study_uid, AuditEvent.action.in_(actions))
    return [json.loads(detail) for detail in session.scalars(rows)]
