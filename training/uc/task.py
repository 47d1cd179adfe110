"""This module trains the UC network: supervised, by Pseudo-Label or FixMatch, or guided by location and
order. Where only examinations have labels, each of these learns from the labels that those imply.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dicom_node.errors import UserError
from models.findings import NotAssessed
from models.runtime import Runtime
from models.uc.examination import evidence_of, examination_score
from models.uc.network import LOCATIONS, UcNetwork
from models.uc.pipeline import LOCATION, MAYO, UC, UcPipeline
from models.uc.smoothing import smooth
from training.data.manifest import Sample
from training.data.pictures import picture_of
from training.data.splits import Split
from training.fit.loop import optimise
from training.fit.prepared_images import PreparedImage, PreparedImages
from training.fit.task import Task, calibrate, chunks, draw, initialised
from training.recipe import NetworkRecipe
from training.scoring import metrics
from training.uc import losses
from training.uc.discriminators import Discriminators
from training.uc.examinations import has_enough, ordered_examinations, put_together, recorded
from training.uc.losses import MISSING
from training.uc.multiple_instance import ImageLabels, bags_of, inferred_labels, is_labelled_by_examination
from training.uc.probe import fit_probe

CONFIDENT = 0.95
PERSISTENCES = (0, 0.3, 0.5, 0.7, 0.8, 0.9)
CALIBRATION_EXAMINATIONS = 1000
SHARED_ERROR = 0.5
"""One patient's images are assumed to share an error with this spread, relative to that of healthy stills."""


