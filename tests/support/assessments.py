"""Studies with findings that the test chooses, so that results can be checked without a model."""

from io import BytesIO

import numpy as np
from pydicom import dcmread

from dicom_node.results.assessment import Still, StudyAssessment
from dicom_node.results.writer import write_results
from models.findings import BiopsySite, Box, Finding, Region, Summary
from tests.support.programs import validation_errors
from tests.support.studies import save

WHOLE = Box(0, 0, 1, 1)
LESION = Box(0.2, 0.4, 0.5, 0.8)
CLEAR = Finding(statement="Nothing outlined", positive=False, field_of_view=WHOLE)
OUTLINED = Finding(
    statement="Acetowhite area outlined",
    positive=True,
    field_of_view=WHOLE,
    measurements={"lesion_share": 0.09},
    region=Region.from_scores("acetowhite", LESION, np.ones((8, 8), np.float32)),
    sites=(
        BiopsySite(
            kind="hsil", box=LESION, x=0.35, y=0.6, radius=0.1, confidence=0.8, os=(0.5, 0.5), clock=8, rank=1
        ),
    ),
)


def assessment(images, outcomes, folder, **changes):
    """Each outcome is an image's or, as a dictionary, that of its frames."""
    stills = []
    for path, outcome in zip(save(images, folder), outcomes, strict=True):
        header = dcmread(path, stop_before_pixels=True)
        for frame, each in (outcome if isinstance(outcome, dict) else {1: outcome}).items():
            stills.append(Still(len(stills) + 1, path, header, frame, True, each))
    summary = Summary("A summary.", [still.outcome for still in stills])
    return StudyAssessment("colposcopy", None, stills, summary, images[0].SOPInstanceUID, **changes)


def results_of(study):
    return [dcmread(BytesIO(file.content)) for file in write_results(study)]


def errors_in(files, folder):
    """What dciodvfy finds in these encoded files."""
    errors = set()
    for content in files:
        (folder / "checked").write_bytes(content)
        errors.update(validation_errors(folder / "checked"))
    return errors
