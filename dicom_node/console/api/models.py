"""These calls show the installed bundles, and choose which is active or runs in shadow."""

from typing import Annotated, Any

from fastapi import APIRouter, Path
from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.console.api import Answer, Body, Done, Etag, Line, Time, etags
from dicom_node.console.auth.access import Administrator, Viewer, Visitor
from dicom_node.ledger.registry import bundle_store, bundles
from dicom_node.ledger.tables import InstalledBundle, Study
from models.card import Card
from models.plugins import PipelineName

Checksum = Annotated[str, Path(pattern=r"^[0-9a-f]{6,64}$")]

router = APIRouter(tags=["Models"])


class Reason(Body):
    reason: Line
    """The audit trail shows this reason."""


class ValidationRow(Answer):
    started_at: Time
    approver: str
    state: str
    checks: list[dict[str, Any]]


class Difference(Answer):
    study_id: int
    active_said: str
    candidate_said: str


class Comparison(Answer):
    """A comparison covers the studies that a bundle met in shadow, against one other bundle."""

    against: str
    """The bundle of this title was active then. `only_active` and `active_said` refer to it."""
    against_active: bool
    studies: int
    studies_differing: int
    assessed_by_both: int
    agreed: int
    only_active: int
    only_candidate: int
    waiting: int
    faults: dict[str, int]
    differences: list[Difference]


class Model(Answer):
    checksum: str
    etag: str = ""
    """An action can name this, to be refused if the pipeline's bundles have changed since."""
    card: Card
    installed_at: Time
    installed_by: str
    status: str
    validated: bool = False
    active: bool = False
    replaced: str | None = None
    """A roll-back returns to the bundle of this title."""
    would_lose: list[str] = Field([])
    """The active bundle serves these outputs, and this one does not."""
    shadow: bool
    comparison: Comparison | None = None
    """It covers the studies of all origins, so a limited account gets none."""
    validations: list[ValidationRow]


@router.get("/models")
def list_models(visitor: Viewer) -> list[Model]:
    """List the installed bundles. The active ones come first."""
    with visitor.ledger.read() as session:
        models = [_model(session, visitor, bundle) for bundle in bundles.installed(session)]
        quoted = [
            each.study_id for model in models if model.comparison for each in model.comparison.differences
        ]
        uids = session.scalars(select(Study.study_uid).where(Study.id.in_(quoted))).all()
    visitor.saw("study.listed", uids)
    return sorted(models, key=lambda model: (model.active, model.installed_at), reverse=True)


@router.post("/models/{checksum}/activate")
def activate_a_model(checksum: Checksum, visitor: Administrator, etag: Etag = None) -> Done:
    """Make a bundle active. Workers change over without a restart, and existing reports stay."""
    _check_files(visitor, checksum)
    with visitor.ledger.write() as session:
        bundle = bundles.find(session, checksum)
        _check_etag(session, bundle.pipeline, etag)
        bundles.activate(session, bundle, visitor.actor)
        return Done(message=f"{bundle.title} is active, {bundle.status}.")


@router.post("/models/{checksum}/shadow")
def run_a_model_in_shadow(checksum: Checksum, visitor: Administrator, etag: Etag = None) -> Done:
    """Compare a bundle with the active one on new studies. Its results are sent nowhere."""
    _check_files(visitor, checksum)
    with visitor.ledger.write() as session:
        bundle = bundles.find(session, checksum)
        _check_etag(session, bundle.pipeline, etag)
        bundles.start_shadow(session, bundle, visitor.actor)
    return Done(message=f"{bundle.title} runs in shadow.")


@router.post("/models/{checksum}/withdraw")
def withdraw_a_validation(checksum: Checksum, why: Reason, visitor: Administrator, etag: Etag = None) -> Done:
    """End a bundle's validation, so that its new results are for research use again."""
    with visitor.ledger.write() as session:
        bundle = bundles.find(session, checksum)
        _check_etag(session, bundle.pipeline, etag)
        bundles.withdraw_validation(session, bundle, why.reason, visitor.actor)
    return Done(message=f"{bundle.title} is for research use again.")


@router.post("/pipelines/{pipeline}/roll-back")
def roll_back(pipeline: PipelineName, visitor: Administrator, etag: Etag = None) -> Done:
    """Undo the pipeline's last activation."""
    with visitor.ledger.write() as session:
        _check_etag(session, pipeline, etag)
        bundle = bundles.roll_back(session, pipeline, visitor.actor)
        bundle_store.ready(visitor.spool.root, bundle.checksum)  # A damaged bundle undoes the transaction.
        return Done(message=f"{bundle.title} is active again, {bundle.status}.")


@router.post("/pipelines/{pipeline}/stop-shadow")
def stop_the_shadow(pipeline: PipelineName, visitor: Administrator, etag: Etag = None) -> Done:
    """Stop the pipeline's shadow runs. What has been compared is kept."""
    with visitor.ledger.write() as session:
        _check_etag(session, pipeline, etag)
        bundle = bundles.stop_shadow(session, pipeline, visitor.actor)
    return Done(message=f"{bundle.title} no longer runs in shadow.")


def _check_etag(session: Session, pipeline: PipelineName, seen: str | None) -> None:
    etags.check(seen, etags.of_pipeline(session, pipeline), "The choice of models")


def _check_files(visitor: Visitor, name: str) -> None:
    """Refuse a bundle whose files are damaged. Hashing them takes too long for a writing transaction."""
    with visitor.ledger.read() as session:
        checksum = bundles.find(session, name).checksum
    bundle_store.ready(visitor.spool.root, checksum)


def _model(session: Session, visitor: Visitor, bundle: InstalledBundle) -> Model:
    model = Model.model_validate(bundle)
    history = bundles.activation_history(session, bundle.pipeline)
    model.etag = etags.of_pipeline(session, bundle.pipeline)
    model.validated = bundle.validation is not None
    model.would_lose = bundles.lost_outputs(session, bundle)
    model.active = history[:1] == [bundle]
    if model.active and len(history) > 1:
        model.replaced = history[1].title
    if not visitor.account.origins and (summary := bundles.shadow_summary(session, bundle)):
        model.comparison = Comparison.model_validate(summary)
    return model
