"""This module keeps clinical data that arrive apart from the images, before or after them.

Results are filed under their patient, and matched whenever a study's values are read. So they follow a
correction of the study, and the order of arrival does not matter.
"""

import json
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, cast

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session, selectinload

from dicom_node.clinical.exports import Export, Sample, revised, sample_of
from dicom_node.clinical.matching import (
    Examination,
    FiledResult,
    LaboratoryResult,
    Match,
    Matcher,
    Patient,
    Status,
    issuer_fits,
    loose,
    same_id,
)
from dicom_node.clinical.records import FIELDS, Record
from dicom_node.errors import UserError
from dicom_node.imaging.headers import written_date
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import lifecycle, merges
from dicom_node.ledger.studies.merges import Merges
from dicom_node.ledger.tables import ClinicalRecord, Study, StudyIdentity, now
from dicom_node.results import patient_study
from dicom_node.settings.laboratory import Laboratory
from models.findings import Clinical
from models.plugins import SPECS

PIPELINES_WITH_CLINICAL_DATA = [name for name, spec in SPECS.items() if spec.takes_clinical_data]
PATIENTS_PER_STEP = 100
TRANSACTION_SECONDS = 0.2
"""An import commits after the step in which its transaction reaches this age."""
PAUSE_SECONDS = 0.11
"""An import then leaves the lock alone, for longer than a writer that waits for SQLite sleeps."""
MAX_PADDED_LENGTH = 20
"""Studies are looked for under an ID with leading zeros up to this length."""


@dataclass
class Import:
    """An import sums up what storing an export did."""

    changed: int = 0
    reopened: int = 0
    """So many studies get a new report."""
    matches: dict[Sample, Match] = field(default_factory=dict)


def record_of(session: Session, study: Study) -> Record:
    """Return all that is on file for a study, with the histology. Models get `on_file`."""
    if study.route not in PIPELINES_WITH_CLINICAL_DATA:
        return Record()
    return _with_entries(_laboratory_record(session, study), _entries(session, study))


def on_file(session: Session, study: Study) -> Clinical:
    """Return the values on file that a model may read."""
    return record_of(session, study).inputs


def enter_result(session: Session, result: LaboratoryResult, laboratory: Laboratory, actor: str) -> bool:
    """Enter, correct or cancel the result with this `result_id`, and tell whether that changed anything.

    A repeat changes nothing, nor does a version that comes after a later one. A correction may name
    another patient. Studies whose inputs change get a new report.
    """
    is_placed = result.sampled_on or result.accession_number or result.status == "cancelled"
    if not (result.result_id and result.patient.id and is_placed):
        raise UserError("A result needs its own ID, a Patient ID, and a sample date or an accession number.")
    patient = Patient(result.patient.id, result.patient.issuer or laboratory.issuer)
    result = replace(result, patient=patient, status=result.status or "final")
    row = session.scalar(select(ClinicalRecord).filter_by(result_id=result.result_id))
    with following(session, [patient.id, row.patient_id if row else patient.id], actor):
        is_changed = _store(session, row, result, laboratory, now())
    if is_changed:
        audit.record(session, "clinical.imported", actor=actor, rows=1, changed=1, status=result.status)
    return is_changed


def move_patient(session: Session, former: Patient, surviving: Patient, actor: str) -> int:
    """Move a patient's records to the ID that survives a merge, and return how many there were.

    Call it after the merge is recorded or her studies have got that ID, in the same transaction.
    """
    identities = session.scalars(select(StudyIdentity).filter_by(patient_id=former.id)).all()
    own = [each for each in identities if issuer_fits(former.issuer, [each.issuer, each.universal_issuer])]
    numbers = {loose(each.accession_number) for each in own} - {""}
    is_id_shared = len(own) < len(identities)

    def is_hers(row: ClinicalRecord) -> bool:
        if not issuer_fits(former.issuer, [row.issuer]):
            return False
        is_named = same_id(row.patient_id, former.id) and (bool(row.issuer) or not is_id_shared)
        return is_named or loose(row.accession_number) in numbers

    alike = session.scalars(select(ClinicalRecord).filter_by(patient_key=loose(former.id)))
    rows = [row for row in alike if is_hers(row) and (row.patient_id, row.issuer) != surviving]
    with following(session, [former.id, surviving.id], actor):
        for row in rows:
            row.patient_id, row.issuer = surviving
            row.patient_key = loose(surviving.id)
    if rows:
        audit.record(session, "clinical.moved", actor=actor, rows=len(rows))
    return len(rows)


