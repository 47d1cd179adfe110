"""Turns a study's stored assessments into a report, and enters that in the ledger."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.registry.shadow import follow_report
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import clinical, findings, lifecycle, reports
from dicom_node.ledger.studies.jobs import Lease, LeaseLostError
from dicom_node.ledger.tables import Image, Report, Result, State, Study
from dicom_node.results.assessment import FRAMES, StudyAssessment
from dicom_node.results.writer import write_results
from models.findings import Clinical
from workers import image_files, model_cache
from workers.analyst import Analyst, AssessedImage, ReviewedStains
from workers.model_cache import ActiveBundle
from workers.watchdog import Watchdog

ACTOR = "worker"
DRAFT_SECONDS = 60
"""Far less than it takes for a draft's files to be tidied away."""


class ImageRow(NamedTuple):
    path: str
    sha256: str
    bundle_checksum: str | None
    assessment: str


class Inputs(NamedTuple):
    """All that a report rests on. If any of it changes while the report is written, that is done again."""

    study_id: int
    images: list[ImageRow]
    patient_study: bytes
    exported: Clinical
    reviewed: ReviewedStains
    active: ActiveBundle
    last_version: int
    current_results: dict[str, bool]
    """Whether each result of the current report still has its file, by SOP Instance UID."""


@dataclass(frozen=True)
class Draft:
    """A report whose files are in the spool, and which the ledger has yet to name."""

    inputs: Inputs
    assessment: StudyAssessment | None = None
    """None if the current report already answers this very input, and is whole."""
    uids: Sequence[str] = ()
    """Of all its results, in the order of sending."""
    written: Sequence[Result] = ()
    """Those that the spool did not have."""
    made_at: float = field(default_factory=time.monotonic)


