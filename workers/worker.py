"""This module takes studies from the ledger, assesses their images as they arrive, and reports on them."""

import hashlib
import json
import logging
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from sqlalchemy import Select, select, update
from sqlalchemy.orm import Session

from dicom_node.errors import cause, is_outage, log_bug
from dicom_node.ledger import audit, heartbeats
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.registry import shadow as shadow_runs
from dicom_node.ledger.studies import jobs, repair
from dicom_node.ledger.studies.jobs import Lease, LeaseLostError
from dicom_node.ledger.tables import Image, Job, State, Study, now
from dicom_node.results.assessment import FRAMES, FrameAssessment
from dicom_node.settings import Settings
from models.findings import NotAssessed
from models.plugins import PipelineName
from workers import image_files, model_cache, shadow
from workers.analyst import BATCH_SIZE, Analyst
from workers.image_files import DamagedImagesError
from workers.model_cache import ModelCache
from workers.reporter import ACTOR, Reporter, ReportInputs, inputs_of
from workers.slots import Slots
from workers.watchdog import LOADING_SECONDS, Watchdog

# An idle worker prepares a report before the quiet period ends. This lead time grows with the study.
MIN_LEAD_SECONDS = 0.7
LEAD_SECONDS_PER_FRAME = 0.1
MAX_LEAD_SECONDS = 30
MAX_LEAD_SHARE = 0.8
"""The lead takes at most this share of the quiet period, so that a pause between images starts no report."""
MAX_IMAGE_ATTEMPTS = 2
CRASHED = FrameAssessment(
    decoded=False, crashed=True, outcome=NotAssessed(reason="the software failed each time on this image")
)

log = logging.getLogger(__name__)