def import_export(ledger: Ledger, export: Export, sha256: str, actor: str) -> Import:
    """Store an export in short transactions, so that intake goes on. A repeat finishes one that stopped."""
    by_patient = defaultdict(list)
    for result in export.results:
        by_patient[loose(result.patient.id)].append(result)
    waiting = list(by_patient.values())
    outcome = Import()
    entered_at = now()
    while waiting:
        stored: list[LaboratoryResult] = []
        changed = 0
        with ledger.write() as session:
            deadline = time.monotonic() + TRANSACTION_SECONDS
            while waiting and (not stored or time.monotonic() < deadline):
                results = [result for own in waiting[:PATIENTS_PER_STEP] for result in own]
                del waiting[:PATIENTS_PER_STEP]
                with following(session, [each.patient.id for each in results], actor, sha256) as reopened:
                    changed += _store_all(session, results, ledger.settings.laboratory, entered_at)
                outcome.reopened += len(reopened)
                stored += results
            audit.record(
                session, "clinical.imported", actor=actor, sha256=sha256, rows=len(stored), changed=changed
            )
        outcome.changed += changed
        pause_ends = time.monotonic() + PAUSE_SECONDS
        with ledger.read() as session:
            patient_ids = list(dict.fromkeys(each.patient.id for each in stored))
            for row, match in _matches(session, patient_ids):
                outcome.matches[sample_of(_result(row))] = match
        if waiting:
            time.sleep(max(0, pause_ends - time.monotonic()))
    return outcome


def correct(session: Session, study: Study, record: Record, actor: str, shown: Record | None = None) -> bool:
    """Save a person's values for one study, and tell whether it gets a new report.

    Only those that differ from `shown`, which the person saw, are saved. Without it, that is what is on file.
    """
    if study.route not in PIPELINES_WITH_CLINICAL_DATA:
        raise UserError(f"Study {study.id} is not a colposcopy, so it takes no clinical data.")
    before = record_of(session, study)
    shown = shown or before
    changes: dict[str, Any] = {
        name: getattr(record, name) for name in FIELDS if getattr(record, name) != getattr(shown, name)
    }
    if "hpv" in changes or record.hpv_genotypes not in ((), shown.hpv_genotypes):
        changes["hpv_genotypes"] = record.hpv_genotypes
    if not changes:
        return False
    row = _entries(session, study) or ClinicalRecord(
        patient_id=study.patient_id,
        issuer=study.identity.values.stated_issuer,
        patient_key=loose(study.patient_id),
        study_uid=study.study_uid,
        values="{}",
    )
    row.values = json.dumps(json.loads(row.values) | changes)
    row.entered_at = now()
    session.add(row)
    return _follow(session, study, before, record_of(session, study), actor, None)


def waiting_records(session: Session, patient_id: str = "") -> Iterator[tuple[ClinicalRecord, Match]]:
    """Yield the results that belong to no colposcopy, of all patients or of one, each with the reason."""
    patients = select(ClinicalRecord.patient_id).filter_by(study_uid="").order_by(ClinicalRecord.id.desc())
    if patient_id:
        patients = patients.filter_by(patient_key=loose(patient_id))
    for row, match in _matches(session, session.scalars(patients).all()):
        if match.state != "matched":
            yield row, match


def remove_waiting(ledger: Ledger, ids: Sequence[int], actor: str) -> int:
    """Remove those of these records that still belong to no colposcopy, and return how many there were."""
    removed = 0
    step = 5 * PATIENTS_PER_STEP
    for start in range(0, len(ids), step):
        if start:
            time.sleep(PAUSE_SECONDS)
        named = set(ids[start : start + step])
        with ledger.write() as session:
            patients = select(ClinicalRecord.patient_id).where(ClinicalRecord.id.in_(named))
            patient_ids = session.scalars(patients).all()
            matches = _matches(session, patient_ids)
            waiting = named & {row.id for row, match in matches if match.state != "matched"}
            if waiting:
                # One of them may be all that put another's patient in doubt.
                with following(session, patient_ids, actor):
                    session.execute(delete(ClinicalRecord).where(ClinicalRecord.id.in_(waiting)))
                audit.record(session, "clinical.removed", actor=actor, rows=len(waiting))
        removed += len(waiting)
    return removed


