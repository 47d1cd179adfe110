"""Takes studies from the ledger, and puts assessments and reports back."""

import hashlib
import logging
import os
import socket
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import Select, select, update
from sqlalchemy.orm import Session

from dicom_node.ledger import audit, clinical, findings, heartbeats, jobs, reports
from dicom_node.ledger.database import Ledger, cause
from dicom_node.ledger.jobs import Lease, LeaseLostError
from dicom_node.ledger.shadow import follow_report
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.tables import Image, Report, Result, State, Study
from dicom_node.results.assessment import FRAMES, StudyAssessment
from dicom_node.results.writer import write_results
from dicom_node.settings import Settings
from models.card import PipelineName
from workers import roster, shadow
from workers.analyst import BATCH_SIZE, Analyst, AssessedImage
from workers.roster import Roster, Standing

ACTOR = "worker"

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ledger, self.spool = Ledger(settings, create=True), Spool(settings.spool)
        self.roster = Roster(settings, self.ledger)

    def analyst(self, pipeline: PipelineName) -> Analyst:
        return self.roster.active(pipeline)[0]

    def beat(self, pipelines: Iterable[PipelineName]) -> None:
        with self.ledger.write() as session:
            serving: dict[str, str] = {each: self.roster.state(session, each) for each in pipelines}
            heartbeats.beat(session, f"{socket.gethostname()}:{os.getpid()}", serving)

    def work(self, pipeline: PipelineName) -> bool:
        """Attend to one study. Returns whether there was one."""
        if self.roster.stands_aside(pipeline):
            return False
        lease = jobs.claim(self.ledger, pipeline)
        if lease is None:
            return shadow.work(self.roster, pipeline)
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
            analyst, standing = self.roster.active(pipeline)
            with lease.write() as (session, job, study):
                waiting = session.scalars(_unassessed(study, analyst).limit(BATCH_SIZE)).all()
                if not waiting and study.state != State.ANALYSING:
                    session.delete(job)
                    return None
                if analyst.fault and roster.another_can_serve(session, pipeline):
                    return jobs.put_back(job)
                if job.bulk and jobs.live_work_waits(session, pipeline):
                    return jobs.put_back(job)
                complete = [] if waiting else session.scalars(_images(study)).all()
            if waiting:
                self._assess(lease, analyst, waiting)
            else:
                self._report(lease, analyst, standing, complete)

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

    def _report(self, lease: Lease, analyst: Analyst, standing: Standing, images: Sequence[Image]) -> None:
        with self.ledger.read() as session:
            exported = clinical.on_file(session, session.get_one(Study, lease.study_id))
        assessed = [
            AssessedImage(
                self.spool.root / image.path, image.sha256, FRAMES.validate_json(image.assessment or "")
            )
            for image in images
        ]
        assessment = analyst.conclude(assessed, exported)
        if standing.validated and analyst.bundle:
            assessment = _validated(assessment)
        with self.ledger.read() as session:
            revised = _next_version(session.get_one(Study, lease.study_id), assessment)
        results = [] if revised is None else self._store_results(lease.study_id, revised)
        with lease.write() as (session, _, study):
            late = (
                session.scalar(_unassessed(study, analyst).limit(1))
                or clinical.on_file(session, study) != exported
                or roster.standing(session, analyst.pipeline) != standing
            )
            current = study.state == State.ANALYSING and not late  # Or late input has outdated it.
            if current and revised:
                _record_report(session, study, revised, results)
                follow_report(session, analyst.pipeline, study.id, analyst.checksum)
            if current:
                study.enter(State.REPORTED)
        for result in results:
            (self.spool.entered if current else self.spool.discard)(result.path)

    def _store_results(self, study_id: int, assessment: StudyAssessment) -> list[Result]:
        return reports.store(self.spool, study_id, assessment.version, write_results(assessment))


def _images(study: Study) -> Select[Image]:
    return select(Image).where(Image.study_id == study.id, Image.conflict.is_(None)).order_by(Image.id)


def _unassessed(study: Study, analyst: Analyst) -> Select[Image]:
    """Another bundle's assessment counts as none, so that no report mixes two models."""
    return _images(study).where(Image.bundle_checksum.is_distinct_from(analyst.checksum))


def _validated(assessment: StudyAssessment) -> StudyAssessment:
    """It counts as other input, so that a study which is tried again loses "research use"."""
    input_sha256 = hashlib.sha256(f"{assessment.input_sha256} validated".encode()).hexdigest()
    return replace(assessment, validated=True, input_sha256=input_sha256)


def _next_version(study: Study, assessment: StudyAssessment) -> StudyAssessment | None:
    """None if the newest report already answers this very input."""
    if not study.reports:
        return assessment
    newest = study.reports[-1]
    if newest.input_sha256 == assessment.input_sha256:
        return None
    return replace(assessment, version=newest.version + 1, predecessors=reports.predecessors(study))


def _record_report(
    session: Session, study: Study, assessment: StudyAssessment, results: list[Result]
) -> None:
    version, input_sha256 = assessment.version, assessment.input_sha256
    session.add(
        Report(
            study=study,
            version=version,
            input_sha256=input_sha256,
            summary=assessment.statement,
            bundle_checksum=assessment.bundle and assessment.bundle.checksum,
            validated=assessment.validated,
            results=results,
        )
    )
    audit.record(
        session,
        "report.written",
        study.study_uid,
        ACTOR,
        version=version,
        bundle_sha256=assessment.bundle and assessment.bundle.checksum,
        input_sha256=input_sha256,
        output_sha256={result.sop_instance_uid: result.sha256 for result in results},
    )
    findings.record(session, study, assessment)
