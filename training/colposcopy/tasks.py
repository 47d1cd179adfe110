"""This module trains the segmenters and the detectors."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou, masks_to_boxes, sigmoid_focal_loss

from dicom_node.errors import UserError
from models.colposcopy.cervix import find_colpophotograph
from models.colposcopy.detector import Detector
from models.colposcopy.outputs import AREAS, HSIL_SITES, SIL_AREAS
from models.colposcopy.segmenter import Segmenter
from models.findings import NotAssessed, Stain
from models.nets.encoder import coarsen
from models.runtime import Runtime
from training.data.manifest import Sample
from training.data.pictures import lesions_of, picture_of
from training.data.splits import VALIDATION_EVERY, Split
from training.fit.loop import optimise
from training.fit.prepared_images import PreparedImage, PreparedImages
from training.fit.task import Task, chunks, draw, initialised
from training.recipe import Augmentation, NetworkRecipe

THRESHOLDS = torch.arange(0.15, 0.8, 0.05)
INNER_FOLDS = 3


class OutlinedTask(Task):
    """This task's network learns from the outlines of one stain, which the network's name begins with."""

    needs_grades = False

    def __init__(
        self, name: str, samples: Sequence[Sample], recipe: NetworkRecipe, scratch: Path, runtime: Runtime
    ) -> None:
        def prepare(sample: Sample) -> PreparedImage | None:
            if sample.region is None or sample.stain != _stain(name):
                return None
            picture = picture_of(sample)
            found = find_colpophotograph(picture)
            lesions = lesions_of(sample, picture.pixels.shape)
            if (
                isinstance(found, NotAssessed)
                or lesions is None
                or (self.needs_grades and not lesions.graded)
            ):
                return None
            view = found.view(recipe)
            return view, view.place(lesions.numbered, labels=True)

        self.name = name
        self.samples = samples
        self.recipe = recipe
        self.runtime = runtime
        self.images = PreparedImages(samples, prepare, recipe, upright=True, scratch=scratch, runtime=runtime)

    def rows(self, split: Split) -> tuple[list[int], list[int]]:
        """Return the usable rows for training and for validation."""
        train = self.images.usable(split.train)
        validation = self.images.usable(split.validation)
        if not train or not validation:
            raise UserError(
                f"Too few usable outlines for the {self.name}. Add some, or set it to false in a recipe."
            )
        return train, validation


class SegmenterTask(OutlinedTask):
    """This task trains a segmenter, and chooses its thresholds."""

    @staticmethod
    def outputs(name: str, samples: Sequence[Sample], recipe: NetworkRecipe) -> list[str]:
        stain = _stain(name)
        outlined = [each for each in samples if each.region and each.stain == stain]
        if not outlined:
            return []
        # An empty mask names no grade, and says nothing about what the other outlines show.
        annotations = (lesions_of(each) for each in outlined)
        grades = {each.graded for each in annotations if each and each.mask.any()}
        return [SIL_AREAS[stain] if grades == {True} else AREAS[stain]]

    def fit(self, split: Split, seed: int, folder: Path) -> Segmenter:
        train, validation = self.rows(split)
        network = self._fit(train, validation, seed, folder)
        if self.recipe.leave_empty and (peaks := self._held_out_peaks(train + validation, seed, folder)):
            network.min_peak.fill_(np.quantile(peaks, self.recipe.leave_empty))
        return network

    def _held_out_peaks(self, rows: list[int], seed: int, folder: Path) -> list[float]:
        """Find each lesion-free picture's highest logit, under a network that did not learn from it."""
        is_real = any(not self.samples[row].generated for row in rows)
        scored = [row for row in rows if not (is_real and self.samples[row].generated)]
        patients = list(dict.fromkeys(self.samples[row].patient for row in scored))
        peaks = []
        for fold in range(INNER_FOLDS):
            held_out = set(patients[fold::INNER_FOLDS])
            others = [row for row in rows if self.samples[row].patient not in held_out]
            spared = len(others) // VALIDATION_EVERY + 1
            inner = folder.with_name(f"{folder.name}-{fold + 1}")
            network = self._fit(others[spared:], others[:spared], seed, inner)
            for row in set(rows).difference(others):
                with torch.no_grad():
                    feature_maps, planes = self.images.feature_maps(network.encoder, [row], "none")
                    logits = network(feature_maps)
                tissue, lesion = coarsen(planes, like=logits)[0]
                if not lesion.any():
                    peaks.append(float(logits[0, 0][tissue > 0].max()))
        return peaks

    def _fit(self, train: list[int], validation: list[int], seed: int, folder: Path) -> Segmenter:
        recipe = self.recipe
        network = initialised(lambda: Segmenter(recipe.architecture), seed, self.runtime)
        if recipe.validations == 1 and recipe.threshold:  # Nothing is left to choose, so no image is spared.
            train = train + validation

        def predict(rows: Sequence[int], level: Augmentation) -> tuple[Tensor, Tensor]:
            feature_maps, planes = self.images.feature_maps(network.encoder, rows, level)
            logits = network(feature_maps).float()
            return logits, coarsen(planes[:, 1:], like=logits)

        def losses(_: int) -> dict[str, Tensor]:
            logits, lesion = predict(draw(train, recipe.batch_size), recipe.augmentation)
            if recipe.loss == "focal":
                return {"focal": sigmoid_focal_loss(logits, lesion, reduction="mean")}
            return {"cross-entropy": functional.binary_cross_entropy_with_logits(logits, lesion)}

        def dice() -> float:
            """Return the Dice at the best threshold, and set that, so that it joins the checkpoint."""
            thresholds = (torch.tensor([recipe.threshold]) if recipe.threshold else THRESHOLDS).to(
                self.runtime.device
            )
            overlap, total = torch.zeros(2, len(thresholds), device=self.runtime.device)
            for rows in chunks(validation, 16):
                logits, lesion = (each.flatten()[:, None] for each in predict(rows, "none"))
                outlined = logits.sigmoid() >= thresholds
                overlap = overlap + (outlined * lesion).sum(0)
                total = total + outlined.sum(0) + lesion.sum()
            scores = 2 * overlap / total.clamp(min=1)
            network.threshold.copy_(thresholds[scores.argmax()])
            return float(scores.max())

        optimise(network, losses, dice, recipe, len(train), seed, folder, self.runtime)
        return network


