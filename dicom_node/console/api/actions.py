"""These calls let an administrator act on one study, on many at once, or on a patient."""

from functools import partial
from typing import Annotated, Literal, Self

from fastapi import APIRouter
from pydantic import ConfigDict, Field, model_validator
from sqlalchemy.orm import Session

from dicom_node.console.api import MAX_ID, Body, Done, Etag, Id, Line, etags
from dicom_node.console.api.studies import Group, find, states_of
from dicom_node.console.auth.access import Administrator, StudyAdministrator, Visitor
from dicom_node.ledger.studies import actions, erasure, selection
from dicom_node.ledger.studies.selection import Action, Selection
from dicom_node.ledger.tables import State, Study
from dicom_node.typed_dates import typed_days
from models.plugins import PipelineName
lazy from dicom_node.ledger.studies.retraction import retract
lazy from dicom_node.results.writer import load_standard

MAX_NAMED = 10_000
REFUSALS_SHOWN = 3

router = APIRouter(tags=["Studies"])


class Routing(Body):
    pipeline: PipelineName
    keep: actions.Keep | None = None
    """Where images contradict each other, keep those that came first, or the correction."""


class Retraction(Body):
    reason: Line
    """The destinations are told this reason."""
    superseded: bool = False
    """Withdraw only the reports that the newest has replaced."""
    send_nothing: bool = False
    """Tell no destination, as for a study that the PACS has deleted."""


class BulkAction(Body):
    """A bulk action applies to the studies that meet all of the conditions which are given."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"action": "retry", "studies": [1, 2]}]})

    action: Literal["route", "retry", "resend", "retract", "discard"]
    studies: list[Annotated[int, Field(ge=1, le=MAX_ID)]] = Field([], max_length=MAX_NAMED)
    etags: dict[int, str] = Field({}, max_length=MAX_NAMED)
    """A study is refused if it no longer has the `etag` that is given here under its number."""
    state: State | Group | None = None
    date: Line | None = Field(None, examples=["2026-03-01..2026-03-31"])
    """The studies arrived on this day or these days, in the node's time zone."""
    before: int | None = Field(None, ge=1, le=MAX_ID)
    """Take only studies with a lower number, to spare those that have come since they were listed."""
    pipeline: PipelineName | None = None
    """The action `route` needs a pipeline."""
    keep: actions.Keep | None = None
    reason: Line | None = None
    """The action `retract` needs a reason."""
    superseded: bool = False
    send_nothing: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.action == "route" and not self.pipeline:
            raise ValueError("route needs a pipeline")
        if self.action == "retract" and not self.reason:
            raise ValueError("retract needs a reason")
        return self


class BulkOutcome(Done):
    done: list[int]
    refused: dict[int, str]
    """This says why each other study was left as it is."""


class PatientErasure(Body):
    patient_id: Line
    issuer: str | None = Field(None, max_length=200, pattern=r"^[^\x00-\x1f]*$")
    """Name the issuer if the ID is known under several. An empty one means that none is stated."""
    reason: Line


@router.post("/studies/{study_id}/route")
def route_a_study(study_id: Id, routing: Routing, visitor: StudyAdministrator, etag: Etag = None) -> Done:
    """Release a held or retracted study to a pipeline."""
    return _apply_to_one(visitor, study_id, etag, BulkAction(action="route", **dict(routing)))


@router.post("/studies/{study_id}/retry")
def retry_a_study(study_id: Id, visitor: StudyAdministrator, etag: Etag = None) -> Done:
    """Analyse a study again after a failure or a new bundle, and send what is owed."""
    return _apply_to_one(visitor, study_id, etag, BulkAction(action="retry"))


@router.post("/studies/{study_id}/resend")
def resend_a_report(study_id: Id, visitor: StudyAdministrator, etag: Etag = None) -> Done:
    """Send the newest report again, with the same UIDs."""
    return _apply_to_one(visitor, study_id, etag, BulkAction(action="resend"))


@router.post("/studies/{study_id}/retract")
def retract_reports(study_id: Id, why: Retraction, visitor: StudyAdministrator, etag: Etag = None) -> Done:
    """Withdraw the study's reports from each destination that has them."""
    return _apply_to_one(visitor, study_id, etag, BulkAction(action="retract", **dict(why)))


@router.post("/studies/{study_id}/discard")
def discard_a_study(study_id: Id, visitor: StudyAdministrator, etag: Etag = None) -> Done:
    """Stop all work on a study, and delete its images and results from the node."""
    return _apply_to_one(visitor, study_id, etag, BulkAction(action="discard"))


@router.post("/actions")
def act_on_many_studies(request: BulkAction, visitor: StudyAdministrator) -> BulkOutcome:
    """Apply an action to each study that it fits.

    By state or date, `discard` spares the studies that are kept for training.
    """
    selected = Selection(
        ids=request.studies,
        states=states_of(request.state) if request.state and request.state != "attention" else (),
        needs_attention=request.state == "attention",
        days=typed_days(request.date) if request.date else None,
        before=request.before,
        origins=visitor.account.origins,
        spare_training=request.action == "discard" and not request.studies,
    )
    with visitor.ledger.read() as session:
        ids = selected.find(session)
    action = _action(visitor, request)

    def act_unless_changed(session: Session, study: Study) -> str:
        etags.check_study(session, study, request.etags.get(study.id))
        return action(session, study)

    outcome = selection.apply(visitor.ledger, selected, ids, act_unless_changed)
    refused = {study_id: str(refusal) for study_id, refusal in outcome.refused.items()}
    sentences = [f"Done for {len(outcome.done)} of {len(ids)} {'study' if len(ids) == 1 else 'studies'}."]
    sentences += list(refused.values())[:REFUSALS_SHOWN]
    return BulkOutcome(message=" ".join(sentences), done=list(outcome.done), refused=refused)


@router.post("/patients/erase")
def erase_a_patient(request: PatientErasure, visitor: Administrator) -> Done:
    """Remove a patient's studies, labels and clinical data from the node, for good."""
    erased = erasure.erase(
        visitor.ledger, visitor.spool, request.patient_id, request.issuer, request.reason, visitor.actor
    )
    return Done(message=" ".join(erased.sentences()))


def _apply_to_one(visitor: Visitor, study_id: int, etag: str | None, request: BulkAction) -> Done:
    action = _action(visitor, request)
    with visitor.ledger.write() as session:
        return Done(message=action(session, find(session, visitor, study_id, etag)))


def _action(visitor: Visitor, request: BulkAction) -> Action:
    actor = visitor.actor
    match request.action:
        case "route":
            return partial(actions.route, pipeline=str(request.pipeline), actor=actor, keep=request.keep)
        case "retry":
            return partial(actions.retry, actor=actor)
        case "resend":
            return partial(actions.resend, actor=actor)
        case "discard":
            return partial(actions.discard, spool=visitor.spool, actor=actor)
        case "retract":
            load_standard()  # Otherwise the first notice would load it while the write lock is held.
            options = request.model_dump(include={"reason", "superseded", "send_nothing"})
            return partial(retract, spool=visitor.spool, actor=actor, **options)
