"""The HTTP endpoints for monitoring. They hold no patient data; any other path needs a login."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route

from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import State, Study


class StudyCounts(Collector):
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self.ledger.read() as session:
            counts = dict(session.execute(select(Study.state, func.count()).group_by(Study.state)).all())
        studies = GaugeMetricFamily("scopenode_studies", "Studies in each state", labels=["state"])
        for state in State:
            studies.add_metric([state], counts.get(state, 0))
        yield studies


def create_app(ledger: Ledger) -> Starlette:
    def health(_: Request) -> Response:
        with ledger.read() as session:
            session.scalar(select(Study.id).limit(1))
        return JSONResponse({"status": "ok"})

    def metrics(_: Request) -> Response:
        return Response(generate_latest(StudyCounts(ledger)), media_type=CONTENT_TYPE_LATEST)

    def database_fails(_: Request, __: Exception) -> Response:
        return JSONResponse({"status": "the database is unavailable"}, 503)

    unauthorised = JSONResponse({"detail": "A login is required."}, 401, {"WWW-Authenticate": "Bearer"})
    return Starlette(
        routes=[Route("/healthz", health), Route("/metrics", metrics), Mount("", unauthorised)],
        exception_handlers={SQLAlchemyError: database_fails},
    )
