"""This module turns a study's stored assessments into a report, and enters that in the ledger."""

import hashlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_node.ledger import audit
from dicom_node.ledger.registry.shadow import follow_report
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import clinical, findings, lifecycle, orders, reports
from dicom_node.ledger.studies.jobs import Lease, LeaseLostError
from dicom_node.ledger.tables import Image, Report, State, Study
from dicom_node.results.assessment import FRAMES, StudyAssessment
from dicom_node.results.encoder import instance_uids
from dicom_node.settings.laboratory import Laboratory
from models.findings import Clinical
from workers import image_files, model_cache
from workers.analyst import Analyst, AssessedImage, ReviewedStains
from workers.model_cache import ActiveBundle
from workers.result_builder import ResultBuilder, StoredResults, discard
from workers.signed_report import SignedReport, signed_report
from workers.watchdog import Watchdog

ACTOR = "worker"
NO_RESULTS = StoredResults((), ())
PREPARED_SECONDS = 60
"""A prepared report is kept this long, which is far less than it takes for its files to be tidied away."""


class ImageRow(NamedTuple):
    """An image row holds the columns of the ledger's image table that a report depends on."""

    path: str
    sha256: str
    bundle_checksum: str | None
    assessment: str


class ReportInputs(NamedTuple):
    """A report depends on these values. If any changes while the report is written, it is written again."""

    study_id: int
    images: list[ImageRow]
    patient_study: bytes
    exported: Clinical
    ordered_indication: str
    reviewed: ReviewedStains
    active: ActiveBundle
    last_version: int
    signed: SignedReport | None
    current_results: dict[str, bool]
    """This tells by SOP Instance UID whether each result of the current report still has its file."""


@dataclass(frozen=True)
class PreparedReport:
    """A prepared report has its files in the spool, but is not yet recorded in the ledger."""

    inputs: ReportInputs
    assessment: StudyAssessment | None = None
    """It is None if the current report already answers this very input, and is whole."""
    results: StoredResults = NO_RESULTS
    made_at: float = field(default_factory=time.monotonic)


class Reporter:
    """A reporter writes one worker's reports, ahead of time where it can, and records them."""

    def __init__(self, spool: Spool, watchdog: Watchdog, laboratory: Laboratory) -> None:
        self.spool = spool
        self.watchdog = watchdog
        self.laboratory = laboratory
        self.builder = ResultBuilder(spool, watchdog)
        self.waiting: dict[int, PreparedReport] = {}
        """These reports wait for their study's quiet period to end, by the study's id."""
        self._waiting_lock = threading.Lock()

    def report(self, lease: Lease, analyst: Analyst, inputs: ReportInputs) -> bool:
        """Record the report of a closed study, or prepare that of an open one.

        Returns whether the worker is done for now, which it is not if the inputs have changed meanwhile.
        """
        prepared = self._take_waiting(inputs) or self._prepare(lease, analyst, inputs)
        try:
            with lease.write() as (session, job, study):
                is_current = inputs_of(session, study, analyst) == inputs
                is_closed = study.state == State.ANALYSING
                if is_current and is_closed:
                    self._record(session, study, analyst, prepared)
                    lifecycle.enter(session, study, State.REPORTED)
                elif is_current:
                    session.delete(job)
        except LeaseLostError:  # After any other error the commit may have succeeded, so the files stay.
            self._discard(prepared)
            raise
        if not is_current:
            self._discard(prepared)
        elif not is_closed:
            with self._waiting_lock:
                self.waiting[inputs.study_id] = prepared
        return is_current

    def try_writing(self, analyst: Analyst, inputs: ReportInputs, image: ImageRow) -> None:
        """Write the results of one image as if it were the whole study, and keep nothing."""
        self.builder.try_building(inputs.study_id, self._conclude(analyst, inputs, [image]))

    def _take_waiting(self, inputs: ReportInputs) -> PreparedReport | None:
        """Return the report that was prepared for these inputs, and discard any that is old or outdated."""
        with self._waiting_lock:
            for study_id, waiting in list(self.waiting.items()):
                is_outdated = study_id == inputs.study_id and waiting.inputs != inputs
                if is_outdated or time.monotonic() - waiting.made_at > PREPARED_SECONDS:
                    self._discard(self.waiting.pop(study_id))
            return self.waiting.pop(inputs.study_id, None)

    def _conclude(self, analyst: Analyst, inputs: ReportInputs, rows: Sequence[ImageRow]) -> StudyAssessment:
        image_files.check(self.spool, self.watchdog, rows)
        if inputs.signed:
            paths = {row.sha256: self.spool.root / row.path for row in rows}
            return inputs.signed.assessment(
                analyst.pipeline, paths, inputs.patient_study, inputs.exported, self.laboratory, self.spool
            )
        images = [
            AssessedImage(self.spool.root / row.path, row.sha256, FRAMES.validate_json(row.assessment))
            for row in rows
        ]
        assessment = analyst.conclude(
            images,
            inputs.exported,
            inputs.patient_study,
            inputs.reviewed,
            self.watchdog.progress,
            self.laboratory,
            inputs.ordered_indication,
        )
        return _validated(assessment) if inputs.active.validated and analyst.bundle else assessment

    def _prepare(self, lease: Lease, analyst: Analyst, inputs: ReportInputs) -> PreparedReport:
        """Write a new version of the report or, if it would say the same, only the files that are lost."""
        assessment = self._conclude(analyst, inputs, inputs.images)
        with lease.ledger.read() as session:
            if not (study := session.get(Study, lease.study_id)):
                raise LeaseLostError
            current = study.current_report
            is_repeat = bool(
                current
                and current.identity is study.identity
                and (
                    current.input_sha256 == assessment.input_sha256
                    or current.content_sha256 == _content_sha256(assessment)
                )
            )
            if is_repeat and all(inputs.current_results.values()):
                return PreparedReport(inputs)
            repeated = _as_version(study, assessment, current.version) if current and is_repeat else None
            revised = _as_version(study, assessment, inputs.last_version + 1)
        if repeated:
            prepared = self._write(inputs, repeated)
            if set(prepared.results.uids) == inputs.current_results.keys():
                return prepared
            self._discard(prepared)  # Another release of the software wrote it, with other UIDs.
        return self._write(inputs, revised)

    def _write(self, inputs: ReportInputs, assessment: StudyAssessment) -> PreparedReport:
        in_spool = {uid for uid, has_file in inputs.current_results.items() if has_file}
        return PreparedReport(inputs, assessment, self.builder.store(inputs.study_id, assessment, in_spool))

    def _record(self, session: Session, study: Study, analyst: Analyst, prepared: PreparedReport) -> None:
        if not (assessment := prepared.assessment):
            return
        current = study.current_report
        results = {result.sop_instance_uid: result for result in current.results} if current else {}
        for written in prepared.results.written:
            self.spool.keep_on_commit(session, written.path)
            if lost := results.get(written.sop_instance_uid):
                self.spool.discard_on_commit(session, lost.path)
                lost.path = written.path
                lost.sha256 = written.sha256
                lost.purged = False
                lost.damaged = False
            else:
                results[written.sop_instance_uid] = written
        own = [results[uid] for uid in prepared.results.uids]
        is_new = assessment.version > study.last_version
        if is_new:
            study.last_version = assessment.version
            report = Report(
                version=assessment.version,
                identity=study.identity,
                input_sha256=assessment.input_sha256,
                content_sha256=_content_sha256(assessment),
                sign_off_id=prepared.inputs.signed and prepared.inputs.signed.sign_off_id,
                summary=assessment.statement,
                bundle_checksum=assessment.bundle and assessment.bundle.checksum,
                validated=assessment.validated,
            )
            study.reports.append(report)
            report.results = own
            if not assessment.verification:
                follow_report(session, analyst.pipeline, study.id, analyst.checksum)
        study.purged = False
        audit.record(
            session,
            "report.written" if is_new else "report.rebuilt",
            study.study_uid,
            ACTOR,
            version=assessment.version,
            bundle_sha256=assessment.bundle and assessment.bundle.checksum,
            precision=analyst.precision,
            identity_sha256=study.identity.sha256,
            input_sha256=assessment.input_sha256,
            output_sha256={result.sop_instance_uid: result.sha256 for result in own},
        )
        findings.record(session, study, assessment)

    def _discard(self, prepared: PreparedReport) -> None:
        discard(self.spool, prepared.results.written)


