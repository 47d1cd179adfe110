"""This module remembers which Patient IDs the hospital has merged, so that a former ID still finds her."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import String, bindparam, select
from sqlalchemy.orm import Session

from dicom_node.clinical.matching import Patient, issuer_fits, loose, same_id
from dicom_node.ledger.tables import Merge, Study

_KEYS = bindparam("keys", expanding=True, type_=String)
_SURVIVORS = select(Merge.surviving_key).where(Merge.former_key.in_(_KEYS))
_RELATED = select(Merge).where(Merge.surviving_key.in_(_KEYS) | Merge.surviving_key.in_(_SURVIVORS))


@dataclass(frozen=True)
class Merges:
    """These are all the merges that concern some Patient IDs."""

    rows: Sequence[Merge]
    patient_ids: set[str]
    """The IDs that were asked about are joined here by all that were merged with them."""

    def row_of(self, patient_id: str, *issuers: str) -> Merge | None:
        """Return the merge that ended an ID, unless it is unclear which of several issuers is meant."""
        fitting = [
            row
            for row in self.rows
            if same_id(row.former_id, patient_id)
            and issuer_fits(row.former_issuer, issuers)
            and (any(issuers) or not same_id(row.former_id, row.surviving_id))
        ]
        return fitting[0] if len(fitting) == 1 else None

    def survivor(self, patient_id: str, *issuers: str) -> Patient:
        """Return the patient whom an ID names now. `issuers` are the names of its one issuer."""
        issuer = next(filter(None, issuers), "")
        if not (row := self.row_of(patient_id, *issuers)):
            return Patient(patient_id, issuer)
        # What states no issuer gains none, and a merge within one issuer keeps the name that is in use.
        has_moved = issuer and not issuer_fits(row.surviving_issuer, [row.former_issuer])
        return Patient(row.surviving_id, row.surviving_issuer if has_moved else issuer)

    def are_one(self, patient: Patient, patient_id: str, *issuers: str) -> bool:
        """Tell whether two IDs name the same patient, once the merges are followed."""
        first = self.survivor(*patient)
        second = self.survivor(patient_id, *issuers)
        return same_id(first.id, second.id) and issuer_fits(first.issuer, [second.issuer, *issuers[1:]])

    def are_of_study(self, patient: Patient, study: Study) -> bool:
        """Tell whether an ID names a study's patient, once the merges are followed."""
        return self.are_one(patient, study.patient_id, study.identity.issuer, study.identity.universal_issuer)

    def into(self, patient: Patient) -> list[Merge]:
        """List the merges by which any ID has become this patient's."""
        return [row for row in self.rows if self.are_one(patient, row.surviving_id, row.surviving_issuer)]


def of(session: Session, patient_ids: Iterable[str]) -> Merges:
    """Look up the merges of these IDs, and of those that are equal but for case and leading zeros."""
    ids = set(patient_ids)
    rows = session.scalars(_RELATED, {"keys": list(set(map(loose, ids)))}).all()
    return Merges(rows, ids | {each for row in rows for each in (row.former_id, row.surviving_id)})


def record(session: Session, former: Patient, surviving: Patient, issued_at: datetime | None) -> None:
    """Add a merge, and lead the IDs that were merged into the former one on to the surviving one."""
    added = Merge(
        former_id=former.id, former_issuer=former.issuer, former_key=loose(former.id), issued_at=issued_at
    )
    for row in [*of(session, [former.id]).into(former), added]:
        row.surviving_id, row.surviving_issuer = surviving
        row.surviving_key = loose(surviving.id)
    session.add(added)
    session.flush()
