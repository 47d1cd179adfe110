"""These calls show the state of queues, workers, peers and the disk."""

import shutil
from typing import Literal

from fastapi import APIRouter
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from dicom_node.console.api import Answer, Body, Done, Line, Time
from dicom_node.console.auth.access import Administrator, Viewer, Visitor
from dicom_node.errors import UserError
from dicom_node.ledger import audit, node_status
from dicom_node.ledger.heartbeats import SILENCE
from dicom_node.ledger.studies import deliveries, selection
from dicom_node.ledger.tables import Delivery, Heartbeat, Job, Report, Result, now
from dicom_node.network.clients.connect import probe
from dicom_node.settings.peers import Destination, Sender
from models.plugins import PIPELINES

router = APIRouter(tags=["Monitoring"])


class WorkerRow(Answer):
    worker: str
    bundle: str
    """This gives the title of the loaded bundle, or says why there is none."""
    seen_at: Time
    alive: bool = False


class Queue(Answer):
    pipeline: str
    waiting: int
    running: int
    pulled: int
    """This many of the waiting studies were pulled from the archive, and come after live ones."""
    waiting_since: Time | None
    """The oldest live study has waited since this time."""
    workers: list[WorkerRow]


class Peer(Answer):
    ae_title: str
    address: str
    is_destination: bool = False
    gets_results: bool = False
    allow_research: bool = False
    pending: int = 0
    """The peer has yet to take, or to commit to, this many results."""
    refused: int = 0
    fault: str | None = None


class Health(Answer):
    problems: list[str]
    """These keep the node from working. `/healthz` lists them too."""
    warnings: list[str]
    """These say which destinations are not getting what they are owed."""
    restore: Literal["waiting", "reconciling"] | None
    """After a restore, the node first sends nothing, and then compares each study with the PACS."""
    queues: list[Queue]
    peers: list[Peer]
    free_bytes: int
    total_bytes: int


class Echo(Body):
    ae_title: Line


@router.get("/health")
def read_the_health(visitor: Viewer) -> Health:
    """Return the queues and their workers, the peers and what they are owed, and the free space."""
    settings = visitor.settings
    disk = shutil.disk_usage(settings.spool)
    peers: list[Destination | Sender] = [*settings.destinations, *settings.senders]
    with visitor.ledger.read() as session:
        return Health(
            problems=visitor.request.app.state.problems(),
            warnings=delivery_warnings(session, visitor),
            restore=node_status.read(session).restore,
            queues=[_queue(session, visitor, pipeline) for pipeline in PIPELINES],
            peers=[_peer(session, visitor, peer) for peer in peers],
            free_bytes=disk.free,
            total_bytes=disk.total,
        )


@router.post("/health/echo")
def test_a_connection(echo: Echo, visitor: Administrator) -> Done:
    """Ask one of the configured destinations whether it is there."""
    destinations = {destination.ae_title: destination for destination in visitor.settings.destinations}
    if not (destination := destinations.get(echo.ae_title)):
        raise UserError(f"{echo.ae_title} is not among the destinations in the settings.")
    fault = probe(visitor.settings, destination)
    with visitor.ledger.write() as session:
        audit.record(session, "peer.tested", actor=visitor.actor, destination=str(destination), reason=fault)
    if fault:
        raise UserError(f"{destination}: {fault}")
    return Done(message=f"{destination} answers.")


def delivery_warnings(session: Session, visitor: Visitor) -> list[str]:
    """Say which destinations fail to take their results, and which have not heard of a retraction."""
    warnings = []
    own = _own_deliveries(visitor)
    for destination in visitor.settings.destinations:
        stuck = Delivery.destination == destination.ae_title, deliveries.IS_OPEN, Delivery.reason.is_not(None)
        if reason := session.scalar(select(Delivery.reason).where(*stuck, *own).limit(1)):
            warnings.append(f"Results are not reaching {destination.ae_title}: {reason}.")
    uninformed = selection.UNDELIVERED_NOTICES.with_only_columns(
        Delivery.destination, maintain_column_froms=True
    ).where(*visitor.limit(Report.study_id))
    for title in sorted(session.scalars(uninformed.distinct())):
        warnings.append(f"{title} has not got a withdrawal, and may still show results that were retracted.")
    return warnings


def _own_deliveries(visitor: Visitor) -> list[ColumnElement[bool]]:
    """Return the conditions that keep a query of deliveries to those of the visitor's studies."""
    results = select(Result.id).join(Report).where(Result.id == Delivery.result_id)
    return [results.where(condition).exists() for condition in visitor.limit(Report.study_id)]


def _queue(session: Session, visitor: Visitor, pipeline: str) -> Queue:
    idle = Job.lease.is_(None)
    jobs = select(
        func.count().filter(idle).label("waiting"),
        func.count().filter(~idle).label("running"),
        func.count().filter(idle, Job.bulk).label("pulled"),
        func.min(Job.due_at).filter(idle, ~Job.bulk).label("waiting_since"),
    )
    beats = (
        select(Heartbeat).where(Heartbeat.pipeline == pipeline).order_by(Heartbeat.seen_at.desc()).limit(50)
    )
    workers = [WorkerRow.model_validate(beat) for beat in session.scalars(beats)]
    for worker in workers:
        worker.alive = worker.seen_at > now() - SILENCE
    jobs = jobs.where(Job.pipeline == pipeline, *visitor.limit(Job.study_id))
    counts = session.execute(jobs).one()._asdict()
    return Queue(
        pipeline=pipeline, workers=sorted(workers, key=lambda each: (not each.alive, each.worker)), **counts
    )


def _peer(session: Session, visitor: Visitor, peer: Sender | Destination) -> Peer:
    row = Peer(ae_title=peer.ae_title, address=peer.host or "")
    if isinstance(peer, Destination):
        open_states = Delivery.state.in_(["pending", "stored", "refused"])
        owed = select(Delivery.state, func.count(), func.max(Delivery.reason)).group_by(Delivery.state)
        for state, count, reason in session.execute(
            owed.where(Delivery.destination == peer.ae_title, open_states, *_own_deliveries(visitor))
        ):
            if state == "refused":
                row.refused = count
            else:
                row.pending += count
                row.fault = row.fault or reason
        row.address = str(peer).removeprefix(f"{peer.ae_title}@")
        row.is_destination = True
        row.gets_results = bool(peer.results)
        row.allow_research = peer.allow_research
    return row
