"""Prometheus metrics. They hold no patient data."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from dicom_node.ledger.database import Ledger
from dicom_node.ledger.tables import State, Study


class Metrics(Collector):
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self.ledger.read() as session:
            counts = dict(session.execute(select(Study.state, func.count()).group_by(Study.state)).all())
        studies = GaugeMetricFamily("scopenode_studies", "Studies in each state", labels=["state"])
        for state in State:
            studies.add_metric([state], counts.get(state, 0))
        yield studies
