"""What an administrator can do to a study."""

from fastapi import APIRouter

from dicom_node.console.access import Administrator
from dicom_node.console.api import Body, Done, Id, Line
from dicom_node.console.api.studies import find
from dicom_node.ledger import actions
from models.card import PipelineName

router = APIRouter(prefix="/studies/{study_id}", tags=["Studies"])


class Routing(Body):
    pipeline: PipelineName
    without_conflicts: bool = False
    """Leave out images that contradict earlier ones."""


class Reason(Body):
    reason: Line
    """It enters the audit log, so it must name no patient."""


@router.post("/route")
def route_a_study(study_id: Id, routing: Routing, visitor: Administrator) -> Done:
    """Release a held study to a pipeline. For administrators."""
    with visitor.ledger.write() as session:
        study = find(session, study_id)
        actions.route(session, study, routing.pipeline, visitor.actor, routing.without_conflicts)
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
