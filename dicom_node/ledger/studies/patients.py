"""This module applies the hospital's corrections and merges of patients to their studies.

The rules are those for images. A change that may name another person is only announced: the study is held
until its PACS or a person confirms it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.clinical.matching import Patient, issuer_fits, loose, same_id
from dicom_node.errors import UserError
from dicom_node.imaging.identity import Identity
from dicom_node.ledger import audit
from dicom_node.ledger.studies import clinical, identity, lifecycle, merges, orders
from dicom_node.ledger.tables import ClinicalRecord, Study, StudyIdentity

_ANNOUNCED = select(Study).join(StudyIdentity).where(StudyIdentity.announced)


@dataclass(frozen=True)
class PatientUpdate:
    """A patient update is what one message says of one patient."""

    patient: Patient
    demographics: Mapping[str, str]
    """It holds those of name, birth date and sex that are stated. An empty value deletes one."""
    issued_at: datetime | None


def update(session: Session, change: PatientUpdate, own_issuer: str, actor: str) -> bool:
    """Correct a patient in her studies, and tell whether any changed. An overtaken message changes none.

    `own_issuer` is taken to be the issuer of a study that states none.
    """
    is_changed = False
    for study in _studies_of(session, change.patient, own_issuer):
        if _is_overtaken(change.issued_at, study.patient_updated_at):
            continue
        study.patient_updated_at = change.issued_at or study.patient_updated_at
        is_changed |= _follow(session, study, _with_demographics(_latest(study), change), actor)
    return is_changed


def merge(session: Session, former: Patient, change: PatientUpdate, own_issuer: str, actor: str) -> bool:
    """Merge a former ID into that of `change`, and tell whether that changed anything."""
    merged = merges.of(session, [former.id, change.patient.id])
    if same_id(former.id, change.patient.id) and issuer_fits(former.issuer, [change.patient.issuer]):
        raise UserError("it merges a Patient ID into itself")
    if merged.row_of(*former):
        if not merged.are_one(former, *change.patient):
            raise UserError("the former Patient ID was merged into another patient before")
        return False
    if merged.are_one(former, *change.patient) and (opposite := merged.row_of(*change.patient)):
        if _is_overtaken(change.issued_at, opposite.issued_at):
            return False
        session.delete(opposite)
        session.flush()
        merged = merges.of(session, [former.id, change.patient.id])
    elif not merged.rows and not any(_is_known(session, each) for each in (former, change.patient)):
        return False

    surviving = merged.survivor(*change.patient)
    for study in _studies_of(session, former, own_issuer):
        values = replace(_with_demographics(_latest(study), change), patient_id=surviving.id)
        if values.stated_issuer and not issuer_fits(
            surviving.issuer, [values.issuer, values.universal_issuer]
        ):
            values = replace(values, issuer=surviving.issuer, universal_issuer="")
        _follow(session, study, values, actor)
    with clinical.following(session, [former.id, surviving.id], actor):
        merges.record(session, former, surviving, change.issued_at)
    clinical.move_patient(session, former, surviving, actor)
    audit.record(session, "patient.merged", actor=actor)
    update(session, change, own_issuer, actor)
    return True


def awaiting_merge(session: Session) -> list[Study]:
    """List the studies for which another Patient ID is announced."""
    return list(session.scalars(_ANNOUNCED.where(StudyIdentity.patient_id != Study.patient_id)))


def confirm_merge(session: Session, study: Study, patient_ids: set[str], actor: str) -> None:
    """Adopt a study's announced identity if its ID is the only one under which the PACS has the study."""
    if study.announced and patient_ids == {study.announced.patient_id}:
        identity.adopt_announced(session, study, actor)
        _reopen(session, study, actor)


def _is_overtaken(issued_at: datetime | None, last_issued_at: datetime | None) -> bool:
    return bool(issued_at and last_issued_at and issued_at < last_issued_at)


def _is_known(session: Session, patient: Patient) -> bool:
    results = select(ClinicalRecord.id).filter_by(patient_key=loose(patient.id)).limit(1)
    return bool(
        clinical.studies_like(session, [patient.id])
        or session.scalar(results)
        or orders.any_for(session, patient.id)
    )


def _latest(study: Study) -> Identity:
    """Return what the hospital has last said of a study's patient."""
    return (study.announced or study.identity).values


def _studies_of(session: Session, patient: Patient, own_issuer: str) -> list[Study]:
    """List the studies that have a patient's ID, or for which it is announced."""
    hers = {}
    announced = _ANNOUNCED.where(StudyIdentity.patient_id == patient.id)
    for study in [*clinical.studies_like(session, [patient.id]), *session.scalars(announced)]:
        values = _latest(study)
        issuers = {values.issuer, values.universal_issuer} - {""} or {own_issuer} - {""}
        if same_id(values.patient_id, patient.id) and issuer_fits(patient.issuer, issuers):
            hers[study] = issuers
    stated = [issuers for issuers in hers.values() if issuers]
    if not patient.issuer and stated and not set.intersection(*stated):
        raise UserError("the Patient ID is known under several issuers, and the message names none")
    return list(hers)


def _with_demographics(values: Identity, change: PatientUpdate) -> Identity:
    stated = dict(change.demographics)
    if "name" in stated and _is_same_name(values.name, stated["name"]):
        del stated["name"]
    return replace(values, **stated)


def _is_same_name(known: str, stated: str) -> bool:
    """Tell whether two names agree but for a middle name or title that one lacks, as worklists drop them."""
    new = stated.casefold().split("^")
    for group in known.casefold().split("="):
        old = group.split("^")
        others = zip(old[2:], new[2:], strict=False)
        if [*old, ""][:2] == [*new, ""][:2] and all(a == b or not (a and b) for a, b in others):
            return True
    return False


def _follow(session: Session, study: Study, values: Identity, actor: str) -> bool:
    """Adopt or announce an identity, and tell whether it is news."""
    if not values.differences(_latest(study)):
        return False
    identity.follow_hospital(session, study, values, actor)
    _reopen(session, study, actor)
    return True


def _reopen(session: Session, study: Study, actor: str) -> None:
    if not lifecycle.has_ended(study):
        lifecycle.reopen(session, study, actor)
