"""These calls take HPV, cytology, transformation zone and histology from people and laboratory systems."""

import hashlib
import json
import tempfile
import zipfile
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Annotated, get_args

from fastapi import APIRouter, Form, Query, UploadFile
from pydantic import BeforeValidator, ConfigDict, Field

from dicom_node.clinical.exports import Export, read_export, read_rows
from dicom_node.clinical.records import Record, parse_record
from dicom_node.console.api import MAX_ID, PRINTABLE, Answer, Body, Done, Id, Line
from dicom_node.console.api.studies import find
from dicom_node.console.auth.access import Administrator, Reviewer, Visitor, allowed
from dicom_node.errors import UserError
from dicom_node.isolation import in_subprocess
from dicom_node.ledger import audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.studies import clinical
from dicom_node.settings import Settings
from dicom_node.settings.laboratory import Histology
from models.findings import Cytology, Hpv, Zone

MAX_UNPACKED_BYTES = 30_000_000
MAX_RECORDS = 1000
COLUMNS = {"accession_number": "accession number", "patient_id": "patient ID", "sample_date": "sample date"}
"""These fields of a request have other names as columns of an export."""

Sender = Annotated[Visitor, allowed("send clinical data")]

router = APIRouter(tags=["Clinical data"])


class Values(Body):
    """Common spellings are understood, as in an export."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_max_length=200)

    hpv: str | None = Field(None, examples=["positive"])
    """This is positive or negative, or names the genotypes, as in "HPV 16 positive"."""
    cytology: str | None = Field(None, examples=["ASC-US"])
    """This is NILM, ASC-US, LSIL, ASC-H, HSIL, SCC, AGC or AIS."""
    zone: str | None = Field(None, examples=["2"])
    """The type of transformation zone is 1, 2 or 3."""
    histology: str | None = Field(None, examples=["CIN2"])
    """This is normal, LSIL, HSIL, cancer or not biopsied. It is a label, and never a model's input."""


def _from_hidden_field(value: object) -> object:
    return json.loads(value) if isinstance(value, str) and len(value) < 1000 else value


class Correction(Values):
    shown: Annotated[Record | None, BeforeValidator(_from_hidden_field)] = None
    """This is the study's `clinical` as you read it. With it, only what you changed is saved."""


class Result(Values):
    patient_id: Line = Field(examples=["000123"])
    issuer: Line | None = None
    """This is the Issuer of Patient ID."""
    sample_date: Line | None = Field(None, examples=["2026-03-01"])
    accession_number: Line | None = Field(None, examples=["A1234"])
    """With the colposcopy's own, no sample date is needed."""
    status: Line | None = Field(None, examples=["final"])
    """This is preliminary, final, corrected or cancelled."""


class Imported(Done):
    records: int
    changed: int
    account: list[str]
    """These lines say what was read and, except to a sender, what matched."""
    rows: dict[str, int] | None = None
    """So many rows are `matched`, `waiting` and `nearly` matching. A sender is not told."""


class WaitingRecord(Answer):
    id: int
    patient_id: str
    issuer: str
    accession_number: str
    sample_date: date | None
    values: Record
    summary: str
    nearly_matches: bool
    reason: str


class Waiting(Answer):
    records: list[WaitingRecord]
    has_more: bool


class Removal(Body):
    ids: list[Annotated[int, Field(ge=1, le=MAX_ID)]] = Field(min_length=1, max_length=MAX_RECORDS)


@router.post("/clinical")
def post_results(
    results: Annotated[list[Result], Field(max_length=MAX_RECORDS)], visitor: Sender
) -> Imported:
    """Add to what is on file, before or after the images. If one is bad, none is taken. For senders too."""
    rows = []
    for number, result in enumerate(results, 1):
        written = result.model_dump(exclude_none=True)
        rows.append((str(number), {COLUMNS.get(name, name): value for name, value in written.items()}))
    export = read_rows(Path("The request"), rows, "record", visitor.settings.laboratory)
    sha256 = hashlib.sha256(repr(rows).encode()).hexdigest()
    return _import(visitor.ledger, export, sha256, visitor.actor, visitor.account.may("view"))


@router.post("/clinical/file")
def upload_an_export(
    file: UploadFile, visitor: Sender, encoding: Annotated[str, Form(pattern=r"^[\w -]{0,40}$")] = ""
) -> Imported:
    """Import a CSV or Excel file of up to 2 MB, as `scopenode clinical` reads it. For senders too."""
    name = file.filename or "The file"
    may_view = visitor.account.may("view")
    return in_subprocess(
        _import_file, visitor.settings, file.file.read(), name, encoding, visitor.actor, may_view
    )


