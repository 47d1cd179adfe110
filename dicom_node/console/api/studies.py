"""These calls return the worklist, and all that is known of one study."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import date, datetime
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query
from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from dicom_node.clinical.records import Record
from dicom_node.console.api import MAX_ID, PRINTABLE, Answer, Id, Time, etags, labels
from dicom_node.console.api.labels import ReviewRow
from dicom_node.console.auth.access import Viewer, Visitor
from dicom_node.ledger import audit
from dicom_node.ledger.audit import reasons
from dicom_node.ledger.folding import folded_words
from dicom_node.ledger.studies import clinical, findings, identity, lifecycle, origins, retention, selection
from dicom_node.ledger.studies.consensus import Consensus
from dicom_node.ledger.studies.findings import ListedFrame, ReportDetails
from dicom_node.ledger.studies.sign_offs import WAITS_FOR_SIGNATURE
from dicom_node.ledger.tables import Conclusion, Delivery, Image, Report, Result, State, Study, StudyIdentity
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
PICTURES_PER_IDENTITY = 12

router = APIRouter(prefix="/studies", tags=["Studies"])


class Search(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    q: str = Field("", max_length=200, pattern=PRINTABLE)
    """Give parts of a name, Patient ID or accession number, or a whole Study Instance UID."""
    state: State | Group | Literal["", "unsigned"] = ""
    """With `unsigned`, it lists the reports that wait for a clinician's signature."""
    pipeline: PipelineName | Literal[""] = ""
    device: str | None = Field(None, max_length=1000, pattern=PRINTABLE)
    examined: str = Field("", max_length=50, pattern=PRINTABLE)
    """Give the day of the examination, or two days joined by `..`."""
    date: str = Field("", max_length=50, pattern=PRINTABLE)
    """Give the day of arrival in the node's time zone, or two days joined by `..`."""
    before: int = Field(MAX_ID, ge=1, le=MAX_ID)
    """For the next page, give the `next` of this one."""
    limit: int = Field(50, ge=1, le=200)


class StudyRow(Answer):
    id: int
    etag: str = ""
    """An action can name this, to be refused if the study has changed since."""
    study_uid: str
    patient_name: str
    patient_id: str
    other_patient_ids: list[str] = Field([])
    """The study had these IDs before a correction, or some of its images bear them."""
    accession_number: str
    examined_on: date | None
    received_at: Time
    device: str
    route: str
    """The route is a pipeline, "hold" or "unknown"."""
    state: State
    reason: str | None = Field(validation_alias=AliasChoices("explanation", "reason"))
    needs_attention: bool = False
    withdrawal_undelivered: bool = False
    """A destination still has results that were retracted, and could not be told."""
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
    """These count all studies that the account sees, whatever the search."""
    matches: dict[str, int]
    """The search finds this many studies in `all` states, and in each group of them."""


class FrameRow(Answer):
    position: int
    """Frames are numbered in capture order, from 1."""
    image_id: int
    sop_instance_uid: str
    frame: int
    purged: bool
    seconds: float | None = None
    """A clip's frame lies this far into the clip."""
    review: ReviewRow | None = None
    """No reviewer disputes these labels. The row names the latest reviewer."""
    reviews: list[ReviewRow] = Field([])
    """Each reviewer's own labels are listed here."""
    disputed: list[str] = Field([])
    """Reviewers contradict each other on the labels of these names, which are therefore not used."""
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
    caption: str = ""
    """The caption gives the most specific of those labels in words, such as a grade."""

    @property
    def severity(self) -> tuple[bool, list[LabelValue], float]:
        """Return a key that orders frames by the model's answer, then its grades, then its probability."""
        grades = [label for label in self.suggested_labels.values() if type(label) is int]
        return bool(self.positive), list(grades), next(reversed(self.measurements.values()), -1.0)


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
    image_ids: list[int]
    """These are the first of its images that the node still has."""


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
    particulars: ReportDetails | None
    """The newest report says this beside its summary."""
    frames: list[FrameRow]
    clinical: Record
    """These values were entered or imported. Those from the images' headers are in `particulars`."""
    deliveries: list[DeliveryRow]