def studies_like(session: Session, patient_ids: Iterable[str]) -> Sequence[Study]:
    """List the studies whose Patient ID is one of these, but for case and leading zeros."""
    return _studies(session, Study.patient_id.in_(_spellings(patient_ids)))


def _studies(session: Session, condition: ColumnElement[bool]) -> Sequence[Study]:
    return session.scalars(select(Study).where(condition).options(selectinload(Study.identities))).all()


def _spellings(ids: Iterable[str]) -> list[str]:
    """List the ways in which a study may write these IDs, so that an index can find them."""
    spellings = set()
    for written in ids:
        key = loose(written)
        spellings.add(written)
        for stem in {written.lstrip("0"), key, key.upper(), key.title()} - {""}:
            # Only an ID that starts with a digit has zeros that a spreadsheet drops.
            longest = MAX_PADDED_LENGTH if stem[0].isdecimal() else 0
            spellings.update(stem.zfill(length) for length in range(len(stem), max(longest, len(stem)) + 1))
    return list(spellings)


def _examination(study: Study, merged: Merges) -> Examination:
    identity = study.identity
    former = {loose(each.accession_number) for each in study.identities if each.status == "former"}
    is_colposcopy = study.route in PIPELINES_WITH_CLINICAL_DATA
    day = (
        written_date(patient_study.as_dataset(identity.patient_study), "StudyDate") if is_colposcopy else None
    )
    issuers = frozenset({identity.issuer, identity.universal_issuer} - {""})
    patient = merged.survivor(study.patient_id, identity.issuer, identity.universal_issuer)
    if not issuer_fits(patient.issuer, issuers):
        issuers = frozenset({patient.issuer})
    return Examination(
        study.study_uid,
        patient.id,
        issuers,
        study.accession_number,
        day,
        is_colposcopy,
        frozenset(former),
    )


def _rows(session: Session, patient_ids: Iterable[str]) -> list[ClinicalRecord]:
    """List the laboratory's results for these patients, and for those with loosely equal IDs."""
    keys = set(map(loose, patient_ids))
    # The other conditions are left to Python, since SQLite might prefer their indices.
    rows = session.scalars(select(ClinicalRecord).where(ClinicalRecord.patient_key.in_(keys)))
    return sorted((row for row in rows if not row.study_uid), key=lambda row: row.id)


def _result(row: ClinicalRecord) -> LaboratoryResult:
    return LaboratoryResult(
        Patient(row.patient_id, row.issuer),
        Record.model_validate_json(row.values),
        row.sampled_on,
        row.accession_number,
        cast(Status | None, row.status),
        row.result_id,
        row.issued_at,
    )


def _filed(session: Session, merged: Merges) -> dict[ClinicalRecord, FiledResult]:
    """Return some patients' standing results. One under a former ID counts as the surviving patient's."""
    filed = {}
    for row in _rows(session, merged.patient_ids):
        if row.status != "cancelled":
            result = _result(row)
            if merged.rows:
                result = replace(result, patient=merged.survivor(*result.patient))
            filed[row] = FiledResult(result, row.entered_at, row.sample_days, row.histology_days)
    return filed


def _laboratory_record(session: Session, study: Study) -> Record:
    merged = merges.of(session, [study.patient_id])
    if not (filed := _filed(session, merged)):
        return Record()
    studies = {study, *studies_like(session, merged.patient_ids)}
    examinations = {each: _examination(each, merged) for each in studies}
    return Matcher(filed.values(), examinations.values()).record_of(examinations[study])


def _matches(session: Session, patient_ids: Sequence[str]) -> Iterator[tuple[ClinicalRecord, Match]]:
    """Yield each result of these patients, with how it matches."""
    keys = list(dict.fromkeys(map(loose, patient_ids)))
    for start in range(0, len(keys), PATIENTS_PER_STEP):
        step = set(keys[start : start + PATIENTS_PER_STEP])
        merged = merges.of(session, step)
        filed = _filed(session, merged)
        studies = set(studies_like(session, {row.patient_id for row in filed} | (merged.patient_ids - step)))
        numbers = list({row.accession_number for row in filed} - {""})
        for first in range(0, len(numbers), PATIENTS_PER_STEP):
            spellings = _spellings(numbers[first : first + PATIENTS_PER_STEP])
            studies.update(_studies(session, Study.accession_number.in_(spellings)))
        examinations = [_examination(study, merged) for study in sorted(studies, key=lambda study: study.id)]
        matcher = Matcher(filed.values(), examinations)
        yield from ((row, matcher.match(result)) for row, result in filed.items() if row.patient_key in step)


