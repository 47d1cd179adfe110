"""This module decides which of a laboratory's results belong to which colposcopy.

The node and `scopenode analyze` share it. A result that may be another woman's is never used.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any, Literal, NamedTuple, get_args

from dicom_node.clinical.records import Record
from dicom_node.clinical.spreadsheet import identifier
from dicom_node.clinical.vocabulary import CYTOLOGY
from dicom_node.settings.laboratory import Histology

Status = Literal["preliminary", "final", "corrected", "cancelled"]
"""The values stand in the order in which a laboratory issues them."""
ISSUER_SEPARATOR = "\\"
"""No DICOM value can hold this character."""


class Patient(NamedTuple):
    """A patient is named by an ID and its issuer, which is empty where none is stated."""

    id: str
    issuer: str = ""


@dataclass(frozen=True)
class LaboratoryResult:
    """A laboratory result holds the values of one sample of one patient."""

    patient: Patient
    record: Record
    sampled_on: date | None = None
    accession_number: str = ""
    """It may be the colposcopy's or the laboratory's own."""
    status: Status | None = None
    result_id: str = ""
    """A correction or cancellation finds the result by this ID, which no other result may have."""
    issued_at: datetime | None = None
    """The laboratory issued this version of the result at this time, in UTC without a zone."""
    withdrawn: frozenset[str] = field(default=frozenset(), compare=False)
    """These values of the sample were cancelled, while its others stand."""


class FiledResult(NamedTuple):
    """A filed result has the time of its entry, and the limits in days that the settings gave it."""

    result: LaboratoryResult
    entered_at: datetime
    sample_days: int
    histology_days: int


@dataclass(frozen=True)
class Examination:
    """An examination holds what matching needs to know of a study."""

    study_uid: str
    patient_id: str
    issuers: frozenset[str]
    """These are the local and the universal name of its one issuer, where it states them."""
    accession_number: str
    day: date | None
    is_colposcopy: bool = True
    former_accession_numbers: frozenset[str] = frozenset()


class Match(NamedTuple):
    """A match says whether a result belongs to a colposcopy and, if not, why."""

    state: Literal["matched", "nearly", "waiting"]
    reason: str = ""


def loose(written: str) -> str:
    """Return an ID without what spreadsheets change, by which near matches are found too."""
    with suppress(ValueError):
        return identifier(written)
    return written


def qualified_id(patient_id: str, issuer: str) -> str:
    """Return the loose Patient ID, joined with its issuer if one is stated."""
    return f"{loose(patient_id)}{ISSUER_SEPARATOR}{issuer.casefold()}" if issuer else loose(patient_id)


def same_id(first: str, second: str) -> bool:
    """Tell whether two IDs are equal in all but case. Leading zeros count."""
    return first.casefold() == second.casefold()


def issuer_fits(issuer: str, issuers: Iterable[str]) -> bool:
    """Tell whether an issuer is among the names of another, or either is not stated."""
    names = {each.casefold() for each in issuers if each}
    return not issuer or not names or issuer.casefold() in names


class Matcher:
    """A matcher pairs results with colposcopies.

    For any patient, it must be given all results and studies whose Patient IDs are loosely equal to hers.
    """

    def __init__(self, results: Iterable[FiledResult], examinations: Iterable[Examination]) -> None:
        self._results = defaultdict(list)
        self._examinations = defaultdict(list)
        self._accession_numbers = set()
        for filed in results:
            self._results[loose(filed.result.patient.id)].append(filed)
        for examination in examinations:
            self._examinations[loose(examination.patient_id)].append(examination)
            if examination.is_colposcopy and examination.accession_number:
                self._accession_numbers.add(loose(examination.accession_number))

    def record_of(self, examination: Examination) -> Record:
        """Return a colposcopy's values: the latest sample's for each test, and the worst histology.

        Results with its own accession number come before all others, and the last one entered stands.
        """
        own = []
        dated = []
        for filed in self._results.get(loose(examination.patient_id), []):
            if self._has_number(filed, examination):
                own.append(filed)
            elif not self._doubt(filed, examination):
                dated.append(filed)
        values: dict[str, Any] = {}
        histologies = []
        for filed in sorted(dated, key=lambda each: (_day(each), each.entered_at, _concern(each))):
            values |= self._values_in_time(filed, examination)
            if histology := values.pop("histology", None):
                histologies.append(histology)
        if histologies:
            values["histology"] = max(histologies, key=get_args(Histology).index)
        for filed in sorted(own, key=lambda each: (each.entered_at, _day(each), _concern(each))):
            values |= filed.result.record.stated
        return Record(**values)

    def match(self, filed: FiledResult) -> Match:
        """Say whether a result belongs to any colposcopy."""
        result = filed.result
        match = Match("waiting", "no colposcopy of this patient has arrived")
        if result.accession_number and loose(result.accession_number) in self._accession_numbers:
            match = Match("nearly", "a colposcopy has this accession number, but another Patient ID")
        for examination in self._examinations.get(loose(result.patient.id), []):
            if not examination.is_colposcopy:
                continue
            if self._has_number(filed, examination):
                return Match("matched")
            if doubt := self._doubt(filed, examination):
                match = Match("nearly", doubt)
            elif self._values_in_time(filed, examination):
                return Match("matched")
            elif not result.sampled_on:
                match = Match("nearly", "it has neither her colposcopy's accession number nor a sample date")
            elif not examination.day:
                match = Match("nearly", "her colposcopy has no Study Date")
            else:
                days = (result.sampled_on - examination.day).days
                when = f"{abs(days)} days {'after' if days > 0 else 'before'}"
                match = Match("nearly", f"the sample was taken {when} her colposcopy")
        return match

    def _namesakes(self, filed: FiledResult) -> list[Examination]:
        """List the studies whose Patient ID and issuer could be those of a result."""
        patient = filed.result.patient
        alike = self._examinations.get(loose(patient.id), [])
        return [each for each in alike if issuer_fits(patient.issuer, each.issuers)]

    def _numbered(self, filed: FiledResult) -> list[Examination]:
        """List the patient's studies that have a result's accession number, or else once had it."""
        if not (number := loose(filed.result.accession_number)):
            return []
        namesakes = self._namesakes(filed)
        numbered = [each for each in namesakes if loose(each.accession_number) == number]
        numbered = numbered or [each for each in namesakes if number in each.former_accession_numbers]
        return [each for each in numbered if same_id(each.patient_id, filed.result.patient.id)] or numbered

    def _has_number(self, filed: FiledResult, examination: Examination) -> bool:
        """Tell whether a result names the study. Two IDs agree then, so leading zeros need not."""
        numbered = self._numbered(filed)
        return examination in numbered and not _has_two_issuers(numbered)

    def _doubt(self, filed: FiledResult, examination: Examination) -> str | None:
        """Say why a result may be another woman's, if it may."""
        patient = filed.result.patient
        if not issuer_fits(patient.issuer, examination.issuers):
            return "a colposcopy has this Patient ID under another issuer"
        if not same_id(patient.id, examination.patient_id):
            return "a colposcopy's Patient ID differs only in leading zeros"
        if patient.issuer and examination.issuers:
            return None
        alike = self._examinations[loose(patient.id)]
        results = self._results[loose(patient.id)]
        issuers = {
            each.result.patient.issuer for each in results if same_id(each.result.patient.id, patient.id)
        }
        equal = [each for each in alike if same_id(each.patient_id, patient.id)]
        has_other_issuer = not all(issuer_fits(issuer, each.issuers) for issuer in issuers for each in equal)
        if has_other_issuer or _has_two_issuers(equal) or (patient.issuer and len(issuers - {""}) > 1):
            return "this Patient ID is known under several issuers"
        # A spreadsheet that kept the zeros of the longer ID has dropped none from this one.
        kept = {each.result.patient.id.casefold() for each in results if each.entered_at == filed.entered_at}
        longer = {each.patient_id.casefold() for each in alike if len(each.patient_id) > len(patient.id)}
        if longer - kept and not filed.result.result_id:
            return "another patient has this ID with leading zeros, which a spreadsheet may have dropped"
        return None

    def _values_in_time(self, filed: FiledResult, examination: Examination) -> dict[str, Any]:
        """Return the values that count by their date. Tests precede a colposcopy, and a biopsy follows it."""
        sampled_on = filed.result.sampled_on
        if not sampled_on or not examination.day:
            return {}
        days_after = (sampled_on - examination.day).days
        values = filed.result.record.stated
        histology = values.pop("histology", None)
        if not -filed.sample_days <= days_after <= 0:
            values = {}
        if histology and 0 <= days_after <= filed.histology_days and not self._numbered(filed):
            hers = [
                each for each in self._namesakes(filed) if same_id(each.patient_id, examination.patient_id)
            ]
            days = [each.day for each in hers if each.is_colposcopy and each.day]
            if not any(examination.day < day <= sampled_on for day in days):
                values["histology"] = histology
        return values


def _has_two_issuers(examinations: Sequence[Examination]) -> bool:
    stated = [each.issuers for each in examinations if each.issuers]
    return bool(stated) and not frozenset.intersection(*stated)


def _day(filed: FiledResult) -> date:
    return filed.result.sampled_on or date.min


def _concern(filed: FiledResult) -> tuple[int, bool, int]:
    """Rank results that came together for one day, so that the most worrying stands."""
    record = filed.result.record
    histology = [None, *get_args(Histology)].index(record.histology)
    return histology, record.hpv == "positive", [None, *CYTOLOGY.patterns].index(record.cytology)
