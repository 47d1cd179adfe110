"""A data set is a table with one row per image. docs/datasets.md describes its columns."""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from dicom_node.clinical import vocabulary
from dicom_node.clinical.hpv import parse_hpv
from dicom_node.clinical.records import DASHES
from dicom_node.clinical.spreadsheet import identifier, read_table, refuse
from dicom_node.clinical.vocabulary import Spellings
from dicom_node.errors import UserError
from dicom_node.settings.laboratory import Histology
from models.findings import Clinical, Cytology, Hpv, Location, Stain, Zone
from models.spec import LabelValue
from training.data.pre_annotations import is_draft

Part = Literal["train", "validation", "test"]

VALIDATION_FILE = "validation.csv"
PSEUDONYM = re.compile(r"sn-[0-9a-f]{12}")
"""The random name that `dataset export` gives a patient."""


@dataclass(frozen=True)
class Sample:
    image: Path
    patient: str
    examination: str = ""
    order: int | None = None
    frame: int | None = None
    device: str = ""
    generated: bool | None = None
    split: Part | None = None
    uc: bool | None = None
    mayo: int | None = None
    examination_mayo: int | None = None
    location: Location | None = None
    stain: Stain | None = None
    stain_guessed: bool | None = None
    """A model told the stain, so it neither trains nor scores the stain classifier."""
    region: Path | None = None
    age: int | None = None
    hpv: Hpv | None = None
    cytology: Cytology | None = None
    zone: Zone | None = None
    histology: Histology | None = None
    impression: Histology | None = None
    draft: bool = field(default=False, repr=False)
    """Its outline is still the model's own, and so is left out. This is no column."""
    further_labels: tuple[tuple[str, LabelValue], ...] = field(default=(), repr=False)
    """An export writes a plug-in's labels and a sign-off's entries as further columns."""

    @property
    def labelled(self) -> bool:
        labels = self.uc, self.examination_mayo, self.location, self.region, self.is_lsil_or_worse
        return any(label is not None for label in labels)

    @property
    def is_lsil_or_worse(self) -> bool | None:
        """Return the label that the histology gives. A case that was not biopsied has none."""
        return None if self.histology in (None, "not biopsied") else self.histology != "normal"

    @property
    def clinical(self) -> Clinical:
        return Clinical(age=self.age, hpv=self.hpv, cytology=self.cytology, zone=self.zone)


def _count(written: str) -> int:
    if not (digits := written.removesuffix(".0")).isdecimal():
        raise ValueError(f"{written[:40]!r} is not a whole number")
    return int(digits)


def _impression(written: str) -> Histology | None:
    impression = vocabulary.HISTOLOGY(written)
    return None if impression == "not biopsied" else impression


YES_NO = Spellings(
    "1 or 0", {True: r"1|y|yes|true|pos(itive)?|uc", False: r"0|n|no|false|neg(ative)?|normal"}
)
MAYO = Spellings("0, 1, 2 or 3", {grade: rf"(mayo ?|mes ?)?{grade}" for grade in range(4)})
PARSERS: dict[str, Callable[[str], Any]] = {
    "patient": identifier,
    "examination": identifier,
    "order": _count,
    "frame": _count,
    "device": str.casefold,
    "generated": YES_NO,
    "split": Spellings(
        "train, validation or test",
        {"train": "train(ing)?", "validation": "val(id|idation)?", "test": "test"},
    ),
    "uc": YES_NO,
    "mayo": MAYO,
    "examination_mayo": MAYO,
    "signed_mayo": MAYO,
    "location": Spellings(
        "right colon, left colon or rectum",
        {
            "right colon": r"(right|ascending|transverse)( colon)?|ca?ecum|rc",
            "left colon": r"(left|descending|sigmoid)( colon)?|lc",
            "rectum": r"rectum|re",
        },
    ),
    "stain": Spellings(
        "saline, acetic, iodine or green filter",
        {
            "saline": r"saline|native",
            "acetic": r"acetic( acid)?|aceto",
            "iodine": r"iod(ine)?|lugol",
            "green filter": r"green( filter)?",
        },
    ),
    "stain_guessed": YES_NO,
    "age": vocabulary.AGE,
    "hpv": lambda written: parse_hpv(written).status,
    "cytology": vocabulary.CYTOLOGY,
    "zone": vocabulary.ZONE,
    "histology": vocabulary.HISTOLOGY,
    "impression": _impression,
}
HEADINGS = {column.name: [column.name] for column in fields(Sample) if column.repr} | {
    "image": ["image", "imagepath", "file", "filename", "path"],
    "patient": ["patient", "patientid", "group", "case", "caseid"],
    "examination": ["examination", "exam", "study", "case", "caseid"],
    "device": ["device", "source"],
    "examination_mayo": ["examinationmayo"],
    "stain_guessed": ["stainguessed"],
    "zone": ["zone", "tz", "transformationzone"],
}
SIGNED_HEADINGS = {"signed_mayo": ["signedmayo"]}
"""An export writes the signed subscore under this heading, which is read as `examination_mayo`."""
PER_EXAMINATION = ["examination_mayo", "age", "hpv", "cytology", "zone", "histology", "impression"]


