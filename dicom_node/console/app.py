"""This module assembles the console from its pages, its JSON API and its endpoints for monitoring."""

from collections.abc import Callable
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
from dicom_node.console import pages, sign_off_pages, single_sign_on, stow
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
    rooms,
    sign_off,
    studies,
)
from dicom_node.console.auth.access import SESSION_LIMIT, VIEW_SECONDS, RecentEvents
from dicom_node.console.auth.guard import Guard
from dicom_node.console.error_messages import status_and_detail
from dicom_node.console.metrics import Metrics
from dicom_node.console.rendering import render
from dicom_node.console.reservations import Reservations
from dicom_node.console.room.watcher import RoomWatcher
from dicom_node.network.ingest import Ingest
from models.errors import ScopeNodeError

DESCRIPTION = (
    "The API offers all that the console does, as JSON. An administrator makes a program's token on the "
    "Accounts page. Send it in the header `Authorization: Bearer TOKEN`. Times are UTC. An error is an "
    "object whose `detail` names the cause."
)


def create_app(ingest: Ingest, problems: Callable[[], list[str]]) -> FastAPI:
    """Build the console's application. `problems` lists what keeps the node from working."""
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
    app.state.views = RecentEvents(VIEW_SECONDS)
    app.state.views_by_login = RecentEvents(SESSION_LIMIT.total_seconds())
    app.state.reservations = Reservations()
    app.state.room_watcher = RoomWatcher(ingest.ledger, ingest.spool, problems)
    app.state.failures = RecentEvents(login.THROTTLE_SECONDS)
    app.include_router(_monitoring(Metrics(ingest.ledger, ingest.settings, problems), problems))
    for part in studies, pictures, rooms, actions, review, clinical, models, quality, health, accounts, login:
        app.include_router(part.router, prefix="/api")
    app.include_router(stow.router)
    app.include_router(sign_off.router, prefix="/api")
    app.include_router(sign_off_pages.router)
    app.include_router(single_sign_on.router)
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
        """Answer from the event loop, which works even while every thread waits for the ledger."""
        if found := problems():
            return JSONResponse({"status": "failing", "problems": found}, 503)
        return JSONResponse({"status": "ok"})

    @router.get("/metrics")
    def measure() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    return router


class ExplainFailures:
    """This middleware answers for any error that has no handler.

    Starlette would raise the error again, and it would be logged with its values.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
        except Exception as error:
            with suppress(RuntimeError):  # The answer may have begun.
                await _explain(Request(scope), error)(scope, receive, send)


def _explain(request: Request, error: Exception) -> Response:
    """Answer with an error's cause: as a page for a browser, and otherwise as JSON."""
    status, detail = status_and_detail(error)
    if request.method != "GET" or "text/html" not in request.headers.get("Accept", ""):
        headers = error.headers if isinstance(error, HTTPException) else None
        return JSONResponse({"detail": detail}, status, headers)
    if status == 401 and (not request.url.path.startswith("/api/") or request.url.path == "/api/docs"):
        return RedirectResponse(f"/login?{urlencode({'next': request.url.path})}", 303)
    return render("error", None, status, detail=detail, code=status)
