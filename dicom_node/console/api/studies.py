"""These calls return the worklist, and all that is known of one study."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query
from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from sqlalchemy import ColumnElement, func, or_, select
from sqlalchemy.orm import Session

from dicom_node.clinical.records import Record
from dicom_node.console.api import MAX_ID, PRINTABLE, Answer, Id, Time
from dicom_node.console.api.labels import ReviewRow, review_row
from dicom_node.console.auth.access import Viewer
from dicom_node.ledger import audit
from dicom_node.ledger.audit import reasons
from dicom_node.ledger.studies import clinical, findings, identity, lifecycle, origins, retention, selection
from dicom_node.ledger.studies.findings import ListedFrame, Particulars
from dicom_node.ledger.studies.sign_offs import WAITS_FOR_SIGNATURE
from dicom_node.ledger.tables import Conclusion, Delivery, Image, Report, Result, Review, State, Study
from dicom_node.typed_dates import typed_days
from models.findings import BiopsySite, Measure, NotAssessed, RegionKind, Trait
from models.plugins import SPECS, PipelineName
from models.spec import LabelValue

Group = Literal["attention", "in progress", "done"]
GROUPS: dict[Group, set[State]] = {
    "attention": lifecycle.NEED_A_PERSON,
    "in progress": lifecycle.IN_PROGRESS,
    "done": set(State) - lifecycle.NEED_A_PERSON - lifecycle.IN_PROGRESS,
}
UNSETTLED = {State.RECEIVING, State.ANALYSING, State.HELD, State.FAILED}
MAX_WORDS = 6

router = APIRouter(prefix="/studies", tags=["Studies"])


class Search(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    q: str = Field("", max_length=200, pattern=PRINTABLE)
    """Give parts of a name, Patient ID or accession number, or a whole Study Instance UID."""
    state: State | Group | Literal["", "unsigned"] = ""
    """With `unsigned`, it lists the reports that wait for a clinician's signature."""
    pipeline: PipelineName | Literal[""] = ""
    device: str | None = Field(None, max_length=1000, pattern=PRINTABLE)
    date: str = Field("", max_length=50, pattern=PRINTABLE)
    """Give the day of arrival in the node's time zone, or two days joined by `..`."""
    before: int = Field(MAX_ID, ge=1, le=MAX_ID)
    """For the next page, give the `next` of this one."""
    limit: int = Field(50, ge=1, le=200)


class StudyRow(Answer):
    id: int
    study_uid: str
    patient_name: str
    patient_id: str
    accession_number: str
    received_at: Time
    device: str
    route: str
    """The route is a pipeline, "hold" or "unknown"."""
    state: State
    reason: str | None = Field(validation_alias=AliasChoices("explanation", "reason"))
    for_training: bool
    images: int = 0
    summary: str | None = None
    """The summary is that of the newest report, unless that is retracted."""
    outdated: bool = False
    """The study has been reopened or held since that report."""
    signed: bool = False
    """A clinician has signed that report."""
    validated: bool = False
    """False means that the summary is for research use."""


class Worklist(Answer):
    studies: list[StudyRow]
    next: int | None
    counts: dict[State, int]
    """These count all studies, whatever the search."""


class FrameRow(Answer):
    position: int
    """Frames are numbered in capture order, from 1."""
    image_id: int
    sop_instance_uid: str
    frame: int
    purged: bool
    review: ReviewRow | None
    assessed: bool = False
    statement: str
    positive: bool | None = None
    measurements: dict[Measure, float] = Field({})
    """The last one is what the statement rests on."""
    traits: dict[Trait, str] = Field({})
    outline: RegionKind | None = None
    sites: Sequence[BiopsySite] = ()
    suggested_labels: dict[str, LabelValue | None] = Field({})
    """The model's answer amounts to these labels, which a reviewer can confirm."""


class ReportRow(Answer):
    version: int
    created_at: Time
    summary: str
    bundle_checksum: str | None
    validated: bool
    retracted: str | None


class DeliveryRow(Answer):
    version: int
    destination: str
    kind: str
    state: str
    reason: str | None
    results: int


