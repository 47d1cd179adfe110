"""Generated pictures and data sets of each kind of study."""

import json
from collections.abc import Iterable, Iterator
from importlib import import_module
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from models.plugins import PipelineName, training_package
from training.data.manifest import Sample
from training.synthetic.canvas import Generated
from training.synthetic.counter_examples import GENERATORS


def generate(pipeline: PipelineName, positives: Iterable[bool], seed: int) -> Iterator[Generated]:
    """Plain cases, unrelated to each other."""
    picture = import_module(f"{training_package(pipeline)}.generate").picture
    rng = np.random.default_rng(seed)
    return (picture(rng, positive) for positive in positives)


def write_plain_cases(pipeline: PipelineName, count: int, seed: int, folder: Path) -> list[Sample]:
    pictures = generate(pipeline, (index % 2 == 0 for index in range(count)), seed)
    return [
        _write(picture, folder, f"generated-{pipeline}-{index}", None)
        for index, picture in enumerate(pictures)
    ]


def write_counter_examples(count: int, seed: int, folder: Path) -> list[Sample]:
    rng = np.random.default_rng(seed)
    return [
        _write(Generated(paint(rng), {}), folder, f"generated-other-{index}", None)
        for index, paint in zip(range(count), cycle(GENERATORS))
    ]


def write_examinations(
    pipeline: PipelineName, count: int, rows: int, seed: int, folder: Path
) -> list[Sample]:
    examination = import_module(f"{training_package(pipeline)}.generate").examination
    return [
        _write(picture, folder, f"generated-{seed}-{index}", order)
        for index in tqdm(range(count), "Generating", disable=None, leave=False)
        for order, picture in enumerate(examination(np.random.default_rng([seed, index]), rows), 1)
    ]


def _write(picture: Generated, folder: Path, patient: str, order: int | None) -> Sample:
    folder.mkdir(parents=True, exist_ok=True)
    image, region = folder / f"{patient}-{order or 1}.png", None
    Image.fromarray(picture.pixels).save(image, compress_level=1)
    if picture.lesions is not None:
        shapes = [
            {"label": label, "shape_type": "polygon", "points": outline[:, 0].tolist()}
            for label, mask in picture.lesions
            for outline in cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[
                0
            ]
            if cv2.contourArea(outline) > 8
        ]
        rows, columns = picture.pixels.shape[:2]
        labelme = {"shapes": shapes, "imagePath": image.name, "imageData": None}
        region = image.with_suffix(".json")
        region.write_text(json.dumps(labelme | {"imageHeight": rows, "imageWidth": columns}))
    return Sample(
        image, patient, order=order, device="generated", generated=True, region=region, **picture.labels
    )
