"""This module reads a colposcopy's clinical data from its headers and from a laboratory's export."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydicom import Dataset

from dicom_node.clinical import vocabulary
from dicom_node.clinical.alerts import ALARMING_CYTOLOGY
from dicom_node.clinical.spreadsheet import identifier, read_table, refuse
from dicom_node.errors import UserError
from dicom_node.imaging.headers import items, text, written_date
from models.findings import Clinical

Histology = Literal["normal", "LSIL", "HSIL"]
"""HSIL stands for HSIL or worse."""
HISTOLOGY = vocabulary.Spellings[Histology](
    "normal, LSIL or HSIL (which includes cancer)",
    {
        "normal": r"normal|benign|neg(ative)?|no (cin|dysplasia)|(chronic )?cervicitis",
        "LSIL": r"(lsil ?)?cin ?(1|i)|lsil",
        "HSIL": r"(hsil ?)?cin ?(2|3|ii|iii|2/3|2 3|ii/iii|ii iii)\+?|hsil\+?|hsil or worse|cis|ais|scc"
        r"|(invasive )?(cancer|(squamous cell |adeno)?carcinoma)( in situ)?",
    },
    unknown=f"{vocabulary.MISSING}|no biopsy|inadequate|insufficient",
)

PARSERS: dict[str, Callable[[str], Any]] = {
    "hpv": vocabulary.HPV,
    "cytology": vocabulary.CYTOLOGY,
    "zone": vocabulary.ZONE,
    "histology": HISTOLOGY,
}
CONCEPTS = {
    "hpv": r"hpv|papilloma",
    "cytology": r"cytolog|\bpap\b|smear|\btct\b",
    "zone": r"transformation zone|\btz\b",
}
"""These patterns recognise each result by the concept name of an Acquisition Context item."""
CURRENT_RESULT = r"(?!.*(date|vaccin|previous|prior|history))"
"""This lookahead rules out headings and concepts such as "Previous cytology" and "HPV vaccination"."""
HEADINGS = {
    "accession number": ["accessionnumber", "accessionno", "accessionnr", "accession", "accno"],
    "patient ID": ["patientid", "patid", "pid", "mrn", "patientnumber", "patientno"],
    "histology": [
        "(histology|histo|biopsy)(result|diagnosis)?",
        f"{CURRENT_RESULT}(?!.*(no|nr|number|id)$).*histo.*",
    ],
    "hpv": ["(hr)?hpv(result|status|test)?", f"{CURRENT_RESULT}.*(hpv|papilloma).*"],
    "cytology": ["(cytology|pap)(result)?", f"{CURRENT_RESULT}.*([cz]yto|pap|smear|bethesda).*|tct|lbc"],
    "zone": ["(transformationzone|tz|zone)(type)?", f"{CURRENT_RESULT}.*(transformation|tz$).*"],
}
DASHES = {"-", "\u2013", "\u2212"}

Key = tuple[str, str]
"""A key holds an accession number and a Patient ID."""


class Record(Clinical):
    """A record holds a study's clinical data and its histology.

    Models learn to predict the histology, so it is never one of their inputs.
    """

    histology: Histology | None = None

    @property
    def inputs(self) -> Clinical:
        """Return the values that a model may read."""
        return Clinical(**self.model_dump(exclude={"histology"}))


ClinicalT = TypeVar("ClinicalT", bound=Clinical)


def key(accession_number: str, patient_id: str) -> Key:
    """Return the normalised accession number and Patient ID by which a record matches a study."""
    try:
        return identifier(accession_number), identifier(patient_id)
    except ValueError:  # No export can match this study.
        return "", ""


def combined(earlier: ClinicalT, later: ClinicalT) -> ClinicalT:
    """Return the earlier values, overridden by each later one that is known."""
    return earlier.model_copy(update=later.model_dump(exclude_none=True))


def from_headers(headers: Iterable[Dataset], patient: Dataset | None = None) -> Clinical:
    """Read what the images state. Where they disagree it is unknown, but what raises an alert stands.

    The birth date of `patient` overrides theirs, since a correction may have reached only some of them.
    """
    seen = defaultdict(set)
    for header in headers:
        for name, value in [("age", _age(header, patient or header)), *_acquisition_context(header)]:
            if value is not None:
                seen[name].add(value)
    if alarming := [result for result in ALARMING_CYTOLOGY if result in seen["cytology"]]:
        seen["cytology"] = {alarming[-1]}
    if "3" in seen["zone"]:
        seen["zone"] = {"3"}
    return Clinical(**{name: values.pop() for name, values in seen.items() if len(values) == 1})


def read_export(path: Path) -> dict[Key, Record]:
    """Read a laboratory's export. If any row is bad, refuse the file and name each such row."""
    rows = list(read_table(path, HEADINGS, required=["accession number", "patient ID"]))
    if not any(PARSERS.keys() & row.keys() for _, row in rows):
        raise UserError(
            f"{path} has no values under HPV, Cytology, Transformation zone or Histology. "
            "Name its columns so."
        )
    return read_rows(path, rows, "line")


