"""This module reads a sample's picture and its annotated lesions."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from pydicom.misc import is_dicom

from dicom_node.clinical.records import lesion_grade
from dicom_node.errors import UserError
from dicom_node.imaging.frames import decode, read_header
from dicom_node.imaging.headers import caption
from dicom_node.imaging.samples import DecodeError
from models.findings import Mask, Picture, Pixels
from training.data.manifest import Sample
from training.data.pre_annotations import BIOPSY_SITE

MAX_LESIONS = 127


class Lesions(NamedTuple):
    """This record holds the annotated lesions of one picture."""

    numbered: Pixels
    """This plane is 0 outside lesions. Each has a number of its own, which is even for HSIL."""
    graded: bool
    """A graded annotation tells HSIL from the rest."""

    @property
    def mask(self) -> Mask:
        return self.numbered > 0


def read_picture(path: Path, frame: int | None = None, shorter_side: int = sys.maxsize) -> Pixels:
    """Read a picture file, or one frame of a DICOM file, as RGB."""
    try:
        if is_dicom(path):
            return decode(path, frame or 1, shorter_side)
        with Image.open(path) as image:
            return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, DecodeError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read {path} as a picture ({error}). Replace or remove it.") from error


def picture_of(sample: Sample, shorter_side: int = sys.maxsize) -> Picture:
    """Read a picture as the node would get it: without its labels, but with a DICOM file's description."""
    if not is_dicom(sample.image):
        return Picture(read_picture(sample.image), generated=bool(sample.generated))
    pixels = read_picture(sample.image, sample.frame, shorter_side)
    return Picture(pixels, caption(read_header(sample.image)), bool(sample.generated))


def lesions_of(sample: Sample, shape: tuple[int, ...] | None = None) -> Lesions | None:
    """Read a sample's lesions from a labelme file, or from a mask in which anything but black is lesion."""
    if sample.region is None:
        return None
    if sample.region.suffix.lower() == ".json":
        lesions = _labelme(sample.region)
    else:
        lesions = Lesions((read_picture(sample.region).max(axis=-1) > 0).astype(np.uint8), graded=False)
    if shape and lesions.numbered.shape != shape[:2]:
        raise UserError(
            f"{sample.region} and {sample.image} differ in size. Annotate the image at its own size."
        )
    return lesions


def _labelme(path: Path) -> Lesions:
    try:
        annotation = json.loads(path.read_bytes())
        plane = Image.new("L", (annotation["imageWidth"], annotation["imageHeight"]))
        shapes = [shape for shape in annotation["shapes"] if shape["label"] != BIOPSY_SITE]
        graded = [(_grade(shape["label"]), shape) for shape in shapes]
        lesions = [(grade, shape) for grade, shape in graded if grade != "normal"]
        if len(lesions) > MAX_LESIONS:
            raise ValueError(f"it has more than {MAX_LESIONS} lesions")
        # HSIL is drawn last, since it often lies within a lower-grade area.
        for index, (grade, shape) in enumerate(sorted(lesions, key=lambda pair: pair[0] == "HSIL")):
            _draw(ImageDraw.Draw(plane), shape, fill=2 * index + (2 if grade == "HSIL" else 1))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a usable labelme file ({error}). Correct it in labelme.") from error
    return Lesions(np.asarray(plane), graded=all(grade for grade, _ in lesions))


def _grade(label: str) -> str | None:
    return None if label.strip().lower() in ("lesion", "acetowhite", "sil") else lesion_grade(label)


def _draw(draw: ImageDraw.ImageDraw, shape: dict[str, Any], fill: int) -> None:
    points = np.array(shape["points"], float)
    match shape.get("shape_type") or "polygon":
        case "polygon":
            draw.polygon(points.flatten().tolist(), fill)
        case "rectangle":
            draw.rectangle([*points.min(axis=0), *points.max(axis=0)], fill)
        case "circle":
            draw.circle(points[0].tolist(), float(np.linalg.norm(points[1] - points[0])), fill)
        case other:
            raise ValueError(f"a {other} encloses no area")