class DetectorTask(OutlinedTask):
    """This task trains a detector on the outlines that tell HSIL from lesser lesions."""

    needs_grades = True

    @staticmethod
    def outputs(name: str, samples: Sequence[Sample], recipe: NetworkRecipe) -> list[str]:
        stain = _stain(name)
        outlined = (
            each for each in samples if each.stain == stain and each.region and each.region.suffix == ".json"
        )
        return [HSIL_SITES[stain]] if any(each.histology in ("HSIL", "cancer") for each in outlined) else []

    def fit(self, split: Split, seed: int, folder: Path) -> Detector:
        recipe = self.recipe
        (train, validation) = self.rows(split)
        detector = initialised(lambda: Detector(recipe.architecture), seed, self.runtime)

        def losses(_: int) -> dict[str, Tensor]:
            pictures, planes = self.images.pictures(draw(train, recipe.batch_size), recipe.augmentation)
            return dict(detector.network(list(pictures), [_hsil_target(each[1]) for each in planes]))

        def f1() -> float:
            hits = 0.0
            total = 0.0
            for rows in chunks(validation, recipe.batch_size):
                pictures, planes = self.images.pictures(rows, "none")
                for found, each in zip(detector.network(list(pictures)), planes, strict=True):
                    matches = box_iou(found["boxes"], _hsil_target(each[1])["boxes"]) > 0.5
                    hits += float(matches.any(dim=0).sum())
                    total += sum(matches.shape)
            return 2 * hits / max(total, 1)

        # The mask head's batch has as many boxes as touch a lesion, which differs at each step.
        optimise(detector, losses, f1, recipe, len(train), seed, folder, self.runtime, fixed_shapes=False)
        detector.threshold.fill_(recipe.threshold or 0)
        return detector


def _hsil_target(numbered: Tensor) -> dict[str, Tensor]:
    numbers = numbered.unique()
    masks = numbered == numbers[(numbers > 0) & (numbers % 2 == 0), None, None]
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1], device=masks.device)
    return {"boxes": boxes, "masks": masks.byte(), "labels": torch.ones_like(boxes[:, 0], dtype=torch.long)}


def _stain(network: str) -> Stain:
    return cast(Stain, network.partition("_")[0])
