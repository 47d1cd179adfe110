"""Enters received images in the ledger."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, cast

from sqlalchemy import String, bindparam, exists, insert, select, update
from sqlalchemy.orm import Session

from dicom_node.imaging.headers import Header
from dicom_node.imaging.routing import Route, Verdict
from dicom_node.ledger import audit
from dicom_node.ledger.spool import Stored
from dicom_node.ledger.studies import lifecycle
from dicom_node.ledger.tables import Image, State, Study, now
from models.card import PIPELINES

PURGED = "its earlier images were purged. Send the whole study again"

# Built once, since they run for every image.
_STUDY = select(Study).where(Study.study_uid == bindparam("uid"))
_TWINS = select(Image).where(Image.sop_instance_uid == bindparam("uid"))
_ADD_IMAGE = insert(Image)
_VERDICT = bindparam("verdict", type_=String)
_UNAFFECTED_STUDY = select(Study.id, Study.route, Study.bulk).where(
    Study.study_uid == bindparam("uid"),
    Study.patient_id == bindparam("patient"),
    Study.patient_name == bindparam("name"),
    Study.bulk <= bindparam("in_bulk"),
    (Study.route == _VERDICT) | (_VERDICT == "unknown"),
    (Study.state == State.RECEIVING) | ((Study.state == State.HELD) & (Study.route == "unknown")),
    ~exists().where(Image.sop_instance_uid == bindparam("image_uid")),
)
_KEEP_OPEN = update(Study).where(Study.id == bindparam("study")).values(closes_at=bindparam("until"))


@dataclass(frozen=True)
class Origin:
    actor: str
    called_ae_title: str = ""
    bulk: bool = False
    detail: dict[str, Any] = field(default_factory=dict)
    """For the audit log."""


def admit(
    session: Session, header: Header, route: Route, file: Stored, quiet_period: float, origin: Origin
) -> bool:
    """File an image under its study, and reopen that. Returns whether the file is needed."""
    detail = origin.detail | {"sop_instance_uid": header.sop_instance_uid, "sha256": file.sha256}
    closes_at = now() + timedelta(seconds=quiet_period)

    def add_image(study_id: int, conflict: str | None) -> None:
        image = {
            "sop_instance_uid": header.sop_instance_uid,
            "pixel_sha256": header.pixel_sha256,
        } | file._asdict()
        session.connection().execute(_ADD_IMAGE, image | {"study_id": study_id, "conflict": conflict})
        audit.record(session, "image.stored", header.study_uid, origin.actor, **detail)

    # Most images change nothing but their study's time of closing. They skip the ORM, which takes far longer.
    joining = {
        "uid": header.study_uid,
        "image_uid": header.sop_instance_uid,
        "patient": header.patient_id,
        "name": header.patient_name,
        "verdict": route.verdict,
        "in_bulk": origin.bulk,
    }
    if row := session.connection().execute(_UNAFFECTED_STUDY, joining).first():
        add_image(row.id, None)
        session.connection().execute(_KEEP_OPEN, {"study": row.id, "until": closes_at})
        if row.route in PIPELINES:
            lifecycle.need_worker(session, row.id, row.route, row.bulk)
        return True

    known = session.scalar(_STUDY, {"uid": header.study_uid})
    study = known or _new_study(session, header, route, origin.bulk)

    twins = session.scalars(_TWINS, {"uid": header.sop_instance_uid}).all()
    known_pixels = {twin.pixel_sha256 for twin in twins if not twin.conflict}
    conflict = header.conflict(study.patient_id, study.patient_name, known_pixels)
    if twin := _same_image(twins, study, file, conflict):
        action = "image.restored" if twin.purged else "image.duplicate"
        audit.record(session, action, study.study_uid, origin.actor, **detail)
        if study.state == State.RECEIVING:  # A sender that starts over has not finished yet.
            study.closes_at = closes_at
        if not twin.purged:
            return False
        twin.path, twin.purged = file.path, False
        if study.reason == PURGED:
            study.closes_at = closes_at
            lifecycle.reopen(session, study)
        elif study.state in lifecycle.SETTLED:
            study.delivered_at = now()
        return True

    add_image(study.id, conflict)
    before = Route(cast(Verdict, study.route), study.route_reason)
    after = Route("hold", conflict) if conflict else before.joined_by(route)
    if not known or after != before or study.state == State.RETRACTED:
        lifecycle.set_route(session, study, *after)
    study.closes_at, study.bulk = closes_at, study.bulk and origin.bulk
    if after.pipeline and not lifecycle.reopen(session, study) and study.reason != PURGED:
        lifecycle.hold(session, study, PURGED)
    return True


def _same_image(twins: Sequence[Image], study: Study, file: Stored, conflict: str | None) -> Image | None:
    for twin in twins:
        if twin.sha256 == file.sha256 or (twin.study_id == study.id and not conflict and not twin.conflict):
            return twin
    return None


def _new_study(session: Session, header: Header, route: Route, bulk: bool) -> Study:
    study = Study(
        study_uid=header.study_uid,
        patient_id=header.patient_id,
        patient_name=header.patient_name,
        accession_number=header.accession_number,
        device=header.device,
        bulk=bulk,
        route=route.verdict,
        route_reason=route.reason,
        state=State.RECEIVING,
        closes_at=now(),
    )
    session.add(study)
    session.flush()
    return study
