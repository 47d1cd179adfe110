"""This module trains the case classifier, the segmenters and the detectors."""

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
from models.colposcopy.classifier import STAINS, CaseClassifier, clinical_code
from models.colposcopy.detector import Detector
from models.colposcopy.outputs import AREAS, HSIL_SITES, LSIL
from models.colposcopy.segmenter import Segmenter
from models.findings import Clinical, NotAssessed, Stain
from models.nets.encoder import coarsen
from models.runtime import Runtime
from training.data.manifest import Sample, examinations
from training.data.pictures import lesions_of, picture_of
from training.data.splits import VALIDATION_EVERY, Split
from training.fit.loop import optimise
from training.fit.prepared_images import PreparedImage, PreparedImages
from training.fit.task import Task, calibrate, chunks, draw, initialised
from training.recipe import Augmentation, NetworkRecipe
from training.scoring import metrics

THRESHOLDS = torch.arange(0.15, 0.8, 0.05)
INNER_FOLDS = 3

Case = dict[Stain, list[int]]
"""A case lists the rows of each of its stains."""


class ClassifierTask(Task):
    """This task trains the case classifier on the cases that have histology."""

    def __init__(
        self, name: str, samples: Sequence[Sample], recipe: NetworkRecipe, scratch: Path, runtime: Runtime
    ) -> None:
        def prepare(sample: Sample) -> PreparedImage | None:
            if sample.is_lsil_or_worse is None or sample.stain not in STAINS:
                return None
            found = find_colpophotograph(picture_of(sample))
            return None if isinstance(found, NotAssessed) else (found.close_up.view(recipe), None)

        self.samples = samples
        self.recipe = recipe
        self.runtime = runtime
        self.images = PreparedImages(samples, prepare, recipe, upright=True, scratch=scratch, runtime=runtime)

    @staticmethod
    def outputs(name: str, samples: Sequence[Sample], recipe: NetworkRecipe) -> list[str]:
        stains = {each.stain for each in samples if each.is_lsil_or_worse is not None}
        return [LSIL] if stains >= set(STAINS) else []

    def fit(self, split: Split, seed: int, folder: Path) -> CaseClassifier:
        recipe = self.recipe
        network = initialised(lambda: CaseClassifier(recipe.architecture), seed, self.runtime)
        train = self._cases(network, split.train)
        validation = self._cases(network, split.validation)
        truth = self._labels(validation).cpu().numpy()

        def losses(_: int) -> dict[str, Tensor]:
            cases = draw(train, recipe.batch_size)
            logits = self._logits(network, cases, recipe.augmentation, recipe.input_dropout)
            weight = torch.tensor(recipe.positive_weight, device=self.runtime.device)
            return {
                "case": functional.binary_cross_entropy_with_logits(
                    logits, self._labels(cases), pos_weight=weight
                )
            }

        @torch.no_grad()
        def validation_logits() -> np.ndarray:
            return (
                torch.cat([self._logits(network, each, "none", 0) for each in chunks(validation, 16)])
                .cpu()
                .numpy()
            )

        optimise(
            network,
            losses,
            lambda: metrics.auc(np.c_[truth, validation_logits()]),
            recipe,
            len(train),
            seed,
            folder,
            self.runtime,
        )
        calibrate(network.calibration, validation_logits(), truth, recipe.balanced)
        return network

    def _cases(self, network: CaseClassifier, rows: Sequence[int]) -> list[Case]:
        """Group rows into cases, and keep those that the served classifier would assess."""
        cases = []
        for case in examinations(self.samples, self.images.usable(rows)):
            stained = {stain: [row for row in case if self.samples[row].stain == stain] for stain in STAINS}
            stained = {stain: rows for stain, rows in stained.items() if rows}
            if not network.reason_to_decline(list(stained), self.samples[case[0]].clinical):
                cases.append(stained)
        if len(self._labels(cases).unique()) < 2:
            raise UserError(
                "A part of the split lacks complete normal or LSIL+ cases. Add cases, or use the recipe "
                "tolerant, which takes cases with a stain or clinical values missing."
            )
        return cases

    def _sample(self, case: Case) -> Sample:
        return self.samples[next(iter(case.values()))[0]]

    def _labels(self, cases: Sequence[Case]) -> Tensor:
        return torch.tensor(
            [float(bool(self._sample(case).is_lsil_or_worse)) for case in cases], device=self.runtime.device
        )

    def _logits(
        self, network: CaseClassifier, cases: Sequence[Case], level: Augmentation, dropout: float
    ) -> Tensor:
        # At most one stain of a case is hidden, since a case without pictures is never served.
        hidden = [
            draw(STAINS, 1)[0] if len(case) > 1 and torch.rand(()) < 2 * dropout else None for case in cases
        ]
        embeddings = []
        for stain in STAINS:
            embedding = torch.zeros(len(cases), network.width + 1, device=self.runtime.device)
            shown = [index for index, case in enumerate(cases) if stain in case and hidden[index] != stain]
            if shown:
                rows = [self._pick(cases[index][stain], level) for index in shown]
                feature_maps, planes = self.images.feature_maps(network.encoders[stain], rows, level)
                embedding[shown] = network.embed(stain, feature_maps, planes[:, :1]).float()
            embeddings.append(embedding)
        codes = [clinical_code(_partly_hidden(self._sample(case).clinical, dropout)) for case in cases]
        logits: Tensor = network(
            embeddings, torch.tensor(codes, dtype=torch.float32, device=self.runtime.device)
        )
        return logits

    def _pick(self, rows: list[int], level: Augmentation) -> int:
        return max(rows, key=self.images.sharpness.__getitem__) if level == "none" else draw(rows, 1)[0]


def _partly_hidden(clinical: Clinical, dropout: float) -> Clinical:
    nothing_known = torch.rand(()) < dropout / 2
    return Clinical(
        **{name: value for name, value in clinical if not nothing_known and torch.rand(()) >= dropout}
    )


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
        return [AREAS[stain]] if any(each.region and each.stain == stain for each in samples) else []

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

        optimise(detector, losses, f1, recipe, len(train), seed, folder, self.runtime)
        detector.threshold.fill_(recipe.threshold or 0)
        return detector


def _hsil_target(numbered: Tensor) -> dict[str, Tensor]:
    numbers = numbered.unique()
    masks = numbered == numbers[(numbers > 0) & (numbers % 2 == 0), None, None]
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1], device=masks.device)
    return {"boxes": boxes, "masks": masks.byte(), "labels": torch.ones_like(boxes[:, 0], dtype=torch.long)}


def _stain(network: str) -> Stain:
    return cast(Stain, network.partition("_")[0])