class AuditRow(Answer):
    id: int
    at: Time
    action: str
    actor: str
    detail: dict[str, Any]


class IdentityRow(Answer):
    status: str
    """The status is `current`, `former` (the same patient's) or `other`."""
    patient_id: str
    issuer: str
    name: str
    birth_date: str
    sex: str
    accession_number: str
    images: int


class StudyDetail(StudyRow):
    route_reason: str
    conflicts: list[str]
    needs_choice: bool
    """Some conflicts are open, so routing it needs `keep`."""
    identities: list[IdentityRow]
    origins: list[str]
    expires_in_days: float | None
    """The study's files are deleted after this many days, if that is in sight."""
    viewer_url: str | None
    reports: list[ReportRow]
    particulars: Particulars | None
    """The newest report says this beside its summary."""
    frames: list[FrameRow]
    clinical: Record
    """These values were entered or imported. Those from the images' headers are in `particulars`."""
    deliveries: list[DeliveryRow]


@router.get("")
def list_studies(search: Annotated[Search, Query()], visitor: Viewer) -> Worklist:
    """The newest first."""
    wanted = select(Study).where(*_conditions(search)).order_by(Study.id.desc()).limit(search.limit + 1)
    with visitor.ledger.read() as session:
        found = session.scalars(wanted).all()
        rows = _rows(session, found[: search.limit])
        counts = dict(session.execute(select(Study.state, func.count()).group_by(Study.state)).all())
    visitor.saw("study.listed", [row.study_uid for row in rows])
    return Worklist(studies=rows, next=rows[-1].id if len(found) > len(rows) else None, counts=counts)


@router.get("/{study_id}")
def read_a_study(study_id: Id, visitor: Viewer) -> StudyDetail:
    """Return a study's reports, each image's finding and reviews, its clinical data and deliveries."""
    with visitor.ledger.read() as session:
        study = find(session, study_id)
        [row] = _rows(session, [study])
        reviewed = findings.labels(session, study)
        conclusion = (
            session.get(Conclusion, study.id)
            if row.summary and study.reports[-1].kind == "findings"
            else None
        )
        conflicts = select(Image.conflict).where(Image.study_id == study.id).distinct()
        detail = StudyDetail(
            **dict(row),
            route_reason=study.route_reason,
            conflicts=[conflict.sentence for conflict in session.scalars(conflicts) if conflict],
            needs_choice=bool(lifecycle.open_conflicts(session, study)),
            identities=_identities(session, study),
            origins=sorted(origins.of_study(session, study)),
            expires_in_days=retention.days_left(session, visitor.settings, study),
            viewer_url=_viewer_url(visitor.settings.viewer_url, study),
            reports=[
                ReportRow.model_validate(report) for report in study.reports if report.kind != "withdrawal"
            ],
            particulars=Particulars.model_validate_json(conclusion.particulars) if conclusion else None,
            frames=[
                frame_row(each, reviewed.get((each.image.id, each.frame)), study.route)
                for each in findings.frames(session, study)
            ],
            clinical=clinical.record_of(session, study),
            deliveries=_deliveries(session, study),
        )
    visitor.saw("study.viewed", [detail.study_uid])
    return detail


@router.get("/{study_id}/audit")
def read_its_audit_trail(study_id: Id, visitor: Viewer) -> list[AuditRow]:
    """Return a study's audit rows, the oldest first."""
    with visitor.ledger.read() as session:
        uid = find(session, study_id).study_uid
    visitor.saw("study.viewed", [uid])
    with visitor.ledger.read() as session:
        events = audit.trail(session, uid)
        return [
            AuditRow(
                id=event.id,
                at=datetime.fromisoformat(event.at),
                action=event.action,
                actor=event.actor,
                detail=detail,
            )
            for event, detail in zip(events, reasons.details(session, events), strict=True)
        ]


def find(session: Session, study_id: int) -> Study:
    """Return the study with this number, or answer 404."""
    if study := session.get(Study, study_id):
        return study
    raise HTTPException(404, f"There is no study {study_id}.")


