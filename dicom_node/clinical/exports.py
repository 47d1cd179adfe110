"""This module reads a laboratory's export into results, and gives an account of what it read."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import get_args

from dicom_node.clinical import vocabulary
from dicom_node.clinical.headings import columns_of, field_of
from dicom_node.clinical.matching import LaboratoryResult, Match, Patient, Status, loose
from dicom_node.clinical.records import DASHES, FIELDS, Record, combined, parse_record
from dicom_node.clinical.spreadsheet import Sheet, identifier, read_sheets, refuse
from dicom_node.errors import UserError
from dicom_node.settings.laboratory import Histology, Laboratory
from dicom_node.typed_dates import DateOrder, cell_date, date_order

MAX_ID_LENGTH = 200
MAX_ROWS_NAMED = 20
STATUS = vocabulary.Spellings[Status](
    "final, corrected or cancelled",
    {
        "preliminary": r"p|prelim(inary)?|provisional",
        "final": r"f|final(i[sz]ed)?|complete(d)?|authori[sz]ed|verified|validated|reported|released|ok",
        "corrected": r"c|correct(ed|ion)|amended|revised",
        "cancelled": r"x|w|cancell?ed|withdrawn|deleted|void(ed)?|rejected|retracted|entered in error",
    },
)

Rows = Sequence[tuple[str, dict[str, str]]]
Sample = tuple[str, str, str, date | None]
"""A sample is known by its Patient ID, issuer, accession number and date."""


@dataclass
class Export:
    """An export holds the results of a file or a request, and what is to be said of its reading."""

    results: list[LaboratoryResult]
    places: dict[Sample, list[str]]
    """Each result comes from these rows, such as "line 3"."""
    notes: list[str] = field(default_factory=list)

    def rows_by_state(self, matches: Mapping[Sample, Match]) -> Counter[str]:
        """Count the rows that matched, nearly match and wait. A row with several samples counts once."""
        return Counter(match.state for match in self._row_matches(matches).values())

    def account(self, matches: Mapping[Sample, Match]) -> list[str]:
        """Say how many rows matched a study, wait or nearly match, and name the first of the last kind."""
        counts = self.rows_by_state(matches)
        near = [
            f"  {place}: {match.reason}"
            for place, match in self._row_matches(matches).items()
            if match.state == "nearly"
        ]
        if len(near) > MAX_ROWS_NAMED:
            near[MAX_ROWS_NAMED:] = [f"  and {len(near) - MAX_ROWS_NAMED} more"]
        return [
            f"Rows that match a study: {counts['matched']}. Waiting for one: {counts['waiting']}. "
            f"Nearly matching, and not used: {counts['nearly']}.",
            *near,
        ]

    def _row_matches(self, matches: Mapping[Sample, Match]) -> dict[str, Match]:
        best_first = ["matched", "nearly", "waiting"]
        by_row = defaultdict(list)
        for sample, places in self.places.items():
            for place in places if sample in matches else ():
                by_row[place].append(matches[sample])
        return {
            place: min(own, key=lambda each: best_first.index(each.state)) for place, own in by_row.items()
        }


def sample_of(result: LaboratoryResult) -> Sample:
    patient = result.patient
    return patient.id.casefold(), patient.issuer.casefold(), loose(result.accession_number), result.sampled_on


def revised(earlier: LaboratoryResult, later: LaboratoryResult) -> LaboratoryResult:
    """Return a result as a later version leaves it. A version that was overtaken changes nothing."""
    ranks = [_rank(each.status) for each in (earlier, later) if each.status]
    is_overtaken = len(ranks) == 2 and ranks[1] < ranks[0]
    if later.result_id:
        if earlier.issued_at and later.issued_at and earlier.issued_at != later.issued_at:
            is_overtaken = later.issued_at < earlier.issued_at
        return earlier if is_overtaken else later
    # Without an ID, the versions may also be of different tests of one sample.
    if later.status == "cancelled":
        return _cancelled(earlier, later)
    if earlier.status == "cancelled":
        cancelled = earlier.record.stated or later.record.stated
        repeated = [name for name in FIELDS if cancelled.get(name) == getattr(later.record, name)]
        fresh = _without(later.record, repeated if is_overtaken else [])
        return replace(later, record=fresh) if fresh.stated else earlier
    standing = _without(earlier.record, later.withdrawn)
    if is_overtaken:
        return replace(earlier, record=combined(later.record, standing))
    return replace(
        later, record=combined(standing, later.record), withdrawn=earlier.withdrawn | later.withdrawn
    )


def read_export(path: Path, laboratory: Laboratory, encoding: str | None = None) -> Export:
    """Read a laboratory's export. If any row is bad, refuse the file and name each such row."""
    columns = partial(columns_of, laboratory=laboratory)
    sheets = read_sheets(path, columns, ["patient ID"], encoding or laboratory.encoding)
    for sheet in sheets:
        if not any(_is_status(row["status"]) for _, row in sheet.rows if "status" in row):
            _drop_column(sheet, "status")  # It is the status of something else.
    readable = [sheet for sheet in sheets if any(map(field_of, sheet.columns))]
    rows = [row for sheet in readable for row in sheet.rows]
    notes = [note for sheet in sheets for note in _describe(sheet)]
    if not any(field_of(column) or column == "status" for _, row in rows for column in row):
        problem = f"{path} has no values under HPV, Cytology, Transformation zone or Histology."
        raise UserError(" ".join([problem, "Name its columns so.", *notes]))
    export = read_rows(path, rows, "line", laboratory)
    export.notes[:0] = notes
    return export