class Worker:
    """A worker claims a study for each thread that calls `work`, and takes it as far as its images allow."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ledger = Ledger(settings, create=True)
        self.spool = self.ledger.open_spool()
        self.watchdog = Watchdog()
        self.models = ModelCache(settings, self.ledger)
        self.reporter = Reporter(self.spool, self.watchdog, settings.laboratory)
        self.slots = Slots(1)

    def analyst(self, pipeline: PipelineName) -> Analyst:
        return self.models.active(pipeline)[0]

    def beat(self, pipelines: Iterable[PipelineName]) -> None:
        """Record a heartbeat, with the state of each pipeline's model."""
        with self.ledger.write() as session:
            serving: dict[str, str] = {each: self.models.state(session, each) for each in pipelines}
            heartbeats.beat(session, f"{socket.gethostname()}:{os.getpid()}", serving)

    def work(self, pipeline: PipelineName) -> bool:
        """Attend to one study. Returns whether there was one."""
        with self.watchdog.watching():
            self.watchdog.allow(LOADING_SECONDS)
            if self.models.defers_to_other_workers(pipeline):
                return False
            with self.ledger.read() as session:
                job = jobs.next_due(session, pipeline)
                is_retry = job is not None and jobs.is_retry(job)
        if job is None:
            return self._work_in_shadow(pipeline)
        with self.slots.taken(alone=is_retry), self.watchdog.watching():
            if lease := jobs.claim(self.ledger, pipeline, may_retry=is_retry):
                with lease.kept_alive(), suppress(LeaseLostError):
                    try:
                        self._attend(lease, pipeline)
                    except LeaseLostError:
                        raise
                    except Exception as error:
                        _record_error(lease, error)
        return True

    def _work_in_shadow(self, pipeline: PipelineName) -> bool:
        """Try a candidate bundle, but only while no study is in hand that its crash would count against."""
        with self.ledger.read() as session:
            if not shadow_runs.due(session, pipeline, limit=1):
                return False
        with self.slots.taken_if_idle() as is_idle, self.watchdog.watching():
            self.watchdog.allow(LOADING_SECONDS)
            return is_idle and shadow.work(self.models, self.spool, self.watchdog, pipeline)

    def _attend(self, lease: Lease, pipeline: PipelineName) -> None:
        """Assess what has arrived, and report if the study has closed. Images may arrive at any step."""
        while True:
            self.watchdog.allow(0)
            self.spool.check_available()  # Or its bundles would seem to be gone.
            self.watchdog.allow(LOADING_SECONDS)
            analyst, active = self.models.active(pipeline)
            self.watchdog.allow(0)
            with lease.write() as (session, job, study):
                waiting = session.scalars(_unassessed(study, analyst).limit(BATCH_SIZE)).all()
                is_open = study.state != State.ANALYSING
                if is_open and not waiting and self._defer(session, job, study):
                    return None
                if analyst.fault and model_cache.another_can_serve(session, pipeline):
                    return jobs.put_back(job)
                if job.bulk and jobs.live_work_waits(session, pipeline):
                    return jobs.put_back(job)
                inputs = None if waiting else inputs_of(session, study, analyst)
                has_failed = job.has_failed
            if inputs is None and has_failed:
                self._assess_alone(lease, analyst, waiting[0])
            elif inputs is None:
                image_files.check(self.spool, self.watchdog, waiting)
                assessed = self._assess(analyst, waiting)
                _record(lease, analyst, waiting, assessed)
                if is_open:
                    files = list(zip(self._paths(waiting), assessed, strict=True))
                    self.reporter.builder.prepare_images(lease.study_id, files)
            elif inputs.active == active:
                if has_failed and not self._write_each_alone(lease, analyst, inputs):
                    continue
                if self.reporter.report(lease, analyst, inputs):
                    return None

    def _defer(self, session: Session, job: Job, study: Study) -> bool:
        """Give up an open study's job, unless its report should be prepared now. Returns whether it did."""
        if study.state == State.RECEIVING:
            prepare_at = study.closes_at - self._lead_time(session, study)
            if prepare_at > now():
                jobs.put_back(job, until=prepare_at)
                return True
            if not jobs.due(session, job.pipeline, limit=1):
                return False
        session.delete(job)
        return True

    def _lead_time(self, session: Session, study: Study) -> timedelta:
        """Return how long before the end of a study's quiet period its report is prepared."""
        assessments = session.scalars(select(Image.assessment).filter_by(study_id=study.id, conflict=None))
        frames = sum(len(json.loads(each)) for each in assessments if each)
        longest = min(MAX_LEAD_SHARE * self.settings.quiet_period, MAX_LEAD_SECONDS)
        seconds = min(MIN_LEAD_SECONDS + LEAD_SECONDS_PER_FRAME * frames, longest)
        return timedelta(seconds=max(seconds, MIN_LEAD_SECONDS))

    def _paths(self, images: Sequence[Image]) -> list[Path]:
        return [self.spool.root / image.path for image in images]

    def _assess(self, analyst: Analyst, images: Sequence[Image]) -> list[list[FrameAssessment]]:
        return analyst.assess(self._paths(images), self.watchdog.progress)

    def _assess_alone(self, lease: Lease, analyst: Analyst, image: Image) -> None:
        """After a failure, assess one image at a time, so that the next failure names its image."""
        if image.attempts >= MAX_IMAGE_ATTEMPTS:
            _record(lease, analyst, [image], [[CRASHED]])
            return
        with lease.ledger.read() as session:
            passed = select(Image.id).filter_by(
                study_id=image.study_id, bundle_checksum=analyst.checksum, attempts=0
            )
            others_passed = session.scalar(passed.limit(1)) is not None
        with _counting_attempt(lease, image.id, others_passed):
            image_files.check(self.spool, self.watchdog, [image])
            assessed = self._assess(analyst, [image])
        _record(lease, analyst, [image], assessed)

    def _write_each_alone(self, lease: Lease, analyst: Analyst, inputs: ReportInputs) -> bool:
        """After a failure, try the writers of results on each image. Returns whether none was given up."""
        with lease.ledger.read() as session:
            counted = select(Image).filter_by(study_id=lease.study_id, conflict=None)
            images = {each.path: each for each in session.scalars(counted.order_by(Image.attempts, Image.id))}
        assessed = {each.path: each for each in inputs.images}
        others_passed = False
        for path, image in images.items():
            if path not in assessed or FRAMES.validate_json(assessed[path].assessment) == [CRASHED]:
                continue
            if image.attempts >= MAX_IMAGE_ATTEMPTS:
                _record(lease, analyst, [image], [[CRASHED]], is_progress=others_passed)
                return False
            with _counting_attempt(lease, image.id, others_passed):
                self.reporter.try_writing(analyst, inputs, assessed[path])
            others_passed = True
        return True


