"""This module makes manifests for public data sets, as they are downloaded."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from models.findings import Stain
from training.data.manifest import Sample

HYPERKVASIR: dict[str, dict[str, Any]] = {
    **{f"ulcerative-colitis-grade-{grade}": {"mayo": grade, "uc": True} for grade in (1, 2, 3)},
    "ulcerative-colitis-grade-1-2": {"uc": True},
    "ulcerative-colitis-grade-2-3": {"uc": True},
    "ulcerative-colitis-grade-0-1": {},  # Between inactive and active, so unlabelled.
    "bbps-2-3": {"uc": False},
    "cecum": {"uc": False, "location": "right colon"},
    "retroflex-rectum": {"uc": False, "location": "rectum"},
}
ANNOCERV_STAINS: dict[str, Stain] = {"aceto": "acetic", "iod": "iodine", "green": "green filter"}
ACETOWHITE_STROKE = (255, 0, 255)


def limuc(folder: Path, out: Path) -> Iterator[Sample]:
    """List LIMUC's images. Its file numbers are not capture order, and each image lies in several folders."""
    patients = re.compile(r"UC_patient_(\d+)_\d+", re.IGNORECASE)
    for image in _by_name(folder, ".bmp"):
        grade = re.fullmatch(r"mayo[ _]?([0-3])", image.parent.name.lower())
        patient = patients.fullmatch(image.stem)
        if grade and patient:
            yield Sample(image, f"limuc-{patient[1]}", device="limuc", mayo=int(grade[1]), uc=grade[1] != "0")


def hyperkvasir(folder: Path, out: Path) -> Iterator[Sample]:
    """List HyperKvasir's colon images. It names no patients, so each image stands for one."""
    for image in _by_name(folder, ".jpg", keep=lambda path: path.parent.name in HYPERKVASIR):
        yield Sample(
            image, f"hyperkvasir-{image.stem}", device="hyperkvasir", **HYPERKVASIR[image.parent.name]
        )


def annocerv(folder: Path, out: Path) -> Iterator[Sample]:
    """List AnnoCerv's images. Its strokes are often open curves, so their convex hulls stand in for areas."""
    for image in _by_name(folder, ".jpg"):
        if name := re.fullmatch(r"c(\d+)(aceto|iod|green) ?(?:\((\d+)\))?", image.stem.lower()):
            stain = ANNOCERV_STAINS[name[2]]
            strokes = image.with_suffix(".png")
            region = None
            if stain == "acetic" and strokes.is_file():
                region = out / "regions" / strokes.name
                region.parent.mkdir(parents=True, exist_ok=True)
                _hulls(strokes).save(region)
            yield Sample(image, f"annocerv-{name[1]}", device="annocerv", stain=stain, region=region)


def _hulls(strokes: Path) -> Image.Image:
    with Image.open(strokes) as image:
        rgba = np.asarray(image.convert("RGBA"))
    drawn = (rgba[..., 3] > 0) & (
        np.abs(rgba[..., :3].astype(np.int16) - ACETOWHITE_STROKE).max(axis=-1) < 40
    )
    region = np.zeros(drawn.shape, np.uint8)
    for stroke in cv2.findContours(drawn.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        cv2.fillConvexPoly(region, cv2.convexHull(stroke), 255)
    return Image.fromarray(region)


def _by_name(folder: Path, suffix: str, keep: Callable[[Path], bool] = lambda _: True) -> list[Path]:
    files = (
        path for path in sorted(folder.rglob("*")) if path.suffix.lower() == suffix and path.name[0] != "."
    )
    return list({path.name: path for path in files if keep(path)}.values())


IMPORTERS = {"limuc": limuc, "hyperkvasir": hyperkvasir, "annocerv": annocerv}
