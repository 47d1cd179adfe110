"""This module makes the two generated studies that the demo sends.

Training draws its own from other seeds.
"""

import numpy as np
from pydicom import Dataset

from dicom_node.imaging.headers import dataset
from dicom_node.results.codes import SCHEME
from models.findings import Location, Stain
from training.colposcopy.generate import Lesion, photograph
from training.synthetic.wrapping import as_study
from training.uc.generate import still

SEED = 1000
# Left-sided colitis: each segment's number of stills, and its activity, of which 0.43 is Mayo 1.
SEGMENTS: dict[Location, tuple[int, float]] = {
    "right colon": (6, -1.5),
    "left colon": (5, 1.3),
    "rectum": (5, 1.5),
}
STAINS: tuple[Stain, ...] = ("saline", "green filter", "acetic", "iodine")
CLINICAL = {"HPV": "positive", "Cytology": "LSIL", "Transformation zone": "1"}


def colonoscopy() -> list[Dataset]:
    """Generate a colonoscopy that shows left-sided colitis."""
    rng = np.random.default_rng(SEED)
    stills = (
        still(rng, 540, place, activity, tint=0)
        for place, (count, activity) in SEGMENTS.items()
        for _ in range(count)
    )
    return as_study(stills, "uc", generated=True)


def colposcopy() -> list[Dataset]:
    """Show one HSIL under each stain. No header names the stains, so the node must tell them."""
    lesions = [Lesion("HSIL", angle=0.3, radius=0.13, stretch=1.1)]
    pictures = (
        photograph(np.random.default_rng(SEED), 600, stain, lesions if stain in STAINS[2:] else []).pixels
        for stain in STAINS
    )
    images = as_study(pictures, "colposcopy", generated=True)
    for image in images:
        image.PatientAge = "034Y"
        image.AcquisitionContextSequence = [_statement(name, value) for name, value in CLINICAL.items()]
    return images


def _statement(name: str, value: str) -> Dataset:
    concept = dataset(CodeValue=name.upper()[:16], CodingSchemeDesignator=SCHEME, CodeMeaning=name)
    return dataset(ValueType="TEXT", ConceptNameCodeSequence=[concept], TextValue=value)
