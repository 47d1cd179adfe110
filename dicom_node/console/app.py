"""Puts the console together: pages, the JSON API, and the two endpoints for monitoring."""

import logging
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlencode

import click
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException

from dicom_node import __version__
from dicom_node.console import pages, stow
from dicom_node.console.api import (
    accounts,
    actions,
    clinical,
    health,
    login,
    models,
    pictures,
    quality,
    review,
    studies,
)
from dicom_node.console.auth.access import VIEW_SECONDS, Recent
from dicom_node.console.auth.guard import Guard
from dicom_node.console.metrics import Metrics
from dicom_node.console.rendering import render
from dicom_node.errors import cause
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.tables import Study
from dicom_node.network.ingest import Ingest
from dicom_node.settings import Settings

DESCRIPTION = (
    "All that the console does, as JSON. Send a token from `scopenode users token` in the header "
    "`Authorization: Bearer TOKEN`. Times are UTC. An error is an object whose `detail` names the cause."
)

log = logging.getLogger(__name__)


def create_app(settings: Settings, ledger: Ledger, spool: Spool) -> FastAPI:
    app = FastAPI(
        title="ScopeNode API",
        description=DESCRIPTION,
        version=__version__,
        openapi_url=None,  # `pages` serves it, behind the login.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.settings, app.state.ledger, app.state.spool = settings, ledger, spool
    app.state.ingest = Ingest(settings, ledger, spool)
    app.state.views, app.state.failures = Recent(VIEW_SECONDS), Recent(login.THROTTLE_SECONDS)
    app.include_router(_monitoring(settings, ledger))
    for part in studies, pictures, actions, review, clinical, models, quality, health, accounts, login:
        app.include_router(part.router, prefix="/api")
    app.include_router(stow.router)
    app.include_router(pages.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app.add_middleware(Guard)
    for kind in HTTPException, RequestValidationError, click.ClickException, SQLAlchemyError:
        app.add_exception_handler(kind, _explain)
    return app


def _monitoring(settings: Settings, ledger: Ledger) -> APIRouter:
    """It holds no patient data, and needs no login."""
    router, metrics = APIRouter(include_in_schema=False), Metrics(ledger, settings)

    @router.get("/healthz")
    def is_alive() -> dict[str, str]:
        with ledger.read() as session:
            session.scalar(select(Study.id).limit(1))
        return {"status": "ok"}

    @router.get("/metrics")
    def measure() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    return router


def _explain(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError):
        faults = [
            f"{' '.join(map(str, fault['loc'][1:])) or 'body'}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()[:20]
        ]
        status, detail = 422, "\n".join(faults).encode(errors="replace").decode()
    elif isinstance(error, click.ClickException):
        status, detail = 400, error.message
    else:
        log.warning("The console cannot use the database: %s", cause(error))
        status, detail = 503, "The database is unavailable. The node's log says why."
    if request.method != "GET" or "text/html" not in request.headers.get("Accept", ""):
        return JSONResponse({"detail": detail}, status, headers)
    if status == 401 and (not request.url.path.startswith("/api/") or request.url.path == "/api/docs"):
        return RedirectResponse(f"/login?{urlencode({'next': request.url.path})}", 303)
    return render("error", None, status, detail=detail, code=status)
