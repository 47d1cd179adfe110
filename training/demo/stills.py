"""This program writes the generated stills on which `scopenode doctor` tries a bundle, as JPEG DICOM files.

Run it as `python -m training.demo.stills PIPELINE FOLDER`.
"""

import sys
from pathlib import Path

import numpy as np

from models.plugins import PipelineName
from training.colposcopy.generate import Lesion, photograph
from training.synthetic.canvas import Generated
from training.synthetic.generated import generate
from training.synthetic.wrapping import DEVICES, as_study
from training.uc import generate as colonoscopy

SEED = 2000
BORDERLINE_ACTIVITY = 2.7


def write_stills(pipeline: PipelineName, folder: Path) -> None:
    """Write stills with and without disease, and of each stain. A plug-in gets those of a colonoscopy."""
    kind = pipeline if pipeline in DEVICES else "uc"
    stills = list(generate(kind, [True, False, True], SEED))
    rng = np.random.default_rng(SEED)
    if kind == "colposcopy":
        stills.append(photograph(rng, 600, "iodine", [Lesion("HSIL", 0, 0.14, 1)]))
    else:  # A plain case's probability is so near 0 or 1 that it would hide an error.
        stills.append(Generated(colonoscopy.still(rng, 540, "left colon", BORDERLINE_ACTIVITY, 0), {}))
    images = as_study((still.pixels for still in stills), kind, generated=True)
    for still, image in zip(stills, images, strict=True):
        image.ImageComments = still.labels.get("stain", "")
        image.save_as(folder / f"{image.InstanceNumber}.dcm", enforce_file_format=True)


if __name__ == "__main__":
    write_stills(sys.argv[1], Path(sys.argv[2]))
