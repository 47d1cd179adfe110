"""Keeps clinical data that arrive apart from the images, before or after them."""

from collections.abc import Iterator, Mapping
from typing import Literal

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from dicom_node.clinical.records import Key, Record, combined, key
from dicom_node.errors import UserError
from dicom_node.ledger import audit
from dicom_node.ledger.studies import lifecycle
from dicom_node.ledger.tables import ClinicalRecord, Study
from models.findings import Clinical
from models.plugins import SPECS

PIPELINES_WITH_CLINICAL_DATA = [name for name, spec in SPECS.items() if spec.takes_clinical_data]
FEW = 20

Change = Literal["inputs", "histology"] | None


def record_of(session: Session, study: Study) -> Record:
    """All that is on file, with the histology. Models get `on_file`."""
    row = session.get(ClinicalRecord, _key(study)) if study.route in PIPELINES_WITH_CLINICAL_DATA else None
    return Record.model_validate_json(row.values) if row else Record()


def on_file(session: Session, study: Study) -> Clinical:
    return record_of(session, study).inputs


def enter(session: Session, records: Mapping[Key, Record], file_sha256: str, actor: str) -> tuple[int, int]:
    """Add to what is on file. Returns how many records changed, and how many studies get a new report."""
    known = {(row.accession_number, row.patient_id): row for row in _rows(session, list(records))}
    changes = {
        place: _store(session, known.get(place), place, each, merge=True) for place, each in records.items()
    }
    changed = {place for place, change in changes.items() if change}
    audit.record(
        session, "clinical.imported", actor=actor, sha256=file_sha256, rows=len(records), changed=len(changed)
    )
    reopened = 0
    routed = select(Study.id, Study.accession_number, Study.patient_id).where(
        Study.route.in_(PIPELINES_WITH_CLINICAL_DATA)
    )
    if len(changed) <= FEW:  # A laboratory posts single results all day, while intake waits for the ledger.
        alike = (Study.accession_number.icontains(number, autoescape=True) for number, _ in changed)
        routed = routed.where(or_(Study.accession_number.regexp_match("[^ -~]"), *alike))
    candidates = session.connection().execute(routed).all() if changed else ()
    for study_id, accession_number, patient_id in candidates:
        if (place := key(accession_number, patient_id)) in changed:
            reopened += _follow(session, session.get_one(Study, study_id), changes[place], actor, file_sha256)
    return len(changed), reopened


def correct(session: Session, study: Study, record: Record, actor: str) -> bool:
    """Replace what is on file for one study. Returns whether it gets a new report."""
    if study.route not in PIPELINES_WITH_CLINICAL_DATA:
        raise UserError(f"Study {study.id} is not a colposcopy, so it takes no clinical data.")
    change = _store(session, session.get(ClinicalRecord, _key(study)), _key(study), record, merge=False)
    return bool(change) and _follow(session, study, change, actor, None)


def _key(study: Study) -> Key:
    """Without both identifiers, a key would also fit other studies."""
    place = key(study.accession_number, study.patient_id)
    return place if all(place) else (study.study_uid, "")


def _rows(session: Session, places: list[Key]) -> Iterator[ClinicalRecord]:
    for start in range(0, len(places), 1000):
        numbers = [accession_number for accession_number, _ in places[start : start + 1000]]
        yield from session.scalars(select(ClinicalRecord).where(ClinicalRecord.accession_number.in_(numbers)))


def _store(session: Session, row: ClinicalRecord | None, place: Key, record: Record, merge: bool) -> Change:
    row = row or ClinicalRecord(accession_number=place[0], patient_id=place[1], values="{}")
    before = Record.model_validate_json(row.values)
    after = combined(before, record) if merge else record
    if after == before:
        return None
    row.values = after.model_dump_json(exclude_none=True)
    session.add(row)
    return "histology" if after.inputs == before.inputs else "inputs"


def _follow(session: Session, study: Study, change: Change, actor: str, sha256: str | None) -> bool:
    audit.record(session, "clinical.changed", study.study_uid, actor, changed=change, sha256=sha256)
    return change == "inputs" and not lifecycle.obstacle(session, study) and lifecycle.reopen(session, study)
