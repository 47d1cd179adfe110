"""This module serves the page on which a clinician signs a report."""

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from dicom_node.console.api import Id, sign_off, studies
from dicom_node.console.api.sign_off import Clinician
from dicom_node.console.rendering import render

router = APIRouter(include_in_schema=False)


@router.get("/studies/{study_id}/sign")
def sign(study_id: Id, visitor: Clinician) -> Response:
    report = sign_off.read_the_report_to_sign(study_id, visitor)
    study = studies.read_a_study(study_id, visitor)
    if study.reports[-1].version != report.version:  # It changed between the two readings.
        return RedirectResponse(f"/studies/{study_id}/sign", 303)
    return render(
        "sign_off",
        visitor,
        study=study,
        report=report,
        earlier=sign_off.read_the_earlier_examination(study_id, visitor),
        max_comment_length=sign_off.MAX_COMMENT_LENGTH,
    )
