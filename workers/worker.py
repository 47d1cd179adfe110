"""Takes studies from the ledger, and assesses their images as they arrive."""

import hashlib
import logging
import os
import socket
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta

from sqlalchemy import Select, select, update
from sqlalchemy.orm import Session

from dicom_node.errors import cause
from dicom_node.ledger import audit, heartbeats
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import jobs
from dicom_node.ledger.studies.jobs import Lease, LeaseLostError
from dicom_node.ledger.tables import Image, Job, State, Study, now
from dicom_node.results.assessment import FRAMES
from dicom_node.settings import Settings
from models.card import PipelineName
from workers import model_cache, shadow
from workers.analyst import BATCH_SIZE, Analyst
from workers.model_cache import ModelCache
from workers.reporter import ACTOR, Reporter, inputs_of

DRAFTING_LEAD = timedelta(seconds=0.7)

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ledger, self.spool = Ledger(settings, create=True), Spool(settings.spool)
        self.models, self.reporter = ModelCache(settings, self.ledger), Reporter(self.spool)

    def analyst(self, pipeline: PipelineName) -> Analyst:
        return self.models.active(pipeline)[0]

    def beat(self, pipelines: Iterable[PipelineName]) -> None:
        with self.ledger.write() as session:
            serving: dict[str, str] = {each: self.models.state(session, each) for each in pipelines}
            heartbeats.beat(session, f"{socket.gethostname()}:{os.getpid()}", serving)

    def work(self, pipeline: PipelineName) -> bool:
        """Attend to one study. Returns whether there was one."""
        if self.models.stands_aside(pipeline):
            return False
        lease = jobs.claim(self.ledger, pipeline)
        if lease is None:
            return shadow.work(self.models, pipeline)
        with lease.kept_alive(), suppress(LeaseLostError):
            try:
                self._attend(lease, pipeline)
            except LeaseLostError:
                raise
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                log.error("Study %d: %s at %s:%s", lease.study_id, cause(error), place.filename, place.lineno)
                lease.fail(f"the analysis failed ({cause(error)})")
        return True

    def _attend(self, lease: Lease, pipeline: PipelineName) -> None:
        """Assess what has arrived, and report if the study has closed. Images may arrive at any step."""
        while True:
            analyst, standing = self.models.active(pipeline)
            with lease.write() as (session, job, study):
                waiting = session.scalars(_unassessed(study, analyst).limit(BATCH_SIZE)).all()
                if (
                    not waiting
                    and study.state != State.ANALYSING
                    and not _is_about_to_close(session, job, study)
                ):
                    return _leave(session, job, study)
                if analyst.fault and model_cache.another_can_serve(session, pipeline):
                    return jobs.put_back(job)
                if job.bulk and jobs.live_work_waits(session, pipeline):
                    return jobs.put_back(job)
                inputs = None if waiting else inputs_of(session, study, analyst)
            if inputs is None:
                self._assess(lease, analyst, waiting)
            elif inputs.standing == standing and self.reporter.report(lease, analyst, inputs):
                return None

    def _assess(self, lease: Lease, analyst: Analyst, images: Sequence[Image]) -> None:
        assessed = analyst.assess([self.spool.root / image.path for image in images])
        with lease.write() as (session, job, study):
            job.attempts, study.reason = 1, None  # Progress: only failures in a row set a study aside.
            for image, frames in zip(images, assessed, strict=True):
                assessment = FRAMES.dump_json(frames)
                values = {"bundle_checksum": analyst.checksum, "assessment": assessment.decode()}
                session.execute(update(Image).where(Image.id == image.id).values(values))
                audit.record(
                    session,
                    "inference",
                    study.study_uid,
                    ACTOR,
                    sop_instance_uid=image.sop_instance_uid,
                    bundle=analyst.bundle and analyst.bundle.card.title,
                    bundle_sha256=analyst.bundle and analyst.bundle.checksum,
                    input_sha256=image.sha256,
                    output_sha256=hashlib.sha256(assessment).hexdigest(),
                )


def _is_about_to_close(session: Session, job: Job, study: Study) -> bool:
    """And nothing else waits. Its results are then drafted, so that they can go out the moment it does."""
    soon = study.state == State.RECEIVING and study.closes_at <= now() + DRAFTING_LEAD
    return soon and not jobs.due(session, job.pipeline, limit=1)


def _leave(session: Session, job: Job, study: Study) -> None:
    if study.state == State.RECEIVING and study.closes_at > now() + DRAFTING_LEAD:
        jobs.put_back(job, until=study.closes_at - DRAFTING_LEAD)
    else:
        session.delete(job)


def _unassessed(study: Study, analyst: Analyst) -> Select[Image]:
    """Another bundle's assessment counts as none, so that no report mixes two models."""
    images = select(Image).filter_by(study_id=study.id, conflict=None).order_by(Image.id)
    return images.where(Image.bundle_checksum.is_distinct_from(analyst.checksum))