def read_rows(path: Path, rows: list[tuple[int, dict[str, str]]], unit: str) -> dict[Key, Record]:
    """Parse numbered rows into one record for each study. `unit` is an error's word for a row."""
    records: dict[Key, Record] = {}
    dash = _meaning_of_dash(path, [row for _, row in rows])
    faults = []
    for line, row in rows:
        try:
            study = identifier(row.get("accession number", "")), identifier(row.get("patient ID", ""))
            if not all(study):
                raise ValueError("the accession number or the patient ID is missing")
            if row.get("hpv") in DASHES:
                row["hpv"] = dash
            record = parse_record(row)
            earlier = records.get(study, record)
            if combined(earlier, record) != combined(record, earlier):
                raise ValueError("it contradicts an earlier row for the same study")
            records[study] = combined(earlier, record)
        except ValueError as fault:
            faults.append(f"{unit} {line}: {fault}")
    if faults:
        raise refuse(path, faults)
    return records


def parse_record(written: dict[str, str]) -> Record:
    """Parse the values of one row. One that is not understood raises ValueError."""
    return Record(**{name: parse(written.get(name, "")) for name, parse in PARSERS.items()})


def _meaning_of_dash(path: Path, rows: list[dict[str, str]]) -> str:
    """Decide what a dash means under HPV: the opposite of "+" in some files, an empty cell in others."""
    results = {row["hpv"] for row in rows if "hpv" in row}
    marks_gaps = any(row.get(name) in DASHES for row in rows for name in ("cytology", "zone", "histology"))
    if "+" not in results:
        return "" if marks_gaps or results - DASHES else "negative"
    if marks_gaps and results & DASHES:
        raise UserError(
            f'In {path}, "-" under HPV may mean negative or not tested. Write "neg", or leave it empty.'
        )
    return "negative"


def _acquisition_context(header: Dataset) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each clinical result among the Acquisition Context items."""
    for item in items(header, "AcquisitionContextSequence"):
        concept = text(item, "ConceptNameCodeSequence").lower()
        coded = [text(code, "CodeMeaning") for code in items(item, "ConceptCodeSequence")]
        value = " ".join(coded) or text(item, "TextValue") or text(item, "NumericValue")
        for name, words in CONCEPTS.items():
            if re.match(f"{CURRENT_RESULT}.*({words})", concept):
                with suppress(ValueError):  # The report then lists it as unknown.
                    yield name, PARSERS[name](value)


def _age(header: Dataset, patient: Dataset) -> int | None:
    born = written_date(patient, "PatientBirthDate")
    examined = written_date(header, "StudyDate")
    if born and examined and date(1901, 1, 1) < born <= examined:  # Earlier dates are placeholders.
        is_before_birthday = (examined.month, examined.day) < (born.month, born.day)
        return examined.year - born.year - is_before_birthday
    years = re.fullmatch(r"(\d{1,3})Y?", text(header, "PatientAge").upper())
    return int(years[1]) if years and 0 < int(years[1]) <= 120 else None
