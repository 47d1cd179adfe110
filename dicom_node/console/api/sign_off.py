"""These endpoints let a clinician read and sign a report, and anyone download it as a PDF."""

from collections.abc import Sequence
from datetime import date
from typing import Annotated

from fastapi import APIRouter, HTTPException, Response
from pydantic import Field, StrictInt, StrictStr, StringConstraints
from pydicom import dcmread
from sqlalchemy.orm import Session

from dicom_node.console.api import Answer, Body, Done, Id
from dicom_node.console.api.studies import find
from dicom_node.console.auth.access import Viewer, Visitor, allowed
from dicom_node.console.pictures.strokes import strokes_of
from dicom_node.isolation import in_subprocess
from dicom_node.ledger.studies import findings, history, sign_offs
from dicom_node.ledger.tables import Result, SignOff, State, Study
from dicom_node.results.verification import Drawing, Point, Stroke, Verification
from models.plugins import SPECS

Clinician = Annotated[Visitor, allowed("sign")]
MAX_COMMENT_LENGTH = 1000

router = APIRouter(tags=["Sign-off"])


class FormEntries(Body):
    entries: dict[str, StrictInt | StrictStr] = Field({}, max_length=100)
    """These are the values of the report form, by the items' names."""


class Signature(FormEntries):
    version: int
    """The signature is refused unless this is still the report's current version."""
    reject: bool = False
    """Without this, the model's result is amended if any value or drawing differs, and otherwise accepted."""
    comment: Annotated[
        str,
        StringConstraints(
            strip_whitespace=True, max_length=MAX_COMMENT_LENGTH, pattern=r"^[^\x00-\x09\x0b-\x1f\x7f]*$"
        ),
    ] = ""
    drawings: list[Drawing] = Field([], max_length=500)


class CheckedEntries(Answer):
    entries: dict[str, int | str]
    """These are the entries with all that they imply."""
    totals: dict[str, int]


class ModelMarks(Answer):
    position: int
    outline: list[Stroke]
    sites: list[Point]


class ReportToSign(Answer):
    version: int
    statement: str
    """This is the model's headline."""
    model_entries: dict[str, int | str]
    marks: list[ModelMarks]
    """These are the model's outlines and biopsy sites, in the form that a drawing takes."""
    opens_at: int
    """This is the position of the most affected image."""
    verification: Verification | None
    """It is set if this version is already signed."""


class ChangeRow(Answer):
    title: str
    before: str | None
    now: str | None
    trend: str | None


class EarlierExamination(Answer):
    study_id: int
    examined: date
    summary: str
    is_signed: bool
    validated: bool
    changes: Sequence[ChangeRow]
    pictures: list[tuple[str, str]]
    """These are the caption and the address of each examination's most affected image, where it is kept."""


@router.get("/studies/{study_id}/sign-off")
def read_the_report_to_sign(study_id: Id, visitor: Viewer) -> ReportToSign:
    """Return the model's answers as the values of the report form, and any signature that the report has."""
    with visitor.ledger.read() as session:
        study = find(session, visitor, study_id)
        if reason := sign_offs.obstacle(session, study):
            raise HTTPException(409, f"Study {study_id} cannot be signed: {reason}.")
        spec = SPECS[study.route]
        frames = findings.frames(session, study)
        shown = sign_offs.shown_report(session, study, frames)
        signed = sign_offs.of_current_report(session, study)
        version = study.reports[-1].version
        verification = sign_offs.verification_of(signed) if signed else None
    visitor.saw("study.viewed", [study.study_uid])
    found = {frame.position: frame.finding for frame in frames if frame.finding}
    marked = {
        place: each for place, each in found.items() if spec.outlines_lesions and (each.region or each.sites)
    }
    outlines = in_subprocess(strokes_of, [each.region for each in marked.values()]) if marked else []
    return ReportToSign(
        version=version,
        statement=shown.statement,
        model_entries=dict(spec.report_form.model_entries(shown.summary)),
        marks=[
            ModelMarks(position=position, outline=outline, sites=[(site.x, site.y) for site in finding.sites])
            for (position, finding), outline in zip(marked.items(), outlines, strict=True)
        ],
        opens_at=max(found, key=lambda position: found[position].severity, default=1),
        verification=verification,
    )


@router.post("/studies/{study_id}/sign-off/check")
def check_entries(study_id: Id, given: FormEntries, visitor: Clinician) -> CheckedEntries:
    """Work out the totals and all else that some entries imply, and store nothing. It needs a clinician."""
    with visitor.ledger.read() as session:
        spec = SPECS.get(find(session, visitor, study_id).route)
    if spec is None:
        raise HTTPException(409, f"Study {study_id} has no pipeline.")
    entries = spec.report_form.checked(given.entries)
    return CheckedEntries(entries=dict(entries), totals=spec.report_form.totals(entries))


