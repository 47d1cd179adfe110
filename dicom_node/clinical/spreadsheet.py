"""This module reads the tables that people save: CSV with any usual separator, and Excel workbooks."""

import csv
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

lazy from openpyxl import load_workbook

from dicom_node.errors import UserError

MAX_TITLE_ROWS = 50
MAX_FAULTS_SHOWN = 50

UNDECODABLE = "\ufffd"

Row = tuple[int, list[str]]
Columns = dict[str, int]
"""Each column that is read has a name and an index."""


@dataclass
class Sheet:
    """A sheet is a worksheet, or the whole of a CSV file, which has no name."""

    name: str
    headings: list[str] = field(default_factory=list)
    """It has none if no row names the required columns."""
    columns: Columns = field(default_factory=dict)
    rows: list[tuple[str, dict[str, str]]] = field(default_factory=list)
    """Each row has its line, as a message names it, and its filled cells by column."""


def simplified(text: str) -> str:
    """Return the text in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", text.casefold())


def identifier(written: str) -> str:
    """Return an ID without what spreadsheets change: case, spacing, leading zeros and a decimal point."""
    plain = " ".join(unicodedata.normalize("NFKC", written).casefold().split())
    if re.fullmatch(r"\d([.,]\d+)?e\+\d+|#.*[!?]|#?n/a|nan", plain):
        raise ValueError(
            f"{written[:40]!r} is an ID that a spreadsheet has spoilt; format its column as text"
        )
    return re.sub(r"^0+(?=.)", "", re.sub(r"^(\d+)\.0$", r"\1", plain))


def read_table(
    path: Path, columns: Mapping[str, Sequence[str]], required: Collection[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the line and filled cells of each row, on every sheet that has the required columns."""
    for sheet in read_sheets(path, lambda headings: find_columns(headings, columns), required):
        yield from sheet.rows


def read_sheets(
    path: Path,
    columns_of: Callable[[list[str]], Mapping[str, list[int]]],
    required: Collection[str],
    encoding: str | None = None,
) -> list[Sheet]:
    """Read every sheet. Its header row is the first in which `columns_of` finds the required columns."""

    def read(name: str, rows: Iterator[Row]) -> Sheet:
        for line, headings in rows:
            found = columns_of(headings)
            if found.keys() >= set(required):
                if repeated := [column for column, indices in found.items() if len(indices) > 1]:
                    raise UserError(
                        f"{path} has more than one column for {repeated[0]}. Keep one, or rename the others."
                    )
                sheet = Sheet(name, headings, {column: indices[0] for column, indices in found.items()})
                sheet.rows = list(_filled_rows(path, sheet, rows))
                return sheet
            if line > MAX_TITLE_ROWS:
                break
        return Sheet(name)

    no_header = f"{path} has no header row with the columns {' and '.join(required)}. Add one."
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        sheets = [read(name, rows) for name, rows in _worksheets(path)]
        if not any(sheet.headings for sheet in sheets):
            raise UserError(no_header)
        return sheets
    text = _text(path, encoding)
    # The most frequent separator goes first, since under another one good quoting may look broken.
    for separator in sorted(",;\t|", key=text.count, reverse=True):
        if (sheet := read("", _split(path, text, separator))).headings:
            return [sheet]
    if UNDECODABLE in text:
        no_header += " It is also neither UTF-8 text nor .xlsx, so save it as 'CSV UTF-8' or .xlsx."
    raise UserError(no_header)


def find_columns(headings: Sequence[str], columns: Mapping[str, Sequence[str]]) -> dict[str, list[int]]:
    """Find the headings of each column by its patterns for the simplified heading, which come best first.

    A heading serves one column.
    """
    free = dict(enumerate(map(simplified, headings)))
    found = {}
    for name, patterns in columns.items():
        for pattern in patterns:
            if indices := [index for index, heading in free.items() if re.fullmatch(pattern, heading)]:
                found[name] = indices
                free = {index: heading for index, heading in free.items() if index not in indices}
                break
    return found


def refuse(path: Path, faults: Sequence[str]) -> UserError:
    """Return the error that lists a file's bad rows."""
    shown = [f"  {fault}" for fault in faults[:MAX_FAULTS_SHOWN]]
    if len(faults) > len(shown):
        shown.append(f"  and {len(faults) - len(shown)} more")
    return UserError("\n".join([f"{path} has bad rows. Correct or remove them:", *shown]))


def _filled_rows(path: Path, sheet: Sheet, rows: Iterator[Row]) -> Iterator[tuple[str, dict[str, str]]]:
    for number, cells in rows:
        line = f"{number} of sheet {sheet.name!r}" if sheet.name else str(number)
        if not sheet.name and any(cell.strip() for cell in cells[len(sheet.headings) :]):
            raise UserError(f"{path}, line {line} has more cells than the header. Quote its values.")
        named = {name: cells[index].strip() for name, index in sheet.columns.items() if index < len(cells)}
        if any(UNDECODABLE in cell for cell in named.values()):
            raise UserError(
                f"{path}, line {line} is not UTF-8 text. Save the file as 'CSV UTF-8' or .xlsx, or for "
                "a laboratory's export name its encoding, as in --encoding cp1252."
            )
        if any(named.values()) and cells != sheet.headings:
            yield line, {name: cell for name, cell in named.items() if cell}


def _text(path: Path, encoding: str | None) -> str:
    """Decode a file. A byte that does not fit the encoding matters only in a cell that is read."""
    content = path.read_bytes()
    try:
        return content.decode(encoding or json.detect_encoding(content), "replace").removeprefix("\ufeff")
    except LookupError as error:
        raise UserError(f"{encoding} is no text encoding. Name one such as cp1252 or utf-16.") from error


def _worksheets(path: Path) -> Iterator[tuple[str, Iterator[Row]]]:
    try:
        workbook = load_workbook(path, read_only=True, data_only=True)
    except (BadZipFile, KeyError) as error:
        raise UserError(f"{path} is no .xlsx workbook. Save it as 'CSV UTF-8' or .xlsx.") from error
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs store a range that leaves rows out.
        yield sheet.title, enumerate((list(map(_as_shown, cells)) for cells in sheet.iter_rows()), 1)
    workbook.close()


def _as_shown(cell: Any) -> str:
    """Return a cell's value as text, with the leading zeros that its number format shows."""
    if isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value)


def _split(path: Path, text: str, separator: str) -> Iterator[Row]:
    """Yield the rows of a CSV file, each with the line on which it starts."""
    lines = StringIO(text, newline=None).readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            # An unclosed quotation mark swallows the lines after it, which only strict parsing notices.
            own_lines = lines[start : reader.line_num]
            may_be_open = len(own_lines) > 1 or own_lines[0].count('"') % 2
            if may_be_open:
                list(csv.reader(own_lines, reader.dialect, strict=True))
            yield start + 1, cells
            start = reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start + 1} has a quotation mark that is not closed. Close it."
        ) from error
