"""This module serves the console's pages. Each shows what the API returns, and posts its forms to it."""

import re
from itertools import groupby
from typing import Annotated, Any, get_args
from urllib.parse import urlencode

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import RedirectResponse

from dicom_node.console.api import Id, accounts, health, models, quality, review, sign_off, studies
from dicom_node.console.api.clinical import CLINICAL_FIELDS, Sender
from dicom_node.console.api.studies import GROUPS, Search
from dicom_node.console.auth.access import Administrator, Anyone, Reviewer, Viewer
from dicom_node.console.reference import operations
from dicom_node.console.rendering import render
from dicom_node.ledger.tables import State
from dicom_node.ledger.tables.accounts import Role
from models.plugins import SPECS, PipelineName

MONTHS_SHOWN = 12

Skip = Annotated[int, Query(ge=0, le=100_000)]

router = APIRouter(include_in_schema=False)


@router.get("/login")
def login(destination: Annotated[str, Query(alias="next")] = "/") -> Response:
    is_ours = re.fullmatch(r"(/[\w-]+)+", destination)
    return render("login", None, destination=destination if is_ours else "/")


@router.get("/welcome")
def welcome() -> Response:
    return render("welcome", None)


@router.get("/password")
def password(visitor: Anyone) -> Response:
    return render("password", visitor)


@router.get("/")
def worklist(search: Annotated[Search, Query()], visitor: Viewer) -> Response:
    def link(**changes: Any) -> str:
        changed = search.model_copy(update={"before": Search().before} | changes)
        return f"/?{urlencode(changed.model_dump(exclude_defaults=True))}"

    found = studies.list_studies(search, visitor)
    groups: dict[str, int] = {
        name: sum(found.counts.get(state, 0) for state in states) for name, states in GROUPS.items()
    }
    groups["unsigned"] = sign_off.count_unsigned(visitor)
    return render(
        "worklist", visitor, worklist=found, search=search, groups=groups, link=link, states=list(State)
    )


@router.get("/studies/{study_id}")
def study(study_id: Id, visitor: Viewer) -> Response:
    return render(
        "study",
        visitor,
        study=studies.read_a_study(study_id, visitor),
        fields=CLINICAL_FIELDS,
        earlier=sign_off.read_the_earlier_examination(study_id, visitor),
        offers=sign_off.actions_for(study_id, visitor),
    )


@router.get("/studies/{study_id}/audit")
def audit_trail(study_id: Id, visitor: Viewer) -> Response:
    """Neighbouring rows of one kind, such as a study's images arriving, are folded into one."""
    found, events = studies.read_a_study(study_id, visitor), studies.read_its_audit_trail(study_id, visitor)
    runs = [list(run) for _, run in groupby(events, lambda event: (event.action, event.actor))]
    return render("audit", visitor, study=found, runs=runs)


@router.get("/review")
def review_queue(visitor: Reviewer, pipeline: PipelineName = "uc") -> Response:
    return render("queue", visitor, pipeline=pipeline, offers=review.list_images_to_review(visitor, pipeline))


@router.get("/review/next")
def next_to_review(visitor: Reviewer, pipeline: PipelineName = "uc", skip: Skip = 0) -> Response:
    for offer in review.list_images_to_review(visitor, pipeline, skip, limit=1):
        return RedirectResponse(f"/studies/{offer.study_id}/review?skip={skip}#{offer.frame.position}", 303)
    return RedirectResponse(f"/review?pipeline={pipeline}", 303)


@router.get("/studies/{study_id}/review")
def review_a_study(study_id: Id, visitor: Reviewer, skip: Skip | None = None) -> Response:
    """Show the review page. With `skip`, it follows the queue through all studies."""
    found = studies.read_a_study(study_id, visitor)
    if found.route not in SPECS or found.needs_choice or all(frame.purged for frame in found.frames):
        raise HTTPException(
            400, f"Study {study_id} cannot be reviewed: it is held, or its images are purged."
        )
    return render("review", visitor, study=found, skip=skip)


@router.get("/clinical")
def clinical(visitor: Sender) -> Response:
    return render("clinical", visitor, fields=CLINICAL_FIELDS)


@router.get("/models")
def installed_models(visitor: Viewer) -> Response:
    return render(
        "models",
        visitor,
        models=models.list_models(visitor),
        acceptance=sign_off.list_decisions_by_month(visitor),
    )


@router.get("/devices")
def devices(visitor: Viewer) -> Response:
    """Show each device's latest months. The devices that are marked come first."""
    months = quality.list_devices_by_month(visitor)
    histories = [
        list(history)[::-1][:MONTHS_SHOWN]
        for _, history in groupby(months, lambda row: (row.device, row.pipeline))
    ]
    histories.sort(
        key=lambda rows: (rows[0].often_not_assessed or rows[0].often_corrected, rows[0].month), reverse=True
    )
    return render("devices", visitor, histories=histories, limits=quality)


@router.get("/health")
def node_health(visitor: Viewer) -> Response:
    return render("health", visitor, health=health.read_the_health(visitor))


@router.get("/accounts")
def all_accounts(visitor: Administrator) -> Response:
    return render("accounts", visitor, accounts=accounts.list_accounts(visitor), roles=get_args(Role))


@router.get("/api/openapi.json")
def api_schema(visitor: Anyone) -> dict[str, Any]:
    schema: dict[str, Any] = visitor.request.app.openapi()
    return schema


@router.get("/api/docs")
def api_reference(visitor: Anyone) -> Response:
    schema = api_schema(visitor)
    return render("api", visitor, info=schema["info"], **operations(schema))
