"""A data set is a table with one row per image."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO
from pathlib import Path, PureWindowsPath
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from dicom_node.errors import UserError
from models.findings import Mask, Pixels

LabelColumn = Literal["uc", "region"]

SYNONYMS = {"case": "patient", "group": "patient"}
ANSWERS = dict.fromkeys(["1", "1.0", "1,0", "yes", "y", "true"], True)
ANSWERS |= dict.fromkeys(["0", "0.0", "0,0", "no", "n", "false"], False)
MAX_FAULTS_SHOWN = 20


@dataclass(frozen=True)
class Sample:
    image: Path
    patient: str
    uc: bool | None = None
    region: Path | None = None

    def read(self) -> tuple[Pixels, Mask | None]:
        pixels = read_picture(self.image)
        if self.region is None:
            return pixels, None
        mask = np.asarray(read_picture(self.region).any(axis=-1))
        if mask.shape != pixels.shape[:2]:
            raise UserError(
                f"{self.region} and {self.image} differ in size. Export the mask at the image's size."
            )
        return pixels, mask


def read_picture(path: Path) -> Pixels:
    try:
        with Image.open(path) as image:
            return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read {path} as a picture ({error}). Replace or remove it.") from error


def read_manifest(path: Path, label: LabelColumn) -> list[Sample]:
    """The rows that have a label. All bad rows are named at once."""
    path = path / "manifest.csv" if path.is_dir() else path
    samples: dict[Path, Sample] = {}
    faults = []
    for line, row in _rows(path, ["image", "patient", label]):
        if not row[label]:
            continue
        try:
            sample = _sample(path.parent, row, label)
            if samples.setdefault(sample.image, sample) != sample:
                raise ValueError(f"{row['image']} is listed twice, with different values")
        except ValueError as fault:
            faults.append(f"  line {line}: {fault}")
    if faults:
        shown = "\n".join(faults[:MAX_FAULTS_SHOWN])
        raise UserError(f"{path} has {len(faults)} bad rows. Correct or remove them:\n{shown}")
    return list(samples.values())


def _sample(folder: Path, row: dict[str, str], label: LabelColumn) -> Sample:
    def file(column: str) -> Path:
        path = folder / PureWindowsPath(row[column]).as_posix()
        if not path.is_file():
            raise ValueError(f"{column} {row[column]!r} is not a file; paths start at the manifest's folder")
        return path.resolve()

    # One patient spelt in two ways would land on both sides of a split.
    patient = " ".join(row["patient"].casefold().split())
    if not patient:
        raise ValueError("the patient is missing")
    if label == "region":
        return Sample(file("image"), patient, region=file("region"))
    if row["uc"].lower() not in ANSWERS:
        raise ValueError(f"uc is {row['uc']!r}; write 1 or 0, or leave it empty")
    return Sample(file("image"), patient, uc=ANSWERS[row["uc"].lower()])


def _rows(path: Path, columns: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Rows under the first line that names the columns, split by whatever separates those names."""
    try:
        lines = StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    for start, line in enumerate(lines):
        delimiter = max(",;\t|", key=line.count)
        names = [
            re.sub(r"[\s_]id$", "", name.strip().lower())
            for name in next(csv.reader([line], delimiter=delimiter))
        ]
        if "patient" not in names:
            names = [SYNONYMS.get(name, name) for name in names]
        if set(columns) <= set(names):
            if twice := [column for column in columns if names.count(column) > 1]:
                raise UserError(f"{path} has more than one column for {twice[0]}. Keep one.")
            reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
            for cells in reader:
                row = dict(zip(names, map(str.strip, cells), strict=False))
                yield start + 1 + reader.line_num, {column: row.get(column, "") for column in columns}
            return
    raise UserError(f"{path} has no header row with the columns {', '.join(columns)}. Add one.")
