"""Writes a study's results to a folder, and describes them for findings.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dicom_node.clinical.records import Key, key
from dicom_node.results.assessment import FrameAssessment, Still
from dicom_node.results.writer import write_results
from dicom_node.settings import Settings
from models.card import file_sha256
from models.findings import WORKING_SIZE, Clinical, Finding, Inflammation, NotAssessed, Picture
from models.plugins import PipelineName
from workers.analyst import Analyst, AssessedImage, in_capture_order, pictures
from workers.offline.folders import StudyFiles


class Exporter:
    def __init__(self, settings: Settings, exported: Mapping[Key, Clinical], out: Path) -> None:
        self.settings, self.exported, self.out = settings, exported, out
        self.analysts: dict[PipelineName, Analyst] = {}

    @property
    def faults(self) -> set[str]:
        return {analyst.fault for analyst in self.analysts.values() if analyst.fault}

    def export(self, files: StudyFiles) -> dict[str, Any]:
        pipeline = files.route.pipeline
        entry = {"study_uid": files.first.study_uid, "pipeline": pipeline, "route": files.route.reason}
        return entry | (
            self._analysed(files, pipeline) if pipeline else _held(files, self.settings.video_sample_rate)
        )

    def _analysed(self, files: StudyFiles, pipeline: PipelineName) -> dict[str, Any]:
        if pipeline not in self.analysts:
            self.analysts[pipeline] = Analyst(
                pipeline, self.settings.bundle_folder(pipeline), self.settings.video_sample_rate
            )
        analyst = self.analysts[pipeline]
        hashes = map(file_sha256, files.paths)
        patient = files.first.identity
        exported = self.exported.get(key(patient.accession_number, patient.patient_id), Clinical())
        study = analyst.conclude(
            list(map(AssessedImage, files.paths, hashes, analyst.assess(files.paths))), exported
        )
        names = []
        for result in write_results(study):
            names.append(f"{study.input_sha256[:12]}-{result.name}.dcm")
            (self.out / names[-1]).write_bytes(result.content)
        return {
            "summary": study.statement,
            "details": study.summary.details,
            **_inflammation(study.summary.inflammation),
            "clinical": _clinical(study.clinical),
            "lsil_probability": study.summary.measurements.get("lsil_probability"),
            "model": study.bundle and study.bundle.card.title,
            "not_assessed": study.summary.not_assessed,
            "results": names,
            "images": list(map(_describe, study.stills)),
        }


def _held(files: StudyFiles, video_sample_rate: float) -> dict[str, Any]:
    held = NotAssessed(reason=f"the study is held: {files.route.reason}")

    def unassessed(path: Path) -> AssessedImage:
        frames = [
            FrameAssessment(
                frame=frame,
                decoded=isinstance(picture, Picture),
                outcome=held if isinstance(picture, Picture) else picture,
            )
            for frame, picture in pictures(path, WORKING_SIZE, video_sample_rate)
        ]
        return AssessedImage(path, "", frames)

    remedy = "Separate the files." if files.conflict else "If you know its kind, name it with --as."
    return {
        "summary": f"Held: {files.route.reason}. {remedy}",
        **_inflammation(None),
        "clinical": _clinical(Clinical()),
        "model": None,
        "not_assessed": {},
        "results": [],
        "images": list(map(_describe, in_capture_order(list(map(unassessed, files.paths))))),
    }


def _inflammation(inflammation: Inflammation | None) -> dict[str, Any]:
    if inflammation is None:
        return {"uc_active": None, "mayo": None, "segments": {}, "extent": None}
    return {
        "uc_active": inflammation.is_active,
        "mayo": inflammation.grade.mayo,
        "segments": {
            place: {"activity": grade.activity, "mayo": grade.mayo}
            for place, grade in inflammation.segments.items()
        },
        "extent": inflammation.extent,
    }


def _clinical(clinical: Clinical) -> dict[str, Any]:
    return {"hpv": clinical.hpv, "cytology": clinical.cytology, "zone": clinical.zone and int(clinical.zone)}


def _describe(still: Still) -> dict[str, Any]:
    outcome = still.outcome
    entry = {
        "sop_instance_uid": still.header.SOPInstanceUID,
        "frame": still.frame,
        "path": str(still.path),
        "decoded": still.decoded,
        "assessed": isinstance(outcome, Finding),
        "reason": None,
        "finding": None,
        "uc_probability": None,
    }
    if isinstance(outcome, Finding):
        rows, columns = still.header.Rows, still.header.Columns
        sites = [
            site.model_dump(include={"kind", "rank", "clock", "confidence", "ppv"})
            | {"x": site.x * columns, "y": site.y * rows, "radius": site.radius * rows}
            | {"box": site.box.in_pixels(rows, columns)}
            for site in outcome.sites
        ]
        said = outcome.model_dump()
        return entry | {
            "finding": outcome.statement,
            **said["measurements"],
            **said["traits"],
            "sites": sites,
        }
    return entry | {"reason": outcome.reason, **outcome.model_dump()["traits"]}