def manifest_file(path: Path) -> Path:
    return path / "manifest.csv" if path.is_dir() else path


def read_manifest(path: Path, inspect: Callable[[Sample], object] | None = None) -> list[Sample]:
    """All bad rows are named at once. `inspect` may raise a UserError to add one."""
    path = manifest_file(path)
    samples: dict[tuple[Path, int | None], Sample] = {}
    agreed: dict[tuple[str, ...], tuple[str, object]] = {}
    faults = []
    rows = list(read_table(path, HEADINGS | SIGNED_HEADINGS, required=["image", "patient"]))
    has_hpv = any(row.get("hpv", "-") not in DASHES for _, row in rows)
    for line, row in rows:
        if not has_hpv:  # A column of nothing but dashes is an empty one.
            row.pop("hpv", None)
        try:
            sample = _sample(path.parent, row)
            if samples.setdefault((sample.image, sample.frame), sample) != sample:
                raise ValueError(f"{row['image']} is listed twice, with different values")
            for key, value in _shared_values(sample):
                first_line, first = agreed.setdefault(key, (line, value))
                if first != value:
                    raise ValueError(
                        f"{key[0]} is {value}, but {first} on line {first_line} for the same {key[1]}"
                    )
            if inspect:
                inspect(sample)
        except (ValueError, UserError) as fault:
            faults.append(f"line {line}: {fault}")
    if faults:
        raise refuse(path, faults)
    if not samples:
        raise UserError(f"{path} lists no images. Add a row for each.")
    return [_completed(sample, agreed) for sample in samples.values()]


def read_manifests(paths: Iterable[Path]) -> list[Sample]:
    """Join several data sets. An equal name in two of them means the same patient."""
    return list(dict.fromkeys(sample for path in paths for sample in read_manifest(path)))


def write_manifest(path: Path, samples: Sequence[Sample]) -> None:
    def cell(value: object) -> object:
        if isinstance(value, Path):  # "./" keeps a spreadsheet from reading a file's name as a formula.
            return f"./{os.path.relpath(value.resolve(), path.parent.resolve())}"
        return int(value) if isinstance(value, bool) else value

    rows = []
    for sample in samples:
        values = asdict(sample) | dict(sample.further_labels)
        rows.append({name: cell(value) for name, value in values.items()})
    used = [name for name in HEADINGS if any(row[name] not in (None, "") for row in rows)]
    used += sorted({name for sample in samples for name, _ in sample.further_labels})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, used, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def examinations(samples: Sequence[Sample], rows: Iterable[int]) -> list[list[int]]:
    """The given rows, grouped by examination, in capture order where that is known."""
    grouped = defaultdict(list)
    for row in rows:
        grouped[samples[row].patient, samples[row].examination].append(row)
    return [sorted(group, key=lambda row: samples[row].order or 0) for group in grouped.values()]


def pseudonyms_of(samples: Iterable[Sample]) -> tuple[str, ...]:
    return tuple(sorted({each.patient for each in samples if PSEUDONYM.fullmatch(each.patient)}))


def _sample(folder: Path, row: dict[str, str]) -> Sample:
    if missing := [column for column in ("image", "patient") if column not in row]:
        raise ValueError(f"the {missing[0]} is missing")
    values: dict[str, Any] = {}
    for column, written in row.items():
        try:
            values[column] = PARSERS[column](written) if column in PARSERS else _file(folder, written)
        except ValueError as fault:
            raise ValueError(f"{column} {fault}") from None
    if (mayo := values.get("mayo")) is not None:
        if values.get("uc") == (mayo == 0):
            raise ValueError(f"uc {row['uc']} contradicts Mayo {mayo}")
        values["uc"] = mayo > 0
    signed = values.pop("signed_mayo", None)
    if signed is not None and values.setdefault("examination_mayo", signed) != signed:
        raise ValueError(f"examination_mayo {values['examination_mayo']} contradicts signed_mayo {signed}")
    if "region" in values and is_draft(values["region"]):
        values["region"] = None
        values["draft"] = True
    return Sample(**values)


def _file(folder: Path, written: str) -> Path:
    path = Path(os.path.normpath(folder.resolve() / PureWindowsPath(written).as_posix()))
    if not os.path.isfile(path):  # noqa: PTH113  Unlike Path.is_file, it does not raise on an overlong name.
        raise ValueError(f"{written[:200]!r} is not a file; paths start at the manifest's folder")
    return path


def _shared_values(sample: Sample) -> Iterator[tuple[tuple[str, ...], object]]:
    """What must be the same in all rows of a patient or an examination."""
    if sample.split:
        yield ("split", "patient", sample.patient), sample.split
    for column in PER_EXAMINATION:
        if (value := getattr(sample, column)) is not None:
            yield (column, "examination", sample.patient, sample.examination), value


def _completed(sample: Sample, agreed: dict[tuple[str, ...], tuple[str, Any]]) -> Sample:
    """Such a value need be written only once."""
    keys = [("split", "patient", sample.patient)]
    keys += [(column, "examination", sample.patient, sample.examination) for column in PER_EXAMINATION]  # type: ignore[misc]
    return replace(sample, **{key[0]: agreed[key][1] for key in keys if key in agreed})
