"""These functions analyse studies in the caller's process, by the path that the node itself uses."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import ArrayLike
from pydicom import Dataset, FileMetaDataset, dcmread, dcmwrite
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage, generate_uid

from dicom_node.errors import UserError
from dicom_node.results.assessment import Still
from dicom_node.settings import Settings
from models.card import Bundle, BundleError
from models.findings import Clinical, Finding
from models.plugins import PIPELINES
from models.runtime import Runtime
from scopenode.results import ImageResult, StudyResult
from workers.analyst import Analyst
from workers.offline.export import ExportedStudy, export_study
from workers.offline.folders import sort_into_studies

StrPath = str | PathLike[str]


def analyze_files(
    paths: StrPath | Iterable[StrPath],
    *,
    pipeline: str | None = None,
    clinical: Clinical | None = None,
    bundle: StrPath | None = None,
    config: StrPath | None = None,
) -> list[StudyResult]:
    """Analyse DICOM files or folders, and return one result for each study in them.

    Without `pipeline`, each study is routed by its headers. `clinical` overrides the headers' values, and
    needs all images to be of one study. `bundle` is the folder of a model to use, and implies its pipeline.
    `config` is a settings file. Objects that are no images, such as earlier results, are passed over.

    Raise `ScopeNodeError` if a file cannot be read or a model cannot be loaded.
    """
    settings = Settings.load(Path(config) if config else None)
    if pipeline not in (None, *PIPELINES):
        raise UserError(f"There is no pipeline {pipeline}. Choose one of: {', '.join(PIPELINES)}.")
    if bundle:
        pipeline = Bundle.open(Path(bundle), pipeline).card.pipeline
        settings = settings.model_copy(update={"bundles": {pipeline: Path(bundle).absolute()}})
    listed = [paths] if isinstance(paths, str | PathLike) else paths
    contents = sort_into_studies([Path(path) for path in listed], settings.rules, pipeline)
    for path, reason in contents.unreadable.items():
        raise UserError(f"{path.name} cannot be analysed: {reason}.")
    if not contents.studies:
        reasons = "; ".join(sorted(set(contents.ignored.values()))) or "none was given"
        raise UserError(f"There is no image to analyse: {reasons}.")
    if clinical and len(contents.studies) > 1:
        raise UserError(f"Clinical data belong to one study, but the images are of {len(contents.studies)}.")
    analyst_for = partial(_analyst, settings)
    results = []
    for files in contents.studies.values():
        with TemporaryDirectory() as folder:
            exported = export_study(files, analyst_for, clinical or Clinical(), settings, Path(folder))
            results.append(_study_result(exported, Path(folder)))
    return results


def analyze_datasets(
    datasets: Dataset | Iterable[Dataset],
    *,
    pipeline: str | None = None,
    clinical: Clinical | None = None,
    bundle: StrPath | None = None,
    config: StrPath | None = None,
) -> list[StudyResult]:
    """Analyse pydicom data sets as `analyze_files` analyses files. The data sets are not changed."""
    with TemporaryDirectory() as folder:
        for index, dataset in enumerate([datasets] if isinstance(datasets, Dataset) else datasets):
            try:
                dcmwrite(Path(folder) / f"datasets[{index}]", dataset, enforce_file_format=True)
            except (AttributeError, ValueError) as error:
                raise UserError(f"datasets[{index}] is not a whole DICOM object: {error}") from error
        results = analyze_files(folder, pipeline=pipeline, clinical=clinical, bundle=bundle, config=config)
    for result in results:
        for image in result.images:
            image.findings["path"] = None  # The file is gone.
    return results


def analyze_arrays(
    arrays: Iterable[ArrayLike],
    pipeline: str,
    *,
    captions: Sequence[str] | None = None,
    generated: bool = False,
    clinical: Clinical | None = None,
    bundle: StrPath | None = None,
    config: StrPath | None = None,
) -> StudyResult:
    """Analyse the pictures of one examination, in capture order. Each is rows x columns x RGB, in uint8.

    A caption such as "acetic acid" names a picture's stain. `generated` declares that the pictures show no
    patient, which a model that learnt only from generated images requires.
    """
    pictures = [np.asarray(array) for array in arrays]
    if captions is not None and len(captions) != len(pictures):
        raise UserError(f"There are {len(pictures)} pictures, but {len(captions)} captions.")
    study_uid = generate_uid(None)
    datasets = []
    for index, pixels in enumerate(pictures):
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise UserError(
                f"arrays[{index}] is {pixels.dtype} of shape {pixels.shape}. "
                "Give a list of uint8 arrays of shape (rows, columns, 3), in RGB order."
            )
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.SpecificCharacterSet = "ISO_IR 192"
        image.SOPClassUID = SecondaryCaptureImageStorage
        image.StudyInstanceUID = study_uid
        image.SeriesInstanceUID = f"{study_uid}.1"
        image.InstanceNumber = index + 1
        image.ImageComments = captions[index] if captions else ""
        image.SyntheticData = "YES" if generated else "NO"
        image.set_pixel_data(pixels, "RGB", 8)
        datasets.append(image)
    [result] = analyze_datasets(datasets, pipeline=pipeline, clinical=clinical, bundle=bundle, config=config)
    return result


def _analyst(settings: Settings, pipeline: str) -> Analyst:
    bundle = Bundle.open(settings.bundle_folder(pipeline), pipeline)
    runtime_choices = (settings.device, settings.precision, settings.threads)
    return _loaded(pipeline, bundle.folder, bundle.checksum, settings.video_sample_rate, runtime_choices)


@lru_cache(maxsize=4)
def _loaded(
    pipeline: str,
    folder: Path,
    checksum: str,
    video_sample_rate: float,
    runtime_choices: tuple[str, str, int | None],
) -> Analyst:
    """Load a model once for many calls. The checksum is in the key, so a retrained bundle is loaded anew."""
    analyst = Analyst(pipeline, folder, video_sample_rate, Runtime.create(*runtime_choices))
    if analyst.fault:
        raise BundleError(analyst.fault)
    return analyst


def _study_result(exported: ExportedStudy, folder: Path) -> StudyResult:
    findings = exported.findings
    return StudyResult(
        summary=findings["summary"],
        pipeline=findings["pipeline"],
        images=list(map(_image_result, exported.stills, findings["images"], strict=True)),
        findings=findings,
        dicom=[dcmread(folder / name) for name in findings["results"]],
    )


def _image_result(still: Still, findings: dict[str, object]) -> ImageResult:
    outcome = still.outcome
    if not isinstance(outcome, Finding):
        return ImageResult(f"Not assessed: {outcome.reason}", None, findings, None, (0, 0))
    size = (still.header.Rows, still.header.Columns)
    return ImageResult(outcome.statement, outcome.positive, findings, outcome.region, size)