def states_of(name: State | Group) -> set[State]:
    """Return the states of a group, or the one state that is named."""
    return {name} if isinstance(name, State) else GROUPS[name]


def frame_row(frame: ListedFrame, review: Review | None, pipeline: str) -> FrameRow:
    values: dict[str, Any] = {"statement": "No current report covers this image"}
    if finding := frame.finding:
        values = dict(finding) | {"assessed": True, "outline": finding.region and finding.region.kind}
    elif isinstance(frame.outcome, NotAssessed):
        values = {"statement": f"Not assessed: {frame.outcome.reason}"}
    if frame.outcome and pipeline in SPECS:
        values["suggested_labels"] = SPECS[pipeline].model_labels(frame.outcome)
    return FrameRow(
        position=frame.position,
        image_id=frame.image.id,
        sop_instance_uid=frame.image.sop_instance_uid,
        frame=frame.frame,
        purged=frame.image.purged,
        review=review_row(review, pipeline) if review else None,
        **values,
    )


def _conditions(search: Search) -> list[ColumnElement[bool]]:
    conditions = [Study.id < search.before]
    if search.state == "unsigned":
        conditions.append(WAITS_FOR_SIGNATURE)
    elif search.state:
        states = states_of(search.state)
        # Most studies are done. Asked for by name, SQLite would sort them all to find the newest.
        is_common = bool(states & {State.DELIVERED, State.KEPT})
        conditions.append(Study.state.not_in(set(State) - states) if is_common else Study.state.in_(states))
    if search.date:
        conditions.append(selection.received_on(*typed_days(search.date)))
    if search.pipeline:
        conditions.append(Study.route == search.pipeline)
    if search.device is not None:
        conditions.append(Study.device == search.device)
    searched = Study.patient_name + " " + Study.patient_id + " " + Study.accession_number
    for word in search.q.replace("^", " ").replace(",", " ").split()[:MAX_WORDS]:
        # SQLite knows no case beyond ASCII.
        spellings = {
            each.encode().lower().decode() for each in (word, word.lower(), word.upper(), word.title())
        }
        matches = (searched.icontains(spelling, autoescape=True) for spelling in spellings)
        conditions.append(or_(Study.study_uid == word, *matches))
    return conditions


def _rows(session: Session, studies: Sequence[Study]) -> list[StudyRow]:
    rows = {study.id: StudyRow.model_validate(study) for study in studies}
    images = select(Image.study_id, func.count()).where(Image.study_id.in_(rows)).group_by(Image.study_id)
    for study_id, count in session.execute(images):
        rows[study_id].images = count
    for report in session.scalars(select(Report).where(Report.study_id.in_(rows)).order_by(Report.version)):
        rows[report.study_id].summary = None if report.retraction_id else report.summary
        rows[report.study_id].outdated = report.study.state in UNSETTLED or report.study.hold is not None
        rows[report.study_id].validated = report.validated
        rows[report.study_id].signed = bool(report.sign_off_id and not report.retraction_id)
    return list(rows.values())


def _identities(session: Session, study: Study) -> list[IdentityRow]:
    counts = identity.image_counts(session, study)
    return [
        IdentityRow(
            **asdict(each.values) | {"issuer": each.values.stated_issuer},
            status=each.status,
            images=counts.get(each.id, 0),
        )
        for each in study.identities
    ]


def _deliveries(session: Session, study: Study) -> list[DeliveryRow]:
    alike = Report.version, Delivery.destination, Result.kind, Delivery.state, Delivery.reason
    counted = select(*alike, func.count().label("results")).select_from(Report).join(Result).join(Delivery)
    own = counted.where(Report.study_id == study.id).group_by(*alike)
    return list(map(DeliveryRow.model_validate, session.execute(own.order_by(alike[0].desc(), *alike[1:3]))))


def _viewer_url(template: str | None, study: Study) -> str | None:
    for name in "study_uid", "accession_number", "patient_id":
        template = template and template.replace(f"{{{name}}}", quote(getattr(study, name), safe=""))
    return template