def read_rows(path: Path, rows: Rows, unit: str, laboratory: Laboratory) -> Export:
    """Parse numbered rows into one result for each sample. `unit` is a message's word for a row."""
    results: dict[Sample, LaboratoryResult] = {}
    places = defaultdict(list)
    faults = []
    undated: list[str] = []
    empty_rows = 0
    dash = _meaning_of_dash(path, [row for _, row in rows])
    dates = (cell for _, row in rows for column, cell in row.items() if column.endswith("date"))
    order = laboratory.date_order or date_order(dates)
    for line, row in rows:
        place = f"{unit} {line}"
        dashes = {
            column: dash for column, cell in row.items() if cell in DASHES and field_of(column) == "hpv"
        }
        try:
            own, date_faults = _results_of(row | dashes, order, laboratory)
            undated += [f"{place}: {fault}" for fault in date_faults]
            empty_rows += not own
            for result in own:
                sample = sample_of(result)
                results[sample] = _joined(results[sample], result) if sample in results else result
                places[sample].append(place)
        except ValueError as fault:
            faults.append(f"{place}: {fault}")
    if faults:
        raise refuse(path, faults)
    notes = [f"Rows without a result: {empty_rows}."] if empty_rows else []
    if undated:
        notes.append(
            f"Dates not read, so only the accession number can match: {len(undated)} ({undated[0]})."
        )
    return Export(list(results.values()), dict(places), notes)


def _results_of(
    row: dict[str, str], order: DateOrder | None, laboratory: Laboratory
) -> tuple[list[LaboratoryResult], list[str]]:
    """Return a row's results, one for each sample date, and why any date could not be read."""
    patient = Patient(_id(row.get("patient ID", "")), _id(row.get("issuer", "")) or laboratory.issuer)
    accession_number = _id(row.get("accession number", ""))
    status = STATUS(row["status"]) if "status" in row else None
    if not patient.id:
        raise ValueError("the patient ID is missing")
    values: dict[str, dict[str, object]] = defaultdict(dict)
    for name, value in parse_record(row, laboratory).stated.items():
        written = row.get(f"{name.removesuffix('_genotypes')} date") or row.get("sample date", "")
        values[written][name] = value
    if status == "cancelled" and not values:
        values[row.get("sample date", "")] = {}
    results = []
    date_faults = []
    for written, stated in values.items():
        sampled_on = None
        try:
            sampled_on = cell_date(written, order) if written and written not in DASHES else None
        except ValueError as fault:
            if not accession_number:
                raise
            date_faults.append(str(fault))
        if not sampled_on and not accession_number:
            raise ValueError("it has neither an accession number nor a sample date")
        results.append(
            LaboratoryResult(patient, Record.model_validate(stated), sampled_on, accession_number, status)
        )
    return results, date_faults


