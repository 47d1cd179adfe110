"""Takes HPV, cytology, transformation zone and histology from people and from laboratory systems."""

import hashlib
import tempfile
import zipfile
from pathlib import Path
from typing import Annotated, get_args

from fastapi import APIRouter, UploadFile
from pydantic import ConfigDict, Field

from dicom_node.clinical.records import parse_record, read_export, read_rows
from dicom_node.console.api import Body, Done, Id, Line
from dicom_node.console.api.studies import find
from dicom_node.console.auth.access import Reviewer, Visitor, allowed
from dicom_node.errors import UserError
from dicom_node.isolation import in_subprocess
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import clinical
from dicom_node.settings import Settings
from models.findings import Cytology, Hpv, Zone

MAX_UNPACKED_BYTES = 30_000_000

Sender = Annotated[Visitor, allowed("send clinical data")]

router = APIRouter(tags=["Clinical data"])


class Values(Body):
    """Common spellings are understood, as in an export."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_max_length=200)

    hpv: str | None = Field(None, examples=["positive"])
    """positive or negative"""
    cytology: str | None = Field(None, examples=["ASC-US"])
    """NILM, ASC-US, LSIL, ASC-H, HSIL, SCC, AGC or AIS"""
    zone: str | None = Field(None, examples=["2"])
    """The type of transformation zone: 1, 2 or 3"""
    histology: str | None = Field(None, examples=["CIN2"])
    """normal, LSIL or HSIL, which includes cancer. It is a label for training, and never a model's input."""


class Result(Values):
    accession_number: Line = Field(examples=["A1234"])
    patient_id: Line = Field(examples=["000123"])


class Imported(Done):
    records: int
    changed: int


@router.post("/clinical")
def post_results(results: Annotated[list[Result], Field(max_length=1000)], visitor: Sender) -> Imported:
    """Add to what is on file, before or after the images arrive. All or none are taken. For senders too."""
    rows = [
        result.model_dump(exclude={"accession_number", "patient_id"}, exclude_none=True)
        | {"accession number": result.accession_number, "patient ID": result.patient_id}
        for result in results
    ]
    records = read_rows(Path("The request"), list(enumerate(rows, 1)), "record")
    with visitor.ledger.write() as session:
        counts = clinical.enter(
            session, records, hashlib.sha256(repr(rows).encode()).hexdigest(), visitor.actor
        )
    return _answer(visitor, len(records), *counts)


@router.post("/clinical/file")
def upload_an_export(file: UploadFile, visitor: Sender) -> Imported:
    """A CSV or Excel file of up to 2 MB, as `scopenode clinical` reads it. For senders too."""
    content, name = file.file.read(), file.filename or "The file"
    return _answer(visitor, *in_subprocess(_import_file, visitor.settings, content, name, visitor.actor))


@router.post("/studies/{study_id}/clinical")
def correct_clinical_data(study_id: Id, values: Values, visitor: Reviewer) -> Done:
    """Replace what is on file for one study: a value that is left out is removed. For reviewers."""
    try:
        record = parse_record(values.model_dump(exclude_none=True))
    except ValueError as fault:
        raise UserError(f"{fault}.") from fault
    with visitor.ledger.write() as session:
        reported_anew = clinical.correct(session, find(session, study_id), record, visitor.actor)
    return Done(
        message="Saved. The study gets a new report." if reported_anew else "Saved. The report stands."
    )


def _import_file(settings: Settings, content: bytes, name: str, actor: str) -> tuple[int, int, int]:
    with tempfile.TemporaryDirectory(dir=settings.data_dir) as folder:
        path = Path(folder) / ("upload.xlsx" if content.startswith(b"PK\x03\x04") else "upload.csv")
        path.write_bytes(content)
        try:
            if _unpacked_size(path) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} is too large once unpacked. Import it with `scopenode clinical`.")
            records = read_export(path)
        except UserError as error:
            raise UserError(str(error).replace(str(path), name)) from error
    with Ledger(settings).write() as session:
        return len(records), *clinical.enter(session, records, hashlib.sha256(content).hexdigest(), actor)


def _unpacked_size(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as workbook:
            return sum(part.file_size for part in workbook.infolist())
    except zipfile.BadZipFile:  # Text, or a fault that reading it explains.
        return 0


def _answer(visitor: Visitor, records: int, changed: int, affected: int) -> Imported:
    message = f"Records read: {records}. New or changed: {changed}."
    if visitor.account.may("view"):  # A sender must not learn who has had a colposcopy.
        message += f" Studies to be reported anew: {affected}."
    return Imported(message=message, records=records, changed=changed)


CLINICAL_FIELDS = {
    "hpv": ("HPV", {value: value.capitalize() for value in get_args(Hpv)}),
    "cytology": ("Cytology", {value: value for value in get_args(Cytology)}),
    "zone": ("Transformation zone", {value: f"Type {value}" for value in get_args(Zone)}),
    "histology": ("Histology", {"normal": "Normal", "LSIL": "LSIL", "HSIL": "HSIL or worse"}),
}
