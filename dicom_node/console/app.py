"""Puts the console together: pages, the JSON API, and the two endpoints for monitoring."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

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
from dicom_node.errors import cause, is_outage, log_bug
from dicom_node.network.ingest import Ingest
from models.errors import ScopeNodeError
from models.spec import LabelError

DESCRIPTION = (
    "All that the console does, as JSON. Send a token from `scopenode users token` in the header "
    "`Authorization: Bearer TOKEN`. Times are UTC. An error is an object whose `detail` names the cause."
)

log = logging.getLogger(__name__)


def create_app(ingest: Ingest, problems: Callable[[], list[str]]) -> FastAPI:
    app = FastAPI(
        title="ScopeNode API",
        description=DESCRIPTION,
        version=__version__,
        openapi_url=None,  # `pages` serves it, behind the login.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.settings = ingest.settings
    app.state.ledger = ingest.ledger
    app.state.spool = ingest.spool
    app.state.ingest = ingest
    app.state.problems = problems
    app.state.views, app.state.failures = Recent(VIEW_SECONDS), Recent(login.THROTTLE_SECONDS)
    app.include_router(_monitoring(Metrics(ingest.ledger, ingest.settings, problems), problems))
    for part in studies, pictures, actions, review, clinical, models, quality, health, accounts, login:
        app.include_router(part.router, prefix="/api")
    app.include_router(stow.router)
    app.include_router(pages.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app.add_middleware(ExplainFailures)
    app.add_middleware(Guard)
    for kind in HTTPException, RequestValidationError, ScopeNodeError:
        app.add_exception_handler(kind, _explain)
    return app


def _monitoring(metrics: Metrics, problems: Callable[[], list[str]]) -> APIRouter:
    """Return the endpoints that hold no patient data, and need no login."""
    router = APIRouter(include_in_schema=False)

    @router.get("/healthz")
    async def is_healthy() -> Response:
        """It runs in the event loop, so that it answers even while every thread waits for the ledger."""
        if found := problems():
            return JSONResponse({"status": "failing", "problems": found}, 503)
        return JSONResponse({"status": "ok"})

    @router.get("/metrics")
    def measure() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    return router


class ExplainFailures:
    """Answers for any other error. Starlette would raise it on, to be logged with its values."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
        except Exception as error:
            with suppress(RuntimeError):  # The answer may have begun.
                await _explain(Request(scope), error)(scope, receive, send)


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
    elif isinstance(error, LabelError):
        status, detail = 422, str(error)
    elif isinstance(error, ScopeNodeError):
        status, detail = 400, str(error)
    elif is_outage(error):
        log.warning("The console cannot use the database or the spool: %s", cause(error))
        status, detail = 503, "The database or the spool is unavailable. The node's log says why."
    else:
        log_bug("The console", error)
        status, detail = 500, "ScopeNode failed, through no fault of this request. Its log says where."
    if request.method != "GET" or "text/html" not in request.headers.get("Accept", ""):
        return JSONResponse({"detail": detail}, status, headers)
    if status == 401 and (not request.url.path.startswith("/api/") or request.url.path == "/api/docs"):
        return RedirectResponse(f"/login?{urlencode({'next': request.url.path})}", 303)
    return render("error", None, status, detail=detail, code=status)