@router.get("/clinical/waiting")
def list_waiting_records(
    visitor: Administrator,
    patient_id: Annotated[str, Query(max_length=200, pattern=PRINTABLE)] = "",
    limit: Annotated[int, Query(ge=1, le=MAX_RECORDS)] = 50,
) -> Waiting:
    """List the records that belong to no colposcopy, the newest patients first. For administrators."""
    with visitor.ledger.read() as session:
        found = list(islice(clinical.waiting_records(session, patient_id), limit + 1))
    records = []
    for row, match in found[:limit]:
        values = Record.model_validate_json(row.values)
        records.append(
            WaitingRecord(
                id=row.id,
                patient_id=row.patient_id,
                issuer=row.issuer,
                accession_number=row.accession_number,
                sample_date=row.sampled_on,
                values=values,
                summary=values.summary,
                nearly_matches=match.state == "nearly",
                reason=match.reason,
            )
        )
    if records:
        with visitor.ledger.write() as session:
            audit.record(session, "clinical.listed", None, visitor.actor, rows=len(records))
    return Waiting(records=records, has_more=len(found) > limit)


@router.post("/clinical/waiting/remove")
def remove_waiting_records(removal: Removal, visitor: Administrator) -> Done:
    """Remove waiting records. One that a colposcopy has taken meanwhile stays. For administrators."""
    ids = sorted(set(removal.ids))
    removed = clinical.remove_waiting(visitor.ledger, ids, visitor.actor)
    others = " The others are gone, or belong to a study now." if removed < len(ids) else ""
    return Done(message=f"Records removed: {removed}.{others}")


@router.post("/studies/{study_id}/clinical")
def correct_clinical_data(study_id: Id, values: Correction, visitor: Reviewer) -> Done:
    """Set one study's values: one that is left out is removed, unless `shown` lacks it too. For reviewers."""
    try:
        written = values.model_dump(exclude_none=True, exclude={"shown"})
        record = parse_record(written, visitor.settings.laboratory)
    except ValueError as fault:
        raise UserError(f"{fault}.") from fault
    with visitor.ledger.write() as session:
        study = find(session, visitor, study_id)
        reported_anew = clinical.correct(session, study, record, visitor.actor, values.shown)
    return Done(
        message="Saved. The study gets a new report." if reported_anew else "Saved. The report stands."
    )


def _import_file(
    settings: Settings, content: bytes, name: str, encoding: str, actor: str, may_view: bool
) -> Imported:
    with tempfile.TemporaryDirectory(dir=settings.data_dir) as folder:
        path = Path(folder) / ("upload.xlsx" if content.startswith(b"PK\x03\x04") else "upload.csv")
        path.write_bytes(content)
        try:
            if _unpacked_size(path) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} is too large once unpacked. Import it with `scopenode clinical`.")
            export = read_export(path, settings.laboratory, encoding)
        except UserError as error:
            raise UserError(str(error).replace(str(path), name)) from error
    return _import(Ledger(settings), export, hashlib.sha256(content).hexdigest(), actor, may_view)


def _unpacked_size(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as workbook:
            return sum(part.file_size for part in workbook.infolist())
    except zipfile.BadZipFile:  # Text, or a fault that reading it explains.
        return 0


def _import(ledger: Ledger, export: Export, sha256: str, actor: str, may_view: bool) -> Imported:
    outcome = clinical.import_export(ledger, export, sha256, actor)
    answer = Imported(
        message=f"Records read: {len(export.results)}. New or changed: {outcome.changed}.",
        records=len(export.results),
        changed=outcome.changed,
        account=export.notes,
    )
    if may_view:  # A sender must not learn who has had a colposcopy.
        counts = export.rows_by_state(outcome.matches)
        answer.message += f" Studies to be reported anew: {outcome.reopened}."
        answer.account += export.account(outcome.matches)
        answer.rows = {state: counts[state] for state in ("matched", "waiting", "nearly")}
    return answer


CLINICAL_FIELDS = {
    "hpv": ("HPV", {value: value.capitalize() for value in get_args(Hpv)}),
    "cytology": ("Cytology", {value: value for value in get_args(Cytology)}),
    "zone": ("Transformation zone", {value: f"Type {value}" for value in get_args(Zone)}),
    "histology": ("Histology", {value: value[0].upper() + value[1:] for value in get_args(Histology)}),
}
