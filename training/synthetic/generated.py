"""This module writes generated pictures and data sets for each kind of study."""

import json
from collections.abc import Iterable, Iterator
from importlib import import_module
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from models.findings import Mask
from models.plugins import PipelineName, training_package
from training.data.manifest import Sample
from training.synthetic.canvas import Generated
from training.synthetic.counter_examples import GENERATORS


def generate(pipeline: PipelineName, positives: Iterable[bool], seed: int) -> Iterator[Generated]:
    """Generate plain cases that are unrelated to each other."""
    picture = import_module(f"{training_package(pipeline)}.generate").picture
    rng = np.random.default_rng(seed)
    return (picture(rng, positive) for positive in positives)


def write_plain_cases(pipeline: PipelineName, count: int, seed: int, folder: Path) -> list[Sample]:
    """Write unrelated pictures, of which every other one is positive, and return their samples."""
    pictures = generate(pipeline, (index % 2 == 0 for index in range(count)), seed)
    return [
        _write(picture, folder, f"generated-{pipeline}-{index}", None)
        for index, picture in enumerate(pictures)
    ]


def write_counter_examples(count: int, seed: int, folder: Path) -> list[Sample]:
    """Write pictures that a screen should decline, and return their samples."""
    rng = np.random.default_rng(seed)
    return [
        _write(Generated(draw(rng), {}), folder, f"generated-other-{index}", None)
        for index, draw in zip(range(count), cycle(GENERATORS))
    ]


def write_examinations(
    pipeline: PipelineName, count: int, rows: int, seed: int, folder: Path, hard: bool = False
) -> list[Sample]:
    """Write an examination for each of `count` patients, and return the samples.

    Only UC has `hard` examinations.
    """
    module = "generate_hard" if hard else "generate"
    examination = import_module(f"{training_package(pipeline)}.{module}").examination
    prefix = "generated-hard" if hard else "generated"
    return [
        _write(picture, folder, f"{prefix}-{seed}-{index}", order)
        for index in tqdm(range(count), "Generating", disable=None, leave=False)
        for order, picture in enumerate(examination(np.random.default_rng([seed, index]), rows), 1)
    ]


def _write(picture: Generated, folder: Path, patient: str, order: int | None) -> Sample:
    folder.mkdir(parents=True, exist_ok=True)
    image = folder / f"{patient}-{order or 1}.png"
    region = None
    Image.fromarray(picture.pixels).save(image, compress_level=1)
    if picture.lesions is not None:
        shapes = [
            {"label": label, "shape_type": "polygon", "points": points}
            for label, mask in picture.lesions
            for points in _polygons(mask)
        ]
        rows, columns = picture.pixels.shape[:2]
        labelme = {"shapes": shapes, "imagePath": image.name, "imageData": None}
        region = image.with_suffix(".json")
        region.write_text(json.dumps(labelme | {"imageHeight": rows, "imageWidth": columns}))
    return Sample(
        image, patient, order=order, device="generated", generated=True, region=region, **picture.labels
    )


def _polygons(mask: Mask) -> list[list[list[int]]]:
    """Return the corners of each area of a mask, but for specks."""
    outlines, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [outline[:, 0].tolist() for outline in outlines if cv2.contourArea(outline) > 8]