def inputs_of(session: Session, study: Study, analyst: Analyst) -> ReportInputs:
    """Read from the ledger all that a study's report depends on."""
    images = select(Image.path, Image.sha256, Image.bundle_checksum, Image.assessment)
    counted = images.filter_by(study_id=study.id, conflict=None).order_by(Image.id)
    results = study.current_report.results if study.current_report else []
    return ReportInputs(
        study.id,
        [
            ImageRow(path, sha256, bundle, frames or "")
            for path, sha256, bundle, frames in session.execute(counted)
        ],
        study.identity.patient_study,
        clinical.on_file(session, study),
        orders.indication_of(session, study),
        findings.reviewed_stains(session, study),
        model_cache.active_bundle(session, analyst.pipeline),
        study.last_version,
        signed_report(session, study),
        {each.sop_instance_uid: not (each.purged or each.damaged) for each in results if not each.is_notice},
    )


def _content_sha256(study: StudyAssessment) -> str:
    """Hash all that a report says, as opposed to the files and values that it was made from."""
    said = [
        study.bundle and study.bundle.checksum,
        study.validated,
        study.statement,
        replace(study.summary, outcomes=[]),
        study.verification,
        [
            (instance_uids(still.header), still.name, still.outcome.model_dump_json(exclude={"notes"}))
            for still in study.stills
        ],
    ]
    return hashlib.sha256(repr(said).encode()).hexdigest()


def _validated(assessment: StudyAssessment) -> StudyAssessment:
    """Mark an assessment as that of a validated bundle.

    This counts as other input, so that a study which is tried again loses "research use".
    """
    input_sha256 = hashlib.sha256(f"{assessment.input_sha256} validated".encode()).hexdigest()
    return replace(assessment, validated=True, input_sha256=input_sha256)


def _as_version(study: Study, assessment: StudyAssessment, version: int) -> StudyAssessment:
    """Make an assessment the given version of a study's report, which keeps the SEGs that are unchanged."""
    results = study.current_report.results if study.current_report else []
    first_versions = {
        each.content_sha256: each.first_version
        for each in results
        if each.content_sha256 and each.first_version
    }
    predecessors = reports.predecessors(study, version)
    return replace(assessment, version=version, predecessors=predecessors, first_versions=first_versions)
