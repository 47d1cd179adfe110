"""Which workers are alive, and with which bundles."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from dicom_node.ledger.tables import Heartbeat, now

INTERVAL_SECONDS = 5
SILENCE = timedelta(seconds=4 * INTERVAL_SECONDS)


def beat(session: Session, worker: str, bundles: Mapping[str, str]) -> None:
    """`bundles` names one for each pipeline that the worker serves, and none once it has stopped."""
    session.execute(delete(Heartbeat).where(Heartbeat.worker == worker))
    session.add_all(
        Heartbeat(worker=worker, pipeline=pipeline, bundle=bundle, seen_at=now())
        for pipeline, bundle in bundles.items()
    )


def alive(session: Session, pipeline: str) -> Sequence[Heartbeat]:
    return session.scalars(
        select(Heartbeat).filter_by(pipeline=pipeline).where(Heartbeat.seen_at > now() - SILENCE)
    ).all()