def _entries(session: Session, study: Study) -> ClinicalRecord | None:
    """Return what people entered for a study, unless it has since turned out to be another patient's."""
    issuers = [study.identity.issuer, study.identity.universal_issuer]
    for row in session.scalars(select(ClinicalRecord).filter_by(study_uid=study.study_uid)):
        if row.patient_id in ("", study.patient_id) and issuer_fits(row.issuer, issuers):
            return row
        merged = merges.of(session, [study.patient_id])
        if merged.rows and merged.are_of_study(Patient(row.patient_id, row.issuer), study):
            return row
    return None


def _with_entries(laboratory: Record, entries: ClinicalRecord | None) -> Record:
    return Record(**laboratory.stated | json.loads(entries.values)) if entries else laboratory


def _store_all(
    session: Session, results: Sequence[LaboratoryResult], laboratory: Laboratory, entered_at: datetime
) -> int:
    rows = _rows(session, [each.patient.id for each in results])
    known = {sample_of(_result(row)): row for row in rows if not row.result_id}
    return sum(_store(session, known.get(sample_of(each)), each, laboratory, entered_at) for each in results)


def _store(
    session: Session,
    row: ClinicalRecord | None,
    result: LaboratoryResult,
    laboratory: Laboratory,
    entered_at: datetime,
) -> bool:
    """Add a result or revise its row, and tell whether it is new or changed."""
    before = _result(row) if row else None
    after = revised(before or result, result)
    row = row or ClinicalRecord()
    row.sample_days = laboratory.sample_days
    row.histology_days = laboratory.histology_days
    if after == before:
        return False
    row.patient_id, row.issuer = after.patient
    row.patient_key = loose(after.patient.id)
    row.accession_number = after.accession_number
    row.sampled_on = after.sampled_on
    row.result_id = after.result_id
    row.status = after.status
    row.issued_at = after.issued_at
    row.values = json.dumps(after.record.stated)
    row.entered_at = entered_at
    session.add(row)
    return True


@contextmanager
def following(
    session: Session, patient_ids: Collection[str], actor: str, sha256: str | None = None
) -> Iterator[list[Study]]:
    """Let these patients' studies follow what the block does to their results, and list those reopened."""
    studies = studies_like(session, merges.of(session, patient_ids).patient_ids)
    colposcopies = [study for study in studies if study.route in PIPELINES_WITH_CLINICAL_DATA]

    def laboratory_records() -> Mapping[Study, Record]:
        if not colposcopies:
            return {}
        merged = merges.of(session, [study.patient_id for study in colposcopies])
        examinations = {study: _examination(study, merged) for study in studies}
        matcher = Matcher(_filed(session, merged).values(), examinations.values())
        return {study: matcher.record_of(examinations[study]) for study in colposcopies}

    earlier = laboratory_records()
    before = {study: _with_entries(earlier[study], _entries(session, study)) for study in colposcopies}
    reopened: list[Study] = []
    yield reopened
    session.flush()
    for study, later in laboratory_records().items():
        if entries := _entries(session, study):
            # A person's entry stands until the laboratory says something new of the same test.
            news = {
                name for name in FIELDS if getattr(later, name) not in (None, getattr(earlier[study], name))
            }
            entered = json.loads(entries.values).items()
            kept = {name: value for name, value in entered if name.removesuffix("_genotypes") not in news}
            entries.values = json.dumps(kept)
        if _follow(session, study, before[study], _with_entries(later, entries), actor, sha256):
            reopened.append(study)


def _follow(
    session: Session, study: Study, before: Record, after: Record, actor: str, sha256: str | None
) -> bool:
    """Audit a change of a study's values, and reopen it if the models' inputs changed."""
    if after == before:
        return False
    change = "histology" if after.histology != before.histology else "genotypes"
    if after.inputs != before.inputs:
        change = "inputs"
    audit.record(session, "clinical.changed", study.study_uid, actor, changed=change, sha256=sha256)
    return change == "inputs" and not lifecycle.obstacle(session, study) and lifecycle.reopen(session, study)
