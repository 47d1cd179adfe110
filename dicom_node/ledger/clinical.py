"""Keeps clinical data that arrive apart from the images, before or after them."""

from collections.abc import Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.imaging.clinical import Key, combined, key
from dicom_node.ledger import audit, studies
from dicom_node.ledger.tables import ClinicalRecord, Study
from models.findings import Clinical

PIPELINE = "colposcopy"


def on_file(session: Session, study: Study) -> Clinical:
    record = session.get(ClinicalRecord, key(study.accession_number, study.patient_id))
    return Clinical.model_validate_json(record.values) if record and study.route == PIPELINE else Clinical()


def enter(session: Session, records: Mapping[Key, Clinical], file_sha256: str, actor: str) -> tuple[int, int]:
    """Returns how many records changed, and how many studies get a new report for that."""
    known = {
        (each.accession_number, each.patient_id): each for each in session.scalars(select(ClinicalRecord))
    }
    changed = set()
    for (accession_number, patient_id), clinical in records.items():
        record = known.get((accession_number, patient_id))
        record = record or ClinicalRecord(
            accession_number=accession_number, patient_id=patient_id, values="{}"
        )
        before = Clinical.model_validate_json(record.values)
        if (after := combined(before, clinical)) != before:
            record.values = after.model_dump_json(exclude_none=True)
            session.add(record)
            changed.add((accession_number, patient_id))
    audit.record(
        session, "clinical.imported", actor=actor, sha256=file_sha256, rows=len(records), changed=len(changed)
    )
    routed = session.scalars(select(Study).where(Study.route == PIPELINE))
    affected = [study for study in routed if key(study.accession_number, study.patient_id) in changed]
    for study in affected:
        audit.record(session, "clinical.changed", study.study_uid, actor, sha256=file_sha256)
        studies.reopen(session, study)
    return len(changed), len(affected)
