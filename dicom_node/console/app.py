"""The HTTP endpoints for monitoring. They hold no patient data; any other path needs a login."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route

from dicom_node.console.metrics import Metrics
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import Study


def create_app(ledger: Ledger) -> Starlette:
    def health(_: Request) -> Response:
        with ledger.read() as session:
            session.scalar(select(Study.id).limit(1))
        return JSONResponse({"status": "ok"})

    def metrics(_: Request) -> Response:
        return Response(generate_latest(Metrics(ledger)), media_type=CONTENT_TYPE_LATEST)

    def database_fails(_: Request, __: Exception) -> Response:
        return JSONResponse({"status": "the database is unavailable"}, 503)

    unauthorised = JSONResponse({"detail": "A login is required."}, 401, {"WWW-Authenticate": "Bearer"})
    return Starlette(
        routes=[Route("/healthz", health), Route("/metrics", metrics), Mount("", unauthorised)],
        exception_handlers={SQLAlchemyError: database_fails},
    )