class Reporter:
    def __init__(self, spool: Spool, watchdog: Watchdog) -> None:
        self.spool = spool
        self.watchdog = watchdog
        self.waiting: Draft | None = None
        """For a study that was about to close."""

    def report(self, lease: Lease, analyst: Analyst, inputs: Inputs) -> bool:
        """Report on a closed study, or draft for an open one. Returns whether the worker is done for now."""
        draft = self.waiting
        self.waiting = None
        if not draft or draft.inputs != inputs or time.monotonic() - draft.made_at > DRAFT_SECONDS:
            self._discard(draft.written if draft else ())
            draft = self._draft(lease, analyst, inputs)
        try:
            with lease.write() as (session, job, study):
                is_current = inputs_of(session, study, analyst) == inputs
                is_closed = study.state == State.ANALYSING
                if is_current and is_closed:
                    self._record(session, study, analyst, draft)
                    lifecycle.enter(session, study, State.REPORTED)
                elif is_current:
                    session.delete(job)
        except LeaseLostError:  # After any other error the commit may have succeeded, so the files stay.
            self._discard(draft.written)
            raise
        if not is_current:
            self._discard(draft.written)
        elif not is_closed:
            self.waiting = draft
        return is_current

    def try_writing(self, analyst: Analyst, inputs: Inputs, image: ImageRow) -> None:
        """Write the results of one image as if it were the whole study, and keep nothing."""
        for _ in write_results(self._conclude(analyst, inputs, [image])):
            self.watchdog.progress()

    def _conclude(self, analyst: Analyst, inputs: Inputs, rows: Sequence[ImageRow]) -> StudyAssessment:
        image_files.check(self.spool, self.watchdog, rows)
        images = [
            AssessedImage(self.spool.root / row.path, row.sha256, FRAMES.validate_json(row.assessment))
            for row in rows
        ]
        assessment = analyst.conclude(
            images, inputs.exported, inputs.patient_study, inputs.reviewed, self.watchdog.progress
        )
        return _validated(assessment) if inputs.active.validated and analyst.bundle else assessment

    def _draft(self, lease: Lease, analyst: Analyst, inputs: Inputs) -> Draft:
        assessment = self._conclude(analyst, inputs, inputs.images)
        with lease.ledger.read() as session:
            if not (study := session.get(Study, lease.study_id)):
                raise LeaseLostError
            current = study.current_report
            is_repeat = bool(
                current
                and current.input_sha256 == assessment.input_sha256
                and current.identity is study.identity
            )
            if is_repeat and all(inputs.current_results.values()):
                return Draft(inputs)
            repeated = _as_version(study, assessment, current.version) if current and is_repeat else None
            revised = _as_version(study, assessment, inputs.last_version + 1)
        if repeated:
            draft = self._write(inputs, repeated)
            if set(draft.uids) == inputs.current_results.keys():
                return draft
            self._discard(draft.written)  # Another release of the software wrote it, with other UIDs.
        return self._write(inputs, revised)

    def _write(self, inputs: Inputs, assessment: StudyAssessment) -> Draft:
        uids = []
        written: list[Result] = []
        try:
            for file in write_results(assessment):
                self.watchdog.progress()
                uids.append(file.sop_instance_uid)
                if not inputs.current_results.get(file.sop_instance_uid):
                    written.append(reports.store(self.spool, inputs.study_id, file))
        except Exception:
            self._discard(written)
            raise
        return Draft(inputs, assessment, uids, written)

    def _record(self, session: Session, study: Study, analyst: Analyst, draft: Draft) -> None:
        if not (assessment := draft.assessment):
            return
        current = study.current_report
        results = {result.sop_instance_uid: result for result in current.results} if current else {}
        for written in draft.written:
            self.spool.keep_on_commit(session, written.path)
            if lost := results.get(written.sop_instance_uid):
                self.spool.discard_on_commit(session, lost.path)
                lost.path = written.path
                lost.sha256 = written.sha256
                lost.purged = lost.damaged = False
            else:
                results[written.sop_instance_uid] = written
        own = [results[uid] for uid in draft.uids]
        is_new = assessment.version > study.last_version
        if is_new:
            study.last_version = assessment.version
            report = Report(
                version=assessment.version,
                identity=study.identity,
                input_sha256=assessment.input_sha256,
                summary=assessment.statement,
                bundle_checksum=assessment.bundle and assessment.bundle.checksum,
                validated=assessment.validated,
            )
            study.reports.append(report)
            report.results = own
            follow_report(session, analyst.pipeline, study.id, analyst.checksum)
        study.purged = False
        audit.record(
            session,
            "report.written" if is_new else "report.rebuilt",
            study.study_uid,
            ACTOR,
            version=assessment.version,
            bundle_sha256=assessment.bundle and assessment.bundle.checksum,
            identity_sha256=study.identity.sha256,
            input_sha256=assessment.input_sha256,
            output_sha256={result.sop_instance_uid: result.sha256 for result in own},
        )
        findings.record(session, study, assessment)

    def _discard(self, results: Sequence[Result]) -> None:
        for result in results:
            with suppress(OSError):  # Its marker stays, by which it is tidied later.
                self.spool.discard(result.path)


def inputs_of(session: Session, study: Study, analyst: Analyst) -> Inputs:
    images = select(Image.path, Image.sha256, Image.bundle_checksum, Image.assessment)
    counted = images.filter_by(study_id=study.id, conflict=None).order_by(Image.id)
    results = study.current_report.results if study.current_report else []
    return Inputs(
        study.id,
        [
            ImageRow(path, sha256, bundle, frames or "")
            for path, sha256, bundle, frames in session.execute(counted)
        ],
        study.identity.patient_study,
        clinical.on_file(session, study),
        findings.reviewed_stains(session, study),
        model_cache.active_bundle(session, analyst.pipeline),
        study.last_version,
        {each.sop_instance_uid: not (each.purged or each.damaged) for each in results if not each.is_notice},
    )


def _validated(assessment: StudyAssessment) -> StudyAssessment:
    """Validation counts as other input, so that a study which is tried again loses "research use"."""
    input_sha256 = hashlib.sha256(f"{assessment.input_sha256} validated".encode()).hexdigest()
    return replace(assessment, validated=True, input_sha256=input_sha256)


def _as_version(study: Study, assessment: StudyAssessment, version: int) -> StudyAssessment:
    results = study.current_report.results if study.current_report else []
    first_versions = {
        each.content_sha256: each.first_version
        for each in results
        if each.content_sha256 and each.first_version
    }
    predecessors = reports.predecessors(study, version)
    return replace(assessment, version=version, predecessors=predecessors, first_versions=first_versions)
