"""This module builds a study's result files and stores them in the spool.

That work is pure Python. Beside the networks, it would hold the interpreter's lock, which their threads need
after every operation. So a serving worker leaves it to subprocesses, which never import torch.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dicom_node.isolation import Subprocess
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies import reports
from dicom_node.ledger.tables import Result
from dicom_node.results import writer
from dicom_node.results.assessment import FrameAssessment, StudyAssessment
from workers.watchdog import STALL_SECONDS, Watchdog

SECONDS_PER_FRAME = 2
"""A subprocess counts as hung once it has had this long for each frame, on top of a step's usual time."""


class StoredResults(NamedTuple):
    """These results make up one version of a report."""

    uids: Sequence[str]
    """These are the SOP Instance UIDs of all its results, in the order of sending."""
    written: Sequence[Result]
    """These results were written for it, since the spool did not have them."""


class ResultBuilder:
    """A result builder works in its subprocesses or, without any, in the calling thread."""

    def __init__(self, spool: Spool, watchdog: Watchdog) -> None:
        self.spool = spool
        self.watchdog = watchdog
        self.subprocesses: list[Subprocess] = []

    def start(self, count: int, niceness: int) -> None:
        """Start some subprocesses, which make themselves ready meanwhile."""
        self.subprocesses = [Subprocess(niceness, writer.load_standard) for _ in range(count)]
        for subprocess in self.subprocesses:
            subprocess.start()

    def prepare_images(self, study_id: int, images: Sequence[tuple[Path, list[FrameAssessment]]]) -> None:
        """Build each image's part of the results now, so that the report has less left to do."""
        if outlined := [(path, frames) for path, frames in images if writer.lesions(frames)]:
            frames = sum(len(frames) for _, frames in outlined)
            self._run(study_id, frames, _prepare_images, outlined)

    def store(self, study_id: int, assessment: StudyAssessment, in_spool: Container[str]) -> StoredResults:
        """Write a report's results to the spool, apart from those whose UIDs are there already."""
        frames = len(assessment.stills)
        return self._run(study_id, frames, _store, self.spool, study_id, assessment, in_spool)

    def try_building(self, study_id: int, assessment: StudyAssessment) -> None:
        """Build a report's results, and keep nothing."""
        self._run(study_id, len(assessment.stills), _build, assessment)

    def _run[Value](self, study_id: int, frames: int, job: Callable[..., Value], *arguments: Any) -> Value:
        with self.watchdog.paused():
            if not self.subprocesses:
                return job(*arguments)
            # A study always goes to the same one, which has cached its prepared images.
            subprocess = self.subprocesses[study_id % len(self.subprocesses)]
            return subprocess.run(STALL_SECONDS + SECONDS_PER_FRAME * frames, job, *arguments)


def discard(spool: Spool, results: Sequence[Result]) -> None:
    """Remove the files of results that will not be recorded."""
    for result in results:
        with suppress(OSError):  # Its marker stays, by which it is tidied later.
            spool.discard(result.path)


def _prepare_images(images: Sequence[tuple[Path, list[FrameAssessment]]]) -> None:
    for path, frames in images:
        writer.prepare_image(path, frames)


def _store(
    spool: Spool, study_id: int, assessment: StudyAssessment, in_spool: Container[str]
) -> StoredResults:
    uids = []
    written = []
    try:
        for file in writer.write_results(assessment):
            uids.append(file.sop_instance_uid)
            if file.sop_instance_uid not in in_spool:
                written.append(reports.store(spool, study_id, file))
    except Exception:
        discard(spool, written)
        raise
    return StoredResults(uids, written)


def _build(assessment: StudyAssessment) -> None:
    for _ in writer.write_results(assessment):
        pass
