"""What an administrator can do to a study."""

from typing import Literal

from fastapi import APIRouter

from dicom_node.console.api import Body, Done, Id, Line
from dicom_node.console.api.studies import find
from dicom_node.console.auth.access import Administrator
from dicom_node.ledger.studies import actions
from models.card import PipelineName

router = APIRouter(prefix="/studies/{study_id}", tags=["Studies"])


class Routing(Body):
    pipeline: PipelineName
    keep: Literal["first", "corrected"] | None = None
    """Where images contradict each other: those that came first, or the correction that came last."""


class Retraction(Body):
    reason: Line
    """It goes to the destinations."""
    superseded: bool = False
    """Withdraw only the reports that the newest has replaced."""


@router.post("/route")
def route_a_study(study_id: Id, routing: Routing, visitor: Administrator) -> Done:
    """Release a held or retracted study to a pipeline. For administrators."""
    with visitor.ledger.write() as session:
        study = find(session, study_id)
        if routing.keep == "corrected":
            from dicom_node.ledger.studies.retraction import adopt_correction

            adopt_correction(session, visitor.spool, study, visitor.actor)
        actions.route(session, study, routing.pipeline, visitor.actor, routing.keep is not None)
    return Done(message=f"Study {study_id} goes to the {routing.pipeline} pipeline.")


@router.post("/retry")
def retry_a_study(study_id: Id, visitor: Administrator) -> Done:
    """Analyse it again after a failure or a new bundle, and send what is owed. For administrators."""
    with visitor.ledger.write() as session:
        actions.retry(session, find(session, study_id), visitor.actor)
    return Done(message=f"Study {study_id} will be tried again.")


@router.post("/resend")
def resend_a_report(study_id: Id, visitor: Administrator) -> Done:
    """Send the newest report again, with the same UIDs. For administrators."""
    with visitor.ledger.write() as session:
        actions.resend(session, find(session, study_id), visitor.actor)
    return Done(message=f"The report of study {study_id} will be sent again.")


@router.post("/retract")
def retract_reports(study_id: Id, why: Retraction, visitor: Administrator) -> Done:
    """Withdraw the study's reports from each destination that has them. For administrators."""
    from dicom_node.ledger.studies.retraction import retract  # Brings in the writers of results.

    with visitor.ledger.write() as session:
        count = retract(
            session, visitor.spool, find(session, study_id), why.reason, visitor.actor, why.superseded
        )
    return Done(message=f"Reports withdrawn: {count}.")
