"""This module reads the tables that people save: CSV with any usual separator, and Excel workbooks."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from io import StringIO
from pathlib import Path
from zipfile import BadZipFile

from dicom_node.errors import UserError

MAX_TITLE_ROWS = 50
MAX_FAULTS_SHOWN = 50

Row = tuple[int, list[str]]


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
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and filled cells of each row below the header row.

    The header row is the first that names the required columns. `columns` gives patterns for each column's
    simplified heading, best first. A heading serves one column.
    """
    for rows in _candidate_tables(path):
        for line, headings in rows:
            indices = _column_indices(path, list(map(simplified, headings)), columns)
            if indices.keys() >= set(required):
                yield from _filled_rows(path, rows, headings, indices)
                return
            if line > MAX_TITLE_ROWS:
                break
    raise UserError(f"{path} has no header row with the columns {' and '.join(required)}. Add one.")


def refuse(path: Path, faults: Sequence[str]) -> UserError:
    """Return the error that lists a file's bad rows."""
    shown = [f"  {fault}" for fault in faults[:MAX_FAULTS_SHOWN]]
    if len(faults) > len(shown):
        shown.append(f"  and {len(faults) - len(shown)} more")
    return UserError("\n".join([f"{path} has bad rows. Correct or remove them:", *shown]))


def _filled_rows(
    path: Path, rows: Iterator[Row], headings: list[str], indices: Mapping[str, int]
) -> Iterator[tuple[int, dict[str, str]]]:
    for line, cells in rows:
        if any(cell.strip() for cell in cells[len(headings) :]):
            raise UserError(f"{path}, line {line} has more cells than the header. Quote its values.")
        named = {name: cells[index].strip() for name, index in indices.items() if index < len(cells)}
        if any(named.values()) and cells != headings:
            yield line, {name: cell for name, cell in named.items() if cell}


def _column_indices(path: Path, headings: list[str], columns: Mapping[str, Sequence[str]]) -> dict[str, int]:
    indices: dict[str, int] = {}
    for name, patterns in columns.items():
        for pattern in patterns:
            found = [
                index
                for index, each in enumerate(headings)
                if re.fullmatch(pattern, each) and index not in indices.values()
            ]
            if len(found) > 1:
                raise UserError(
                    f"{path} has more than one column for {name}. Keep one, or rename the others."
                )
            if found:
                indices[name] = found[0]
                break
    return indices


def _candidate_tables(path: Path) -> Iterator[Iterator[Row]]:
    """Yield each way to split the file into rows: one for each worksheet, or for each separator."""
    try:
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            from openpyxl import load_workbook

            for sheet in load_workbook(path, read_only=True, data_only=True):
                yield enumerate(map(_as_text, sheet.values), 1)
        else:
            text = path.read_text(encoding="utf-8-sig")
            for separator in ",;\t|":
                yield _split(path, text, separator)
    except (UnicodeDecodeError, BadZipFile, KeyError) as error:
        raise UserError(
            f"{path} is neither UTF-8 text nor .xlsx. Save it as 'CSV UTF-8' or .xlsx."
        ) from error


def _as_text(cells: Sequence[object]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in cells]


def _split(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check its quotation marks.") from error
