"""Enters received images in the ledger."""

from datetime import timedelta
from typing import Any, cast

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.imaging.header import Header
from dicom_node.imaging.routing import Route, Verdict
from dicom_node.ledger import audit, studies
from dicom_node.ledger.spool import Spool, Stored
from dicom_node.ledger.tables import Image, State, Study, now


def admit(
    session: Session,
    spool: Spool,
    header: Header,
    route: Route,
    file: Stored,
    quiet_period: float,
    **origin: Any,
) -> None:
    """File an image under its study, and reopen that. `origin` tells the audit log where it came from."""
    origin |= {"sop_instance_uid": header.sop_instance_uid, "sha256": file.sha256}
    closes_at = now() + timedelta(seconds=quiet_period)
    known = session.scalar(select(Study).where(Study.study_uid == header.study_uid))
    study = known or _new_study(session, header, route)

    twins = session.scalars(select(Image).where(Image.sop_instance_uid == header.sop_instance_uid)).all()
    known_pixels = {twin.pixel_sha256 for twin in twins if not twin.conflict}
    conflict = header.conflict(study.patient_id, study.patient_name, known_pixels)
    for twin in twins:
        if twin.sha256 == file.sha256 or (twin.study_id == study.id and not conflict and not twin.conflict):
            audit.record(session, "image.duplicate", study.study_uid, **origin)
            if file.path not in {each.path for each in twins}:
                spool.discard(file.path)
            if study.state == State.RECEIVING:  # A sender that starts over has not finished yet.
                study.closes_at = closes_at
            return

    session.add(
        Image(
            study_id=study.id,
            sop_instance_uid=header.sop_instance_uid,
            sha256=file.sha256,
            pixel_sha256=header.pixel_sha256,
            path=file.path,
            conflict=conflict,
        )
    )
    audit.record(session, "image.stored", study.study_uid, **origin)
    before = Route(cast(Verdict, study.route), study.route_reason)
    after = Route("hold", conflict) if conflict else before.joined_by(route)
    if not known or after != before:
        studies.set_route(session, study, *after)
    study.closes_at = closes_at
    if after.pipeline:
        studies.reopen(session, study)


def _new_study(session: Session, header: Header, route: Route) -> Study:
    study = Study(
        study_uid=header.study_uid,
        patient_id=header.patient_id,
        patient_name=header.patient_name,
        accession_number=header.accession_number,
        device=header.device,
        route=route.verdict,
        route_reason=route.reason,
        state=State.RECEIVING,
        closes_at=now(),
    )
    session.add(study)
    session.flush()
    return study
