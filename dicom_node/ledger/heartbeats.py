"""This module records which workers are alive, and which bundles they have loaded."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from dicom_node.ledger.tables import Heartbeat, now

INTERVAL_SECONDS = 5
SILENCE = timedelta(seconds=4 * INTERVAL_SECONDS)


def beat(session: Session, worker: str, bundles: Mapping[str, str]) -> None:
    """Record that a worker is alive.

    `bundles` names a bundle for each pipeline that the worker serves, and is empty once it has stopped.
    """
    session.execute(delete(Heartbeat).where(Heartbeat.worker == worker))
    session.add_all(
        Heartbeat(worker=worker, pipeline=pipeline, bundle=bundle, seen_at=now())
        for pipeline, bundle in bundles.items()
    )


def alive(session: Session, pipeline: str) -> Sequence[Heartbeat]:
    """List the heartbeats of the pipeline's workers that were heard from lately."""
    return session.scalars(
        select(Heartbeat).filter_by(pipeline=pipeline).where(Heartbeat.seen_at > now() - SILENCE)
    ).all()
