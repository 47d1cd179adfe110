"""This module writes a bundle's answer for each examination and each image, beside the labels, as CSV."""

import csv
from collections.abc import Sequence
from pathlib import Path

from models.findings import Finding, Outcome
from training.data.manifest import PER_EXAMINATION, Sample
from training.scoring.prediction import Examined, outcomes

Row = dict[str, object]
IMAGE_COLUMNS = "patient", "examination", "image", "frame", "order", "uc", "mayo", "location", "stain"


def write_predictions(examined: Sequence[Examined], out: Path) -> None:
    """Write examinations.csv and images.csv. A column that would be empty is left out."""
    _write(out / "examinations.csv", list(map(_examination_row, examined)))
    _write(out / "images.csv", [_image_row(sample, outcome) for sample, outcome in outcomes(examined)])


def _examination_row(examined: Examined) -> Row:
    summary = examined.summary
    columns = "patient", "examination", "device", *PER_EXAMINATION
    row: Row = {name: getattr(examined.samples[0], name) for name in columns}
    row |= summary.measurements
    if summary.inflammation:
        row["model_activity"] = summary.inflammation.grade.activity
        row["model_mayo"] = summary.inflammation.grade.mayo
    return row | {"statement": summary.statement}


def _image_row(sample: Sample, outcome: Outcome) -> Row:
    row: Row = {name: getattr(sample, name) for name in IMAGE_COLUMNS}
    row |= {f"model_{name}": value for name, value in outcome.traits.items()}
    if isinstance(outcome, Finding):
        return row | outcome.measurements | {"model_positive": outcome.positive}
    return row | {"not_assessed": outcome.reason}


def _write(path: Path, rows: Sequence[Row]) -> None:
    filled = dict.fromkeys(name for row in rows for name, value in row.items() if value not in (None, ""))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(filled), extrasaction="ignore")
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)


def _cell(value: object) -> object:
    """Write a flag as 1 or 0, and keep a spreadsheet from reading a name as a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return int(value) if isinstance(value, bool) else value