@router.post("/studies/{study_id}/sign-off")
def sign_the_report(study_id: Id, signature: Signature, visitor: Clinician) -> Done:
    """Sign a report. It needs a clinician who has logged in: a program's token cannot sign."""
    if visitor.credential.kind != "session":
        raise HTTPException(403, "A person must sign. Log in to the console.")
    try:
        with visitor.ledger.write() as session:
            decision = sign_offs.sign(
                session,
                find(session, visitor, study_id),
                visitor.account,
                signature.version,
                signature.reject,
                signature.entries,
                signature.comment,
                signature.drawings,
            )
    except sign_offs.StaleReportError as error:
        raise HTTPException(409, str(error)) from error
    return Done(message=f"You have signed study {study_id}, with the model's result {decision}.")


@router.get("/studies/{study_id}/earlier")
def read_the_earlier_examination(study_id: Id, visitor: Viewer) -> EarlierExamination | None:
    """Return the patient's last examination of this kind before this one, and what has changed since."""
    with visitor.ledger.read() as session:
        now = history.examination(session, find(session, visitor, study_id))
        before = history.earlier(session, now, *visitor.limit()) if now else None
        if not (now and before):
            return None
        pictures = {f"{before.examined}": before.study, f"{now.examined} (this study)": now.study}
        answer = EarlierExamination(
            study_id=before.study.id,
            examined=before.examined,
            summary=before.study.reports[-1].summary,
            is_signed=before.is_signed,
            validated=before.study.reports[-1].validated,
            changes=[ChangeRow.model_validate(change) for change in history.changes(before, now)],
            pictures=[
                (caption, address)
                for caption, study in pictures.items()
                if (address := _most_affected_picture(session, study))
            ],
        )
    visitor.saw("study.listed", [before.study.study_uid])
    return answer


@router.get(
    "/studies/{study_id}/report.pdf",
    response_class=Response,
    responses={200: {"content": {"application/pdf": {}}}},
)
def download_the_report(study_id: Id, visitor: Viewer) -> Response:
    """Return the current report as a PDF of one page."""
    with visitor.ledger.read() as session:
        study = find(session, visitor, study_id)
        pdf = _current_pdf(study)
    if pdf is None:
        raise HTTPException(404, f"Study {study_id} has no current PDF: it is held, purged or not reported.")
    if not visitor.spool.is_intact(pdf.path, pdf.sha256):
        raise HTTPException(410, "The node's copy of this PDF is damaged. Retry the study to write it again.")
    visitor.saw("report.downloaded", [study.study_uid])
    document = dcmread(visitor.spool.root / pdf.path)
    disposition = f'attachment; filename="study-{study_id}-v{pdf.first_version}.pdf"'
    return Response(
        document.EncapsulatedDocument[: document.EncapsulatedDocumentLength],
        media_type="application/pdf",
        headers={"Content-Disposition": disposition},
    )


@router.get("/acceptance")
def list_decisions_by_month(visitor: Viewer) -> list[sign_offs.Acceptance]:
    """Count how often clinicians accepted, amended and rejected each model's reports, by device and month."""
    with visitor.ledger.read() as session:
        return sign_offs.acceptance(session, *visitor.limit(SignOff.study_id))


def _most_affected_picture(session: Session, study: Study) -> str | None:
    assessed = [(frame.finding.severity, frame) for frame in findings.frames(session, study) if frame.finding]
    if not assessed:
        return None
    _, frame = max(assessed, key=lambda pair: pair[0])
    return None if frame.image.purged else f"/api/images/{frame.image.id}/frames/{frame.frame}"


def actions_for(study_id: int, visitor: Visitor) -> dict[str, bool]:
    """Tell a study's page whether to offer signing, and whether to offer the PDF."""
    with visitor.ledger.read() as session:
        study = find(session, visitor, study_id)
        can_sign = visitor.account.may("sign") and not sign_offs.obstacle(session, study)
        return {"can_sign": can_sign, "has_pdf": _current_pdf(study) is not None}


def _current_pdf(study: Study) -> Result | None:
    """Return the PDF of a study's current report, unless it is gone or its patient is in doubt."""
    report = study.current_report
    if not report or study.hold or study.state == State.HELD or report.identity is not study.identity:
        return None
    pdfs = (each for each in report.results if each.kind == "PDF" and not (each.is_notice or each.purged))
    return next(pdfs, None)