@contextmanager
def _counting_attempt(lease: Lease, image_id: int, others_passed: bool) -> Iterator[None]:
    """Count an attempt against one image first, since a crash leaves no time for that afterwards.

    Where other images have passed, it does not count against the study. Where none has, the fault may lie
    with the model, and the study must fail rather than be reported as not assessed.
    """
    own = update(Image).where(Image.id == image_id)
    with lease.write() as (session, job, _):
        session.execute(own.values(attempts=Image.attempts + 1))
        job.attempts -= others_passed
    try:
        yield
    except Exception as error:
        if is_outage(error) or isinstance(error, DamagedImagesError):
            with lease.write() as (session, _, _):
                session.execute(own.values(attempts=Image.attempts - 1))
        raise
    with lease.write() as (session, job, _):
        session.execute(own.values(attempts=0))
        job.attempts += others_passed


def _record(
    lease: Lease,
    analyst: Analyst,
    images: Sequence[Image],
    assessed: Sequence[list[FrameAssessment]],
    is_progress: bool = True,
) -> None:
    """Store each image's assessment, and its row in the audit log."""
    with lease.write() as (session, job, study):
        if is_progress:  # Only failures in a row set a study aside.
            job.attempts = 1
            study.reason = None
        for image, frames in zip(images, assessed, strict=True):
            assessment = FRAMES.dump_json(frames)
            unreplaced = update(Image).where(Image.id == image.id, Image.sha256 == image.sha256)
            session.execute(
                unreplaced.values(bundle_checksum=analyst.checksum, assessment=assessment.decode())
            )
            audit.record(
                session,
                "image.failed" if frames == [CRASHED] else "inference",
                study.study_uid,
                ACTOR,
                sop_instance_uid=image.sop_instance_uid,
                bundle=analyst.bundle and analyst.bundle.card.title,
                bundle_sha256=analyst.bundle and analyst.bundle.checksum,
                precision=analyst.precision,
                input_sha256=image.sha256,
                output_sha256=hashlib.sha256(assessment).hexdigest(),
            )


def _record_error(lease: Lease, error: Exception) -> None:
    """Ask for damaged images again, wait out an outage, or count any other error against the study."""
    if isinstance(error, DamagedImagesError):
        with lease.write() as (session, job, study):
            jobs.put_back(job)
            repair.note_damaged_images(session, study, error.paths)
    elif is_outage(error):
        if lease.postpone(f"waiting for the spool or the database ({cause(error)})"):
            log.warning(
                "Study %d waits, since the spool or the database fails: %s.", lease.study_id, cause(error)
            )
    else:
        log_bug(f"The analysis of study {lease.study_id}", error)
        lease.fail(f"the analysis failed ({cause(error)})")


def _unassessed(study: Study, analyst: Analyst) -> Select[Image]:
    """Select the images to assess. Another bundle's assessment counts as none, so no report mixes two."""
    images = select(Image).filter_by(study_id=study.id, conflict=None).order_by(Image.attempts, Image.id)
    return images.where(Image.bundle_checksum.is_distinct_from(analyst.checksum))