@router.get("")
def list_studies(search: Annotated[Search, Query()], visitor: Viewer) -> Worklist:
    """List the studies that a search finds, the newest first."""
    searched = _conditions(search)
    conditions = [*visitor.limit(), *searched]
    wanted = select(Study).where(Study.id < search.before, *conditions, *_in_state(search.state))
    with visitor.ledger.read() as session:
        counts = _count_by_state(session, *visitor.limit())
        matching = _count_by_state(session, *conditions) if searched else counts
        matches: dict[str, int] = {
            name: sum(matching.get(state, 0) for state in states) for name, states in GROUPS.items()
        }
        matches["all"] = sum(matching.values())
        found: Sequence[Study] = []
        matches["unsigned"] = 0
        if matching:  # A search that finds nothing need not read the table again.
            matches["attention"] = sum(
                _count_by_state(session, selection.NEEDS_ATTENTION, *conditions).values()
            )
            matches["unsigned"] = sum(_count_by_state(session, WAITS_FOR_SIGNATURE, *conditions).values())
            found = session.scalars(wanted.order_by(Study.id.desc()).limit(search.limit + 1)).all()
        rows = _rows(session, found[: search.limit])
    visitor.saw("study.listed", [row.study_uid for row in rows])
    return Worklist(
        studies=rows, next=rows[-1].id if len(found) > len(rows) else None, counts=counts, matches=matches
    )


@router.get("/{study_id}")
def read_a_study(study_id: Id, visitor: Viewer) -> StudyDetail:
    """Return a study's reports, each image's finding and reviews, its clinical data and deliveries."""
    with visitor.ledger.read() as session:
        study = find(session, visitor, study_id)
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
            needs_choice=bool(lifecycle.open_conflicts(session, study) or study.announced),
            identities=_identities(session, study),
            origins=sorted(origins.of_study(session, study)),
            expires_in_days=retention.days_left(session, visitor.settings, study),
            viewer_url=_viewer_url(visitor.settings.viewer_url, study),
            reports=[
                ReportRow.model_validate(report) for report in study.reports if report.kind != "withdrawal"
            ],
            particulars=ReportDetails.model_validate_json(conclusion.particulars) if conclusion else None,
            frames=[
                frame_row(each, reviewed.get((each.image.id, each.frame)), study.route)
                for each in findings.frames(session, study)
            ],
            clinical=clinical.record_of(session, study),
            deliveries=_deliveries(session, study),
        )
    visitor.saw("study.viewed", [detail.study_uid], every_time=True)
    return detail


@router.get("/{study_id}/audit")
def read_its_audit_trail(study_id: Id, visitor: Viewer) -> list[AuditRow]:
    """Return a study's audit rows, the oldest first."""
    with visitor.ledger.read() as session:
        uid = find(session, visitor, study_id).study_uid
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


def find(session: Session, visitor: Visitor, study_id: int, etag: str | None = None) -> Study:
    """Return the visitor's study with this number. With an etag, refuse if it has changed since."""
    if not (study := session.scalar(select(Study).where(Study.id == study_id, *visitor.limit()))):
        raise HTTPException(404, f"There is no study {study_id}.")
    etags.check_study(session, study, etag)
    return study


def states_of(name: State | Group) -> set[State]:
    """Return the states of a group, or the one state that is named."""
    return {name} if isinstance(name, State) else GROUPS[name]


