"""Clinical data for a colposcopy, from its headers and from a laboratory's export."""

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
CURRENT = r"(?!.*(date|vaccin|previous|prior|history))"
HEADINGS = {
    "accession number": ["accessionnumber", "accessionno", "accessionnr", "accession", "accno"],
    "patient ID": ["patientid", "patid", "pid", "mrn", "patientnumber", "patientno"],
    "histology": [
        "(histology|histo|biopsy)(result|diagnosis)?",
        f"{CURRENT}(?!.*(no|nr|number|id)$).*histo.*",
    ],
    "hpv": ["(hr)?hpv(result|status|test)?", f"{CURRENT}.*(hpv|papilloma).*"],
    "cytology": ["(cytology|pap)(result)?", f"{CURRENT}.*([cz]yto|pap|smear|bethesda).*|tct|lbc"],
    "zone": ["(transformationzone|tz|zone)(type)?", f"{CURRENT}.*(transformation|tz$).*"],
}
DASHES = {"-", "\u2013", "\u2212"}

Key = tuple[str, str]


class Record(Clinical):
    """With the histology, which is what models learn to predict, and so never one of their inputs."""

    histology: Histology | None = None

    @property
    def inputs(self) -> Clinical:
        return Clinical(**self.model_dump(exclude={"histology"}))


Known = TypeVar("Known", bound=Clinical)


def key(accession_number: str, patient_id: str) -> Key:
    try:
        return identifier(accession_number), identifier(patient_id)
    except ValueError:  # No export can match this study.
        return "", ""


def combined(earlier: Known, later: Known) -> Known:
    return earlier.model_copy(update=later.model_dump(exclude_none=True))


def from_headers(headers: Iterable[Dataset], patient: Dataset | None = None) -> Clinical:
    """Read what the images state. Where they disagree it is unknown, but what raises an alert stands.

    The birth date of `patient` overrides theirs, since a correction may have reached only some of them.
    """
    seen = defaultdict(set)
    for header in headers:
        for name, value in [("age", _age(header, patient or header)), *_stated(header)]:
            if value is not None:
                seen[name].add(value)
    if alarming := [result for result in ALARMING_CYTOLOGY if result in seen["cytology"]]:
        seen["cytology"] = {alarming[-1]}
    if "3" in seen["zone"]:
        seen["zone"] = {"3"}
    return Clinical(**{name: values.pop() for name, values in seen.items() if len(values) == 1})


def read_export(path: Path) -> dict[Key, Record]:
    """All rows or none: each bad one is named."""
    rows = list(read_table(path, HEADINGS, required=["accession number", "patient ID"]))
    if not any(PARSERS.keys() & row.keys() for _, row in rows):
        raise UserError(
            f"{path} has no values under HPV, Cytology, Transformation zone or Histology. "
            "Name its columns so."
        )
    return read_rows(path, rows, "line")


def read_rows(path: Path, rows: list[tuple[int, dict[str, str]]], unit: str) -> dict[Key, Record]:
    records: dict[Key, Record] = {}
    dash, faults = _meaning_of_dash(path, [row for _, row in rows]), []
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
    return Record(**{name: parse(written.get(name, "")) for name, parse in PARSERS.items()})


def _meaning_of_dash(path: Path, rows: list[dict[str, str]]) -> str:
    """Under HPV a dash is the opposite of "+" in some files, and an empty cell in others."""
    results = {row["hpv"] for row in rows if "hpv" in row}
    marks_gaps = any(row.get(name) in DASHES for row in rows for name in ("cytology", "zone", "histology"))
    if "+" not in results:
        return "" if marks_gaps or results - DASHES else "negative"
    if marks_gaps and results & DASHES:
        raise UserError(
            f'In {path}, "-" under HPV may mean negative or not tested. Write "neg", or leave it empty.'
        )
    return "negative"


def _stated(header: Dataset) -> Iterator[tuple[str, Any]]:
    for item in items(header, "AcquisitionContextSequence"):
        concept = text(item, "ConceptNameCodeSequence").lower()
        coded = [text(code, "CodeMeaning") for code in items(item, "ConceptCodeSequence")]
        value = " ".join(coded) or text(item, "TextValue") or text(item, "NumericValue")
        for name, words in CONCEPTS.items():
            if re.match(f"{CURRENT}.*({words})", concept):
                with suppress(ValueError):  # The report then lists it as unknown.
                    yield name, PARSERS[name](value)


def _age(header: Dataset, patient: Dataset) -> int | None:
    born, seen = written_date(patient, "PatientBirthDate"), written_date(header, "StudyDate")
    if born and seen and date(1901, 1, 1) < born <= seen:  # Earlier dates are placeholders.
        return seen.year - born.year - ((seen.month, seen.day) < (born.month, born.day))
    years = re.fullmatch(r"(\d{1,3})Y?", text(header, "PatientAge").upper())
    return int(years[1]) if years and 0 < int(years[1]) <= 120 else None
