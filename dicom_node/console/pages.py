"""This module serves the console's pages. Each shows what the API returns, and posts its forms to it."""

from itertools import groupby
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlencode

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse

from dicom_node.console import trail
from dicom_node.console.address import own_path
from dicom_node.console.api import (
    MAX_ID,
    Id,
    accounts,
    health,
    models,
    quality,
    review,
    rooms,
    sign_off,
    studies,
)
from dicom_node.console.api.clinical import CLINICAL_FIELDS, Sender
from dicom_node.console.api.studies import Search
from dicom_node.console.auth.access import Administrator, Anyone, Reviewer, Viewer, settings_of
from dicom_node.console.reference import operations
from dicom_node.console.rendering import render
from dicom_node.console.reservations import Reservations
from dicom_node.ledger.tables import State
from dicom_node.ledger.tables.accounts import Role
from models.plugins import PIPELINES, SPECS, PipelineName

MONTHS_SHOWN = 12

Skip = Annotated[int, Query(ge=0, le=100_000)]
Position = Annotated[int, Query(ge=1, le=MAX_ID)]

router = APIRouter(include_in_schema=False)


@router.get("/login")
def login(request: Request, destination: Annotated[str, Query(alias="next")] = "/") -> Response:
    has_provider = settings_of(request).oidc is not None
    return render("login", None, destination=own_path(destination), has_provider=has_provider, fault=None)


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
    return render("worklist", visitor, worklist=found, search=search, link=link, states=list(State))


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
def audit_trail(
    study_id: Id, visitor: Viewer, topic: trail.Topic | Literal[""] = "", q: str = ""
) -> Response:
    """Show a study's audit trail in words, narrowed to a topic and to the lines that mention a text."""
    found = studies.read_a_study(study_id, visitor)
    entries = trail.entries(studies.read_its_audit_trail(study_id, visitor))
    shown = [entry for entry in entries if topic in ("", entry.topic) and entry.mentions(q)]
    return render("audit", visitor, study=found, entries=shown, topics=list(trail.TITLES), topic=topic, q=q)


@router.get("/rooms")
def all_rooms(visitor: Viewer) -> Response:
    return render("rooms", visitor, rooms=rooms.list_rooms(visitor))


@router.get("/rooms/{key}")
def room(key: str, visitor: Viewer) -> Response:
    return render("room", visitor, room=rooms.find(key, visitor))


@router.get("/review")
def review_queue(visitor: Reviewer, pipeline: PipelineName = PIPELINES[0]) -> Response:
    return render("queue", visitor, pipeline=pipeline, offers=review.list_images_to_review(visitor, pipeline))


@router.get("/review/next")
def next_to_review(visitor: Reviewer, pipeline: PipelineName = PIPELINES[0], skip: Skip = 0) -> Response:
    """Lead to the most uncertain image that no colleague has open, and reserve it."""
    reservations: Reservations = visitor.request.app.state.reservations
    with reservations.lock:
        for offer in review.list_images_to_review(visitor, pipeline, skip, limit=1):
            position = offer.frame.position
            reservations.reserve(visitor.actor, offer.study_id, position)
            address = f"/studies/{offer.study_id}/review?skip={skip}&position={position}#{position}"
            return RedirectResponse(address, 303)
    return RedirectResponse(f"/review?pipeline={pipeline}", 303)


@router.get("/studies/{study_id}/review")
def review_a_study(
    study_id: Id, visitor: Reviewer, skip: Skip | None = None, position: Position | None = None
) -> Response:
    """Show the review page. With `skip`, it follows the queue through all studies."""
    found = studies.read_a_study(study_id, visitor)
    if found.route not in SPECS or found.needs_choice or all(frame.purged for frame in found.frames):
        raise HTTPException(
            400, f"Study {study_id} cannot be reviewed: it is held, or its images are purged."
        )
    if position and not visitor.is_background:
        visitor.request.app.state.reservations.reserve(visitor.actor, study_id, position)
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
    base_url = (visitor.settings.console_url or str(visitor.request.base_url)).rstrip("/")
    return render("api", visitor, info=schema["info"], **operations(schema, base_url))