def frame_row(frame: ListedFrame, consensus: Consensus | None, pipeline: str) -> FrameRow:
    """Return what the report and the reviewers say of one frame."""
    values: dict[str, Any] = {"statement": "No current report covers this image"}
    if finding := frame.finding:
        values = dict(finding) | {"assessed": True, "outline": finding.region and finding.region.kind}
    elif isinstance(frame.outcome, NotAssessed):
        values = {"statement": f"Not assessed: {frame.outcome.reason}"}
    if frame.outcome and pipeline in SPECS:
        values["suggested_labels"] = SPECS[pipeline].model_labels(frame.outcome)
        values["caption"] = labels.caption(SPECS[pipeline], values["suggested_labels"])
    if consensus:
        values["review"] = labels.agreed_row(SPECS[pipeline], consensus)
        values["reviews"] = labels.reviewers_rows(SPECS[pipeline], consensus)
        values["disputed"] = consensus.disputed
    return FrameRow(
        position=frame.position,
        image_id=frame.image.id,
        sop_instance_uid=frame.image.sop_instance_uid,
        frame=frame.frame,
        purged=frame.image.purged,
        seconds=frame.seconds,
        **values,
    )


def _in_state(name: State | Group | Literal["", "unsigned"]) -> list[ColumnElement[bool]]:
    if not name:
        return []
    if name == "unsigned":
        return [WAITS_FOR_SIGNATURE]
    if name == "attention":
        return [selection.NEEDS_ATTENTION]
    states = states_of(name)
    # Most studies are done. Asked for by name, SQLite would sort them all to find the newest.
    is_common = bool(states & {State.DELIVERED, State.KEPT})
    return [Study.state.not_in(set(State) - states) if is_common else Study.state.in_(states)]


def _conditions(search: Search) -> list[ColumnElement[bool]]:
    """Translate a search, apart from its state and its page, into conditions on studies."""
    conditions = []
    if search.date:
        conditions.append(selection.received_on(*typed_days(search.date)))
    if search.examined:
        conditions.append(Study.examined_on.between(*typed_days(search.examined)))
    if search.pipeline:
        conditions.append(Study.route == search.pipeline)
    if search.device is not None:
        conditions.append(Study.device == search.device)
    if words := folded_words(search.q)[:MAX_WORDS]:
        has_words = (StudyIdentity.search_text.contains(word, autoescape=True) for word in words)
        by_uid = select(Study.id).where(Study.study_uid == search.q.strip()).correlate(None)
        conditions.append(Study.id.in_(select(StudyIdentity.study_id).where(*has_words).union_all(by_uid)))
    return conditions


def _count_by_state(session: Session, *conditions: ColumnElement[bool]) -> dict[State, int]:
    counts = select(Study.state, func.count()).where(*conditions).group_by(Study.state)
    return dict(session.execute(counts).all())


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
    for study_id, etag in etags.of_studies(session, studies).items():
        rows[study_id].etag = etag
    for study_id in session.scalars(select(Study.id).where(Study.id.in_(rows), selection.NEEDS_ATTENTION)):
        rows[study_id].needs_attention = True
    for study_id in session.scalars(selection.UNDELIVERED_NOTICES.where(Report.study_id.in_(rows))):
        rows[study_id].withdrawal_undelivered = True
    patient_ids = select(StudyIdentity.study_id, StudyIdentity.patient_id).distinct()
    for study_id, patient_id in session.execute(patient_ids.where(StudyIdentity.study_id.in_(rows))):
        if patient_id not in ("", rows[study_id].patient_id):
            rows[study_id].other_patient_ids.append(patient_id)
    return list(rows.values())


def _identities(session: Session, study: Study) -> list[IdentityRow]:
    counts = identity.image_counts(session, study)
    in_spool = select(Image.id).where(~Image.purged).order_by(Image.id).limit(PICTURES_PER_IDENTITY)
    return [
        IdentityRow(
            **asdict(each.values) | {"issuer": each.values.stated_issuer},
            status=each.status,
            images=counts.get(each.id, 0),
            image_ids=list(session.scalars(in_spool.where(Image.identity_id == each.id))),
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
