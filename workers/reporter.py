"""Turns a study's stored assessments into a report, and enters that in the ledger."""

import hashlib
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.registry.shadow import follow_report
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import clinical, findings, reports
from dicom_node.ledger.studies.jobs import Lease
from dicom_node.ledger.tables import Image, Report, Result, State, Study
from dicom_node.results.assessment import FRAMES, StudyAssessment
from dicom_node.results.writer import write_results
from models.findings import Clinical
from workers import model_cache
from workers.analyst import Analyst, AssessedImage
from workers.model_cache import Standing

ACTOR = "worker"
DRAFT_SECONDS = 60
"""Far less than it takes for a draft's files to be tidied away."""


class Inputs(NamedTuple):
    """All that a report rests on. If any of it changes while the report is written, that is done again."""

    study_id: int
    images: list[tuple[Any, ...]]
    """Path, checksum, bundle and assessment."""
    exported: Clinical
    standing: Standing
    reports_before: int | None


@dataclass(frozen=True)
class Draft:
    inputs: Inputs
    assessment: StudyAssessment | None
    """None if the newest report already answers this very input."""
    results: list[Result]
    made_at: float = field(default_factory=time.monotonic)


class Reporter:
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.waiting: Draft | None = None
        """For a study that was about to close."""

    def report(self, lease: Lease, analyst: Analyst, inputs: Inputs) -> bool:
        """Returns whether the worker is done with the study for now. One that is still open gets a draft."""
        draft, self.waiting = self.waiting, None
        if not draft or draft.inputs != inputs or time.monotonic() - draft.made_at > DRAFT_SECONDS:
            self._discard(draft)
            draft = self._draft(lease, analyst, inputs)
        with lease.write() as (session, job, study):
            current, closed = inputs_of(session, study, analyst) == inputs, study.state == State.ANALYSING
            if current:
                session.delete(job)
            if current and closed:
                if draft.assessment:
                    _record_report(session, study, draft.assessment, draft.results)
                    follow_report(session, analyst.pipeline, study.id, analyst.checksum)
                study.enter(State.REPORTED)
        if not current:
            self._discard(draft)
        elif closed:
            for result in draft.results:
                self.spool.entered(result.path)
        else:
            self.waiting = draft
        return current

    def _draft(self, lease: Lease, analyst: Analyst, inputs: Inputs) -> Draft:
        images = [
            AssessedImage(self.spool.root / path, sha256, FRAMES.validate_json(frames or ""))
            for path, sha256, _, frames in inputs.images
        ]
        assessment = analyst.conclude(images, inputs.exported)
        if inputs.standing.validated and analyst.bundle:
            assessment = _validated(assessment)
        with lease.ledger.read() as session:
            revised = _next_version(session.get_one(Study, lease.study_id), assessment)
        if revised is None:
            return Draft(inputs, None, [])
        return Draft(
            inputs,
            revised,
            reports.store(self.spool, lease.study_id, revised.version, write_results(revised)),
        )

    def _discard(self, draft: Draft | None) -> None:
        for result in draft.results if draft else ():
            self.spool.discard(result.path)


def inputs_of(session: Session, study: Study, analyst: Analyst) -> Inputs:
    images = select(Image.path, Image.sha256, Image.bundle_checksum, Image.assessment)
    return Inputs(
        study.id,
        [
            tuple(row)
            for row in session.execute(images.filter_by(study_id=study.id, conflict=None).order_by(Image.id))
        ],
        clinical.on_file(session, study),
        model_cache.standing(session, analyst.pipeline),
        session.scalar(select(func.count()).where(Report.study_id == study.id)),
    )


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
