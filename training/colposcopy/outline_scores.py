"""This module compares outlines, boxes and sites with the annotated lesions, at each image's own size."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torchvision.ops import box_iou

from models.card import Figure
from models.colposcopy.outputs import AREAS, HSIL_SITES, PPV
from models.findings import Finding, Mask, Outcome, Stain
from training.data.manifest import Sample
from training.data.pictures import Lesions, lesions_of
from training.scoring import metrics
from training.scoring.metrics import Scorer, Table
from training.scoring.prediction import Examined

MATCH = 0.5
BLOB_RADII = np.r_[np.arange(0.1, 0.75, 0.025), np.inf]
"""The last disc covers the whole picture."""
CENTRAL_BOX = [0.35, 0.3, 0.65, 0.7]


@dataclass(frozen=True)
class Comparison:
    """A comparison counts how one image's outline and boxes overlap its annotated lesions."""

    sample: Sample
    finding: Finding | None
    graded: bool
    pixels: int
    lesion: int
    outlined: int
    overlap: int
    blobs: Table
    """Each row holds Dice's numerator and denominator for a fixed central disc of one radius."""
    hsil_iou: Table
    """This table has a row for each detected box, and a column for each annotated lesion."""
    sil_iou: Table
    central_hits: int


_compared: dict[int, list[Comparison]] = {}
"""Comparisons are kept by the identity of their examination, while it lives.

Figures, devices and illustrations all ask for them.
"""


def compare(examined: Sequence[Examined], stain: Stain) -> list[Comparison]:
    """Compare each annotated image of a stain. One that was not assessed counts as showing nothing."""
    for each in examined:
        if id(each) not in _compared:
            _compared[id(each)] = [
                _compare(sample, outcome, lesions)
                for sample, outcome in zip(each.samples, each.own, strict=True)
                if sample.stain in AREAS and (lesions := lesions_of(sample))
            ]
            weakref.finalize(each, _compared.pop, id(each))
    return [image for each in examined for image in _compared[id(each)] if image.sample.stain == stain]


def outline_figures(compared: Sequence[Comparison], output: str) -> list[Figure]:
    """Score a segmenter, with the best fixed central disc as its baseline."""
    if not compared:
        return []
    patients = [each.sample.patient for each in compared]
    pixels, lesion, outlined, overlap = np.array(
        [(c.pixels, c.lesion, c.outlined, c.overlap) for c in compared]
    ).T
    # The baseline may pick its best radius on these very images; the model gets no such help.
    blob = max(map(metrics.ratio, np.array([each.blobs for each in compared]).swapaxes(0, 1)))
    area = Scorer(output, patients)
    area.share("pooled Dice", 2 * overlap, outlined + lesion, baseline=blob)
    area.share("pixel recall", overlap, lesion)
    area.share("pixel precision", overlap, outlined)
    area.share("pixel accuracy", pixels - lesion - outlined + 2 * overlap, pixels)
    area.share("images without a lesion left empty", lesion + outlined == 0, lesion == 0)
    area.share("images with a lesion outlined", (lesion > 0) & (outlined > 0), lesion > 0)
    return area.figures


def detection_figures(compared: Sequence[Comparison], stain: Stain) -> list[Figure]:
    """Score a detector, with a fixed central box as its baseline."""
    graded = [each for each in compared if each.graded]
    scorer = Scorer(HSIL_SITES[stain], [each.sample.patient for each in graded])
    hsil = [each.hsil_iou > MATCH for each in graded]
    sil = [each.sil_iou > MATCH for each in graded]
    central = sum(each.central_hits for each in graded) / max(sum(each.shape[1] for each in hsil), 1)
    for matches, suffix, baseline in (hsil, "", central), (sil, " for any SIL", None):
        found = [each.any(axis=0).sum() for each in matches]
        lesions = [each.shape[1] for each in matches]
        scorer.share(f"recall{suffix}", found, lesions, baseline)
        scorer.share(f"{PPV}{suffix}", [each.any(axis=1).sum() for each in matches], list(map(len, matches)))
    best = [each.hsil_iou.max(axis=1, initial=0) for each in graded]
    scorer.share("mean IoU", [each.sum() for each in best], list(map(len, best)))
    scorer.share("boxes per image", list(map(len, best)))

    hit: dict[str, bool] = {}
    for each, matched in zip(graded, hsil, strict=True):
        if matched.shape[1]:
            hit[each.sample.patient] = hit.get(each.sample.patient, False) or bool(matched.any())
    patients = Scorer(HSIL_SITES[stain], list(hit))
    patients.share("HSIL patients hit", list(hit.values()))
    return scorer.figures + patients.figures


def _compare(sample: Sample, outcome: Outcome, lesions: Lesions) -> Comparison:
    finding = outcome if isinstance(outcome, Finding) else None
    truth = lesions.mask
    rows, columns = truth.shape
    outlined = finding.region.mask(rows, columns) if finding and finding.region else np.zeros_like(truth)
    sites = finding.sites if finding else ()
    numbers = np.flatnonzero(np.bincount(lesions.numbered.ravel())[1:]) + 1
    boxes = np.array([_box(lesions.numbered == number) for number in numbers]).reshape(-1, 4)
    detected = [site.box for site in sites]
    return Comparison(
        sample,
        finding,
        lesions.graded,
        pixels=truth.size,
        lesion=int(truth.sum()),
        outlined=int(outlined.sum()),
        overlap=int((outlined & truth).sum()),
        blobs=_blobs(truth),
        hsil_iou=_iou(detected, boxes[numbers % 2 == 0]),
        sil_iou=_iou(detected, boxes),
        central_hits=int((_iou([CENTRAL_BOX], boxes[numbers % 2 == 0]) > MATCH).sum()),
    )


def _box(mask: Mask) -> Table:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return np.asarray(np.array([x, y, x + width, y + height]) / np.tile(mask.shape[::-1], 2))


def _iou(*boxes: Sequence[Sequence[float]] | Table) -> Table:
    return np.asarray(box_iou(*(torch.tensor(np.array(each, float)).reshape(-1, 4) for each in boxes)))


def _blobs(truth: Mask) -> Table:
    rows, columns = truth.shape
    y, x = np.ogrid[:rows, :columns]
    distance = np.hypot(y - rows / 2, x - columns / 2) / rows
    disc, hit = (np.histogram(each, np.r_[0, BLOB_RADII])[0].cumsum() for each in (distance, distance[truth]))
    return np.asarray(np.c_[2 * hit, disc + truth.sum()], float)
