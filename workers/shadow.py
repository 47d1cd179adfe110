"""This module runs a candidate bundle on reported studies, in the time that live work leaves over."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import select, update

from dicom_node.errors import cause
from dicom_node.ledger.registry import bundles, shadow
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import clinical, findings, jobs, orders
from dicom_node.ledger.tables import Image, ShadowRun, Study, now
from dicom_node.results.assessment import FRAMES, StudyAssessment
from models.plugins import PipelineName
from workers import image_files
from workers.analyst import BATCH_SIZE, AssessedImage
from workers.image_files import DamagedImagesError
from workers.model_cache import ModelCache
from workers.watchdog import Watchdog

MAX_ATTEMPTS = 2

log = logging.getLogger(__name__)


def work(models: ModelCache, spool: Spool, watchdog: Watchdog, pipeline: PipelineName) -> bool:
    """Compare the candidate with the active bundle on one study, and return whether there was one."""
    with models.ledger.write() as session:
        candidate = bundles.in_shadow(session, pipeline)
        waiting = shadow.due(session, pipeline, limit=1)
        if not candidate or not waiting:
            return False
        run = session.get_one(ShadowRun, (candidate.checksum, waiting[0][0]))
        run.due_at = now() + shadow.LEASE
        run.attempts = run.attempts + 1
    comparison = ShadowComparison(models, spool, watchdog, pipeline, run)
    try:
        outcome = comparison.outcome()
    except DamagedImagesError:
        outcome = {"fault": "an image in the spool is damaged or missing"}
    except Exception as error:  # A candidate's failure is a finding, and must not disturb live work.
        outcome = {"fault": f"the analysis failed ({cause(error)})"}
    if fault := outcome.get("fault"):
        log.warning("Study %d was not compared in shadow: %s", run.study_id, fault)
    comparison.record(**{"due_at": None} | outcome)
    return True


@dataclass(frozen=True)
class ShadowComparison:
    """A shadow comparison sets a candidate's answers for one study against the active bundle's."""

    models: ModelCache
    spool: Spool
    watchdog: Watchdog
    pipeline: PipelineName
    run: ShadowRun

    def outcome(self) -> dict[str, Any]:
        """Run the candidate, and return the new values of the run's row."""
        models = self.models
        run = self.run
        if run.attempts > MAX_ATTEMPTS:
            return {"fault": "the worker stopped"}
        with models.ledger.read() as session:
            images = session.scalars(select(Image).filter_by(study_id=run.study_id, conflict=None)).all()
            study = session.get_one(Study, run.study_id)
            exported = clinical.on_file(session, study)
            indication = orders.indication_of(session, study)
            patient = study.identity.patient_study
            reviewed = findings.reviewed_stains(session, study)
        active, _ = models.active(self.pipeline)
        if any(image.purged for image in images):
            return {"fault": "its images were purged"}
        if any(image.attempts for image in images):
            return {"fault": "one of its images makes the software fail"}
        if {run.against} != {active.checksum, *(image.bundle_checksum for image in images)}:
            return {"fault": "the study or the active bundle changed first"}
        candidate = models.analyst(self.pipeline, run.checksum)
        if candidate.fault:
            return {"fault": candidate.fault}

        image_files.check(self.spool, self.watchdog, images)
        stored = [
            AssessedImage(
                self.spool.root / image.path, image.sha256, FRAMES.validate_json(image.assessment or "")
            )
            for image in images
        ]
        tried: list[AssessedImage] = []
        for start in range(0, len(stored), BATCH_SIZE):
            if self._live_work_waits():
                return {"due_at": now(), "attempts": run.attempts - 1}
            batch = stored[start : start + BATCH_SIZE]
            assessed = candidate.assess([image.path for image in batch], self.watchdog.progress)
            tried += [image._replace(frames=frames) for image, frames in zip(batch, assessed, strict=True)]
        laboratory = self.models.ledger.settings.laboratory
        return compare(
            active.conclude(
                stored, exported, patient, reviewed, self.watchdog.progress, laboratory, indication
            ),
            candidate.conclude(
                tried, exported, patient, reviewed, self.watchdog.progress, laboratory, indication
            ),
        )

    def record(self, **values: Any) -> None:
        """Update the run's row, unless a new report has queued the study again or another worker has it."""
        run = self.run
        mine = update(ShadowRun).filter_by(checksum=run.checksum, study_id=run.study_id, due_at=run.due_at)
        with self.models.ledger.write() as session:
            session.execute(mine.values(values))

    def _live_work_waits(self) -> bool:
        with self.models.ledger.read() as session:
            return bool(jobs.due(session, self.pipeline, limit=1))


def compare(active: StudyAssessment, candidate: StudyAssessment) -> dict[str, Any]:
    """Count where two assessments of a study agree, as the columns of a shadow run."""
    ours = _image_calls(active)
    theirs = _image_calls(candidate)
    both = ours.keys() & theirs.keys()
    return {
        "images": len(active.stills),
        "assessed_by_both": len(both),
        "agreed": sum(ours[image] == theirs[image] for image in both),
        "only_active": len(ours) - len(both),
        "only_candidate": len(theirs) - len(both),
        "differs": _call(active) != _call(candidate)
        or {_lsil_call(active), _lsil_call(candidate)} == {True, False},
        "active_said": active.statement,
        "candidate_said": candidate.statement,
    }


def _image_calls(study: StudyAssessment) -> dict[tuple[Path, int], bool | None]:
    return {(still.path, still.frame): finding.positive for still, finding in study.findings}


def _call(study: StudyAssessment) -> bool | None:
    """Give a colonoscopy's own call. Any other study is positive if one of its images is."""
    if study.summary.inflammation:
        return study.summary.inflammation.is_active
    return max((each.positive for _, each in study.findings if each.positive is not None), default=None)


def _lsil_call(study: StudyAssessment) -> bool | None:
    probability = study.summary.measurements.get("lsil_probability")
    return None if probability is None else probability >= 0.5
