"""This module writes a study's results to a folder, and describes them for findings.json."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from dicom_node.clinical import records
from dicom_node.results.assessment import FrameAssessment, Still
from dicom_node.results.writer import write_results
from dicom_node.settings import Settings
from models.card import file_sha256
from models.findings import WORKING_SIZE, Clinical, Finding, Inflammation, NotAssessed, Picture
from models.plugins import PipelineName
from workers.analyst import Analyst, AssessedImage, in_capture_order, pictures
from workers.offline.folders import StudyFiles


class ExportedStudy(NamedTuple):
    """An exported study has its entry for findings.json, and the stills that the entry describes."""

    findings: dict[str, Any]
    stills: list[Still]


def export_study(
    files: StudyFiles,
    analyst_for: Callable[[PipelineName], Analyst],
    clinical: Clinical,
    settings: Settings,
    out: Path,
) -> ExportedStudy:
    """Analyse a study and write its results into `out`. A study that is held gets no results."""
    pipeline = files.route.pipeline
    if pipeline:
        findings, stills = _analysed(files, analyst_for(pipeline), clinical, settings, out)
    else:
        findings, stills = _held(files, settings.video_sample_rate)
    heading = {"study_uid": files.first.study_uid, "pipeline": pipeline, "route": files.route.reason}
    return ExportedStudy(heading | findings | {"images": list(map(_describe, stills))}, stills)


def _analysed(
    files: StudyFiles, analyst: Analyst, clinical: Clinical, settings: Settings, out: Path
) -> ExportedStudy:
    checksums = map(file_sha256, files.paths)
    images = list(map(AssessedImage, files.paths, checksums, analyst.assess(files.paths), strict=True))
    given = records.Record(**clinical.model_dump())
    study = analyst.conclude(images, given.inputs, laboratory=settings.laboratory)
    stated = records.read_headers((still.header for still in study.stills), None, settings.laboratory)
    names = []
    for result in write_results(study):
        names.append(f"{study.input_sha256[:12]}-{result.name}.dcm")
        (out / names[-1]).write_bytes(result.content)
    findings = {
        "summary": study.statement,
        "details": study.summary.details,
        **_inflammation(study.summary.inflammation),
        "clinical": _clinical(study.clinical),
        "hpv_genotypes": list(records.combined(stated.record, given).hpv_genotypes),
        "lsil_probability": study.summary.measurements.get("lsil_probability"),
        "hsil_probability": study.summary.measurements.get("hsil_probability"),
        "invasion_probability": study.summary.measurements.get("invasion_probability"),
        "model": study.bundle and study.bundle.card.title,
        "not_assessed": study.summary.not_assessed,
        "results": names,
    }
    return ExportedStudy(findings, study.stills)


def _held(files: StudyFiles, video_sample_rate: float) -> ExportedStudy:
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
    findings = {
        "summary": f"Held: {files.route.reason}. {remedy}",
        **_inflammation(None),
        "clinical": _clinical(Clinical()),
        "hpv_genotypes": [],
        "model": None,
        "not_assessed": {},
        "results": [],
    }
    return ExportedStudy(findings, in_capture_order(list(map(unassessed, files.paths))))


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
        rows = still.header.Rows
        columns = still.header.Columns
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