def _id(written: str) -> str:
    """Return an ID as it is written, but without the decimal point that a spreadsheet gives a number."""
    identifier(written)  # It raises an error for one that a spreadsheet has spoilt.
    text = re.sub(r"^(\d+)\.0$", r"\1", " ".join(written.split()))
    if len(text) > MAX_ID_LENGTH or not text.isprintable():
        raise ValueError(f"{written[:40]!r} is no ID: it has over {MAX_ID_LENGTH} characters, or hidden ones")
    return "" if text in DASHES else text


def _joined(first: LaboratoryResult, second: LaboratoryResult) -> LaboratoryResult:
    """Join two rows for one sample, in whichever order they stand."""
    if first.status != second.status or first.status in ("corrected", "cancelled"):
        earlier, later = sorted([first, second], key=lambda each: _rank(each.status or "final"))
        return revised(earlier, later)
    records = [first.record, second.record]
    differing = {name for name in FIELDS if len({getattr(each, name) for each in records} - {None}) > 1}
    if differing - ({"histology"} if first.sampled_on else set()):
        raise ValueError("it contradicts an earlier row for the same sample")
    # The biopsies of one day may differ, and the worst is the diagnosis.
    histologies = [each.histology for each in records if each.histology]
    joined = {
        "histology": max(histologies, key=get_args(Histology).index, default=None),
        "hpv_genotypes": tuple(sorted({*first.record.hpv_genotypes, *second.record.hpv_genotypes})),
    }
    return replace(first, record=combined(*records).model_copy(update=joined))


def _cancelled(earlier: LaboratoryResult, cancellation: LaboratoryResult) -> LaboratoryResult:
    """Take back the values that a row repeats, or all if it repeats none."""
    named = frozenset(cancellation.record.stated)
    left = _without(earlier.record, named)
    if named and left.stated and earlier.status != "cancelled":
        return replace(earlier, record=left, withdrawn=earlier.withdrawn | named)
    return replace(cancellation, record=combined(earlier.record, cancellation.record))


def _without(record: Record, names: Collection[str]) -> Record:
    values = record.stated.items()
    return Record(**{name: value for name, value in values if name.removesuffix("_genotypes") not in names})


def _rank(status: Status) -> int:
    return get_args(Status).index(status)


def _is_status(written: str) -> bool:
    return any(re.fullmatch(pattern, vocabulary.plain(written)) for pattern in STATUS.patterns.values())


def _drop_column(sheet: Sheet, column: str) -> None:
    sheet.columns.pop(column, None)
    for _, row in sheet.rows:
        row.pop(column, None)


def _describe(sheet: Sheet) -> Iterator[str]:
    """Say which of a sheet's columns are read, and as what."""
    title = f"Sheet {sheet.name!r}" if sheet.name else "The file"
    if not any(map(field_of, sheet.columns)):
        yield f"{title} was not read: it has no header row with a patient ID and a result."
    else:
        names = {index: name.removesuffix(" any") for name, index in sorted(sheet.columns.items())}
        read = ", ".join(f"{sheet.headings[index].strip()!r} as {names[index]}" for index in sorted(names))
        yield f"{title} was read, with {len(sheet.rows)} rows. Columns read: {read}."
    used = sheet.columns.values()
    unread = [each.strip()[:60] for index, each in enumerate(sheet.headings) if index not in used]
    if any(unread):
        yield f"Columns not read: {', '.join(map(repr, filter(None, unread)))}."


def _meaning_of_dash(path: Path, rows: list[dict[str, str]]) -> str:
    """Decide what a dash means under HPV: the opposite of "+" in some files, an empty cell in others."""
    cells = {(field_of(column), cell) for row in rows for column, cell in row.items() if len(cell) == 1}
    if ("hpv", "+") not in cells:
        return ""
    dashed = {name for name, cell in cells if name and cell in DASHES}
    if dashed > {"hpv"}:
        raise UserError(
            f'In {path}, "-" under HPV may mean negative or not tested. Write "neg", or leave it empty.'
        )
    return "negative"