class UcTask(Task):
    """This task trains the UC network, and calibrates its answers for images and for examinations."""

    def __init__(
        self, name: str, samples: Sequence[Sample], recipe: NetworkRecipe, scratch: Path, runtime: Runtime
    ) -> None:
        def prepare(sample: Sample) -> PreparedImage | None:
            found = UcPipeline.find(picture_of(sample))
            return None if isinstance(found, NotAssessed) else (found.view(recipe), None)

        def labels(values: list[int | None]) -> Tensor:
            return torch.tensor([MISSING if value is None else int(value) for value in values])

        self.samples = samples
        self.recipe = recipe
        self.runtime = runtime
        self.images = PreparedImages(
            samples, prepare, recipe, upright=False, scratch=scratch, runtime=runtime
        )
        self.uc = labels([each.uc for each in samples])
        self.mayo = labels([each.mayo for each in samples])
        self.location = labels(
            [LOCATIONS.index(each.location) if each.location else None for each in samples]
        )

    @staticmethod
    def outputs(name: str, samples: Sequence[Sample], recipe: NetworkRecipe) -> list[str]:
        if all(sample.uc is None and sample.examination_mayo is None for sample in samples):
            return []
        outputs = [UC]
        grades = {sample.mayo for sample in samples} | {sample.examination_mayo for sample in samples}
        if recipe.mayo_weight and len(grades - {None}) == 4:
            outputs.append(MAYO)
        if recipe.location_weight and {sample.location for sample in samples} >= set(LOCATIONS):
            outputs.append(LOCATION)
        return outputs

    def fit(self, split: Split, seed: int, folder: Path) -> UcNetwork:
        train = self.images.usable(split.train)
        validation = self.images.usable(split.validation)
        network = initialised(lambda: UcNetwork(self.recipe.architecture), seed, self.runtime)
        if self.recipe.method == "probe":
            rows = self.labelled(train + validation, self._inferred(train + validation).uc)
            in_bags = [row for bag in bags_of(self.samples, train + validation) for row in bag]
            validation, logits, labels = fit_probe(self, network, list(dict.fromkeys(rows + in_bags)), seed)
        else:
            self._optimise(network, train, validation, seed, folder)
            logits = self.logits(network, validation)
            labels = self._inferred(validation, network)
        if not self._is_by_examination(validation):  # Labels that the model chose would flatter it.
            labels = ImageLabels(self.uc, self.mayo)
        self._set_decision(network, validation, logits, labels.uc)
        self._calibrate_examinations(network, validation, logits, labels, seed)
        return network.eval()

    def labelled(self, rows: Sequence[int], uc: Tensor | None = None) -> list[int]:
        """Return the rows that have a UC label, their own or one in `uc`, and insist on both classes."""
        labels = (self.uc if uc is None else uc).tolist()
        labelled = [row for row in rows if labels[row] != MISSING]
        if len({labels[row] for row in labelled}) < 2:
            raise UserError(
                "A part of the split lacks usable images with uc = 1 or uc = 0, or examinations with and "
                "without active UC. Label more patients."
            )
        return labelled

    def triplets(self, rows: Sequence[int]) -> list[list[int]]:
        """List every three consecutive images of one examination or, if the recipe says so, one segment."""
        triplets = [run[start : start + 3] for run in self.sequences(rows) for start in range(len(run) - 2)]
        if self.recipe.triplets_within == "examination":
            return triplets
        return [each for each in triplets if len({self.samples[row].location for row in each}) == 1]

    def sequences(self, rows: Sequence[int]) -> list[list[int]]:
        return ordered_examinations(self.samples, rows)

    @torch.no_grad()
    def uc_features(self, network: UcNetwork, rows: Sequence[int]) -> Tensor:
        batches = (self.images.feature_maps(network.encoder, chunk, "none") for chunk in chunks(rows, 64))
        return torch.cat([network(feature_maps, planes[:, :1])[0] for feature_maps, planes in batches])

    @torch.no_grad()
    def logits(self, network: UcNetwork, rows: Sequence[int]) -> Tensor:
        logits: Tensor = network.uc_classifier(self.uc_features(network, rows))
        return logits[:, 0].cpu()

    def smoothed(self, network: UcNetwork, rows: Sequence[int], logits: Tensor, persistence: float) -> Tensor:
        """Return the calibrated probabilities of some rows, smoothed along their examinations."""
        probabilities = dict(
            zip(rows, network.calibration(logits.to(self.runtime.device)).sigmoid().tolist(), strict=True)
        )
        for run in self.sequences(rows):
            own = [probabilities[row] for row in run]
            probabilities.update(zip(run, smooth(own, float(network.prevalence), persistence), strict=True))
        return torch.tensor(list(probabilities.values()))

    def accuracy(self, network: UcNetwork, rows: list[int]) -> float:
        return float(((self.logits(network, rows) > 0) == self.uc[rows]).float().mean())

    def _optimise(
        self, network: UcNetwork, train: list[int], validation: list[int], seed: int, folder: Path
    ) -> None:
        """Train the network. After each checkpoint it chooses the key instances of the examinations anew."""
        discriminators = Discriminators(network.width, self.runtime.device)
        triplets = self.triplets(train)
        labels = self._inferred(train)
        labelled = self.labelled(train, labels.uc)
        self.labelled(validation, self._inferred(validation).uc)

        def start_round(steps_done: int) -> None:
            nonlocal labels, labelled
            if steps_done:
                labels = self._inferred(train, network)
                labelled = self.labelled(train, labels.uc)

        optimise(
            network,
            lambda step: self._losses(network, discriminators, labels, labelled, train, triplets, step),
            lambda: self._validation_score(network, validation),
            self.recipe,
            len(train),
            seed,
            folder,
            self.runtime,
            {"discriminators": discriminators, "their optimizer": discriminators.optimizer},
            start_round,
        )

    @torch.no_grad()
    def _inferred(self, rows: list[int], network: UcNetwork | None = None) -> ImageLabels:
        """Return the labels with those added that subscores imply. A network chooses the key instances."""
        active = [row for row in rows if self.samples[row].examination_mayo]
        severities = None
        if network and active:
            head = network.severity if self.recipe.mayo_weight else network.uc_classifier
            severities = dict(
                zip(active, head(self.uc_features(network, active))[:, 0].tolist(), strict=True)
            )
        return inferred_labels(self.samples, ImageLabels(self.uc, self.mayo), rows, severities)

    def _is_by_examination(self, rows: list[int]) -> bool:
        return is_labelled_by_examination([self.samples[row] for row in rows])

    def _validation_score(self, network: UcNetwork, rows: list[int]) -> float:
        """Return the accuracy by image or, where examinations have the labels, the AUC by examination."""
        if not self._is_by_examination(rows):
            return self.accuracy(network, self.labelled(rows))
        table = [
            (
                bool(self.samples[bag[0]].examination_mayo),
                examination_score(self.logits(network, bag).numpy()),
            )
            for bag in bags_of(self.samples, rows)
        ]
        # Subscores of one kind give no AUC. All checkpoints then tie, and the last is kept.
        return float(np.nan_to_num(metrics.auc(np.array(table)), nan=0.5))

    def _losses(
        self,
        network: UcNetwork,
        discriminators: Discriminators,
        labels: ImageLabels,
        labelled: list[int],
        train: list[int],
        triplets: list[list[int]],
        step: int,
    ) -> dict[str, Tensor]:
        """Return one step's losses.

        The batch has labelled images and, where the method uses them, as many drawn from all images.
        """
        recipe = self.recipe
        size = self.recipe.batch_size
        ordered = bool(recipe.order_weight and triplets)
        rows = draw(labelled, size)
        others = []
        if ordered:
            others = [row for triplet in draw(triplets, max(size // 3, 1)) for row in triplet]
        elif recipe.method != "supervised" or recipe.location_weight:
            others = draw(train, size)
        feature_maps, planes = self.images.feature_maps(network.encoder, rows + others, recipe.augmentation)
        uc_features, location_features, _ = network(feature_maps, planes[:, :1])
        uc, mayo, location = (
            self.runtime.tensor(each.numpy()[rows + others]) for each in (*labels, self.location)
        )
        logits = network.uc_classifier(uc_features)

        weights = None
        if recipe.balanced:
            weights = self.runtime.tensor((len(labelled) / (2 * labels.uc[labelled].bincount())).numpy())
        terms = {"uc": losses.classification_loss(logits, uc, weights)}
        ramp = min(3 * step / recipe.steps, 1)  # Guesses and adversaries are of no use at first.
        if recipe.mayo_weight:
            terms["mayo"] = recipe.mayo_weight * losses.mayo_loss(
                network.severity(uc_features), network.cut_points, mayo
            )
        if recipe.location_weight:
            location_logits = network.location_classifier(location_features)
            terms["location"] = recipe.location_weight * losses.classification_loss(location_logits, location)
        if recipe.adversarial_weight:
            adversarial = discriminators(uc_features, location_features, uc, location)
            terms["adversarial"] = ramp * recipe.adversarial_weight * adversarial
        if ordered:
            ordinal = losses.ordinal_loss(uc_features[size:].unflatten(0, (-1, 3)), recipe.margin)
            terms["ordinal"] = recipe.order_weight * ordinal
        if recipe.method != "supervised":
            guesses = self._guesses(network, others, logits[size:])
            guessed = guesses.where(uc[size:] == MISSING, MISSING)
            share = (guessed != MISSING).float().mean()
            terms["unlabelled"] = (
                ramp * recipe.unlabelled_weight * share * losses.classification_loss(logits[size:], guessed)
            )
        return terms

    @torch.no_grad()
    def _guesses(self, network: UcNetwork, rows: list[int], logits: Tensor) -> Tensor:
        """Guess labels.

        Pseudo-Label takes its own answer; FixMatch asks a rotated view, and keeps sure ones.
        """
        if self.recipe.method == "pseudo-label":
            return (logits[:, 0] > 0).long()
        feature_maps, planes = self.images.feature_maps(network.encoder, rows, "rotation")
        probabilities = network.uc_classifier(network(feature_maps, planes[:, :1])[0])[:, 0].sigmoid()
        sure = torch.maximum(probabilities, 1 - probabilities) >= CONFIDENT
        return torch.where(sure, (probabilities > 0.5).long(), MISSING)

    def _set_decision(self, network: UcNetwork, rows: list[int], logits: Tensor, uc: Tensor) -> None:
        """Calibrate on validation images, and smooth along examinations only if that wins there.

        Unlabelled images count as neighbours, as they will when the network is served. Only the images' own
        labels can show that smoothing wins.
        """
        known = uc[rows] != MISSING
        truth = uc[rows][known]
        calibrate(network.calibration, logits[known].numpy(), truth.numpy(), self.recipe.balanced)
        network.prevalence.fill_(0.5 if self.recipe.balanced else truth.float().mean())
        network.indeterminate_from.fill_(self.recipe.indeterminate[0])
        network.indeterminate_to.fill_(self.recipe.indeterminate[1])
        correct = [
            ((self.smoothed(network, rows, logits, each) >= 0.5) == self.uc[rows]).sum()
            for each in PERSISTENCES
        ]
        network.persistence.fill_(PERSISTENCES[np.argmax(correct)])

    def _calibrate_examinations(
        self, network: UcNetwork, rows: list[int], logits: Tensor, labels: ImageLabels, seed: int
    ) -> None:
        def relabelled(row: int) -> Sample:
            """Give a sample the labels in use. Some may be inferred or, in an experiment, hidden."""
            if labels.uc[row] == MISSING:
                return replace(self.samples[row], uc=None, mayo=None)
            mayo = None if labels.mayo[row] == MISSING else int(labels.mayo[row])
            return replace(self.samples[row], uc=bool(labels.uc[row]), mayo=mayo)

        rng = np.random.default_rng(seed)
        samples = [relabelled(row) for row in rows]
        probabilities = network.calibration(logits.to(self.runtime.device)).sigmoid().tolist()
        evidence = evidence_of(probabilities, float(network.prevalence))
        labelled = recorded(samples)
        spread = 0.0
        if not has_enough(labelled):
            labelled = put_together(samples, CALIBRATION_EXAMINATIONS, rng)
            spread = SHARED_ERROR * float(evidence[[each.uc is False for each in samples]].std())
        scores = [examination_score(evidence[each.rows] + rng.normal(0, spread)) for each in labelled]
        truth = [each.is_active for each in labelled]
        calibrate(network.examination_calibration, np.array(scores), truth, balanced=True)
