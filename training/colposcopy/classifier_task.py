"""This module trains the case classifier, and chooses its operating points."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dicom_node.errors import UserError
from models.colposcopy.cervix import find_colpophotograph
from models.colposcopy.classifier import (
    CLINICAL_INPUTS,
    STAINS,
    AdditiveClassifier,
    CaseClassifier,
    FusedClassifier,
    clinical_code,
    nested_probabilities,
    ranked_code,
)
from models.colposcopy.outputs import LSIL, TARGETS
from models.findings import Clinical, NotAssessed, Stain
from models.runtime import Runtime
from training.colposcopy import stacking
from training.data.manifest import Sample, examinations
from training.data.pictures import picture_of
from training.data.splits import Split
from training.fit.loop import optimise
from training.fit.prepared_images import PreparedImage, PreparedImages
from training.fit.task import Task, calibrate, chunks, draw, initialised
from training.recipe import Augmentation, NetworkRecipe
from training.scoring import metrics
from training.scoring.metrics import Table

MIN_PATIENTS_PER_CLASS = 10
"""A target beyond LSIL+ is learnt only with this many patients on each side."""
MIN_PATIENTS_PER_INPUT = 5
"""A stain needs this many patients, and a clinical value so many that differ from the rest."""

Case = dict[Stain, list[int]]
"""A case lists the rows of each of its stains."""
Fitted = tuple[CaseClassifier, list[Case], Tensor]
"""A fit gives a classifier, the cases that validated it, and their logits as cases x targets."""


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
        labelled = [each for each in samples if each.is_lsil_or_worse is not None]
        stains = _learnable_stains(labelled)
        if not recipe.additive:
            return [LSIL] if {each.stain for each in labelled} >= set(STAINS) else []
        further = [target for target in TARGETS if target != LSIL and _has_both_classes(labelled, target)]
        return [LSIL, *further] if stains else []

    @classmethod
    def adapted(cls, name: str, samples: Sequence[Sample], recipe: NetworkRecipe) -> NetworkRecipe:
        """Name the targets and the inputs that these samples can teach. The paper's classifier needs all."""
        labelled = [each for each in samples if each.is_lsil_or_worse is not None]
        inputs = [*(_learnable_stains(labelled) if recipe.additive else STAINS)]
        is_papers = not (recipe.additive or recipe.input_dropout)
        inputs += [each for each in CLINICAL_INPUTS if is_papers or _varies(labelled, each)]
        targets = cls.outputs(name, samples, recipe)
        return recipe.model_copy(update={"inputs": tuple(inputs), "targets": tuple(targets)})

    def fit(self, split: Split, seed: int, folder: Path) -> CaseClassifier:
        fit = self._fit_additive if self.recipe.additive else self._fit_fused
        network, cases, logits = fit(split, seed, folder)
        if sensitivity := self.recipe.sensitivity:
            probabilities = nested_probabilities(logits)
            for target, column in zip(network.targets, probabilities.T, strict=True):
                positives = sorted(column[self._labels(cases, target) == 1].tolist())
                if positives:
                    # A new positive falls below the k-th lowest of n with a chance of k / (n + 1).
                    rank = int(round((1 - sensitivity) * (len(positives) + 1), 6))
                    network.set_threshold(target, positives[max(rank, 1) - 1])
        return network

    def _fit_additive(self, split: Split, seed: int, folder: Path) -> Fitted:
        """Fit the clinical model and each stain's on their own, and weigh them on cases that are new to all.

        Cross-validation makes every case new to a probe. A trained encoder leaves the validation cases.
        """
        network = initialised(lambda: AdditiveClassifier(self.recipe.architecture), seed, self.runtime)
        train = self._cases(network, split.train)
        cases = train + self._cases(network, split.validation)
        truth = np.stack([self._labels(cases, target).cpu().numpy() for target in network.targets], axis=1)
        patients = [self._sample(case).patient for case in cases]
        if self.recipe.frozen:
            held_out = slice(None)
            scores = self._fit_probes(network, cases, truth)
        else:
            held_out = slice(len(train), None)
            scores = self._fit_encoders(network, train, cases[held_out], seed, folder)

        clinical = [network.learnt(self._sample(case).clinical) for case in cases]
        network.mean_code.copy_(torch.stack(list(map(ranked_code, clinical))).nanmean(dim=0).nan_to_num())
        codes = network.centred_codes(clinical).cpu().numpy()
        masked = np.ma.masked_invalid(scores)
        means = masked.mean(axis=0).filled(0)
        spreads = masked.std(axis=0).filled(0).clip(min=1e-6)
        standardised = np.nan_to_num((scores - means) / spreads)
        logits = []
        for index, labels in enumerate(truth.T):
            term = stacking.clinical_term(codes, labels, patients)
            pictures = standardised[:, :, index]
            slope, weights, intercept = stacking.stack(term.held_out[held_out], pictures, labels[held_out])
            if self.recipe.balanced:
                intercept -= stacking.log_odds(labels)
            logits.append(slope * term.held_out[held_out] + pictures @ weights + intercept)
            _set_row(network.clinical, index, slope * term.weight, slope * term.bias + intercept)
            for head, weight, mean in zip(
                network.heads.values(), weights / spreads[:, index], means[:, index], strict=True
            ):
                row, bias = (each[index].detach().cpu().numpy() for each in head.parameters())
                _set_row(head, index, weight * row, weight * (bias - mean))
        return network, cases[held_out], torch.tensor(np.stack(logits, axis=1), device=self.runtime.device)

    def _fit_probes(self, network: AdditiveClassifier, cases: Sequence[Case], truth: Table) -> Table:
        """Fit the heads on a frozen encoder, and return held-out scores as cases x stains x targets."""
        scores = np.full((len(cases), len(network.encoders), network.width), np.nan)
        for place, (stain, encoder) in enumerate(network.encoders.items()):
            shown = [index for index, case in enumerate(cases) if stain in case]
            patients = [self._sample(cases[index]).patient for index in shown]
            if len(set(patients)) < 2:  # Without a held-out score, stacking gives this stain no weight.
                continue
            rows = [self._pick(cases[index][stain], "none") for index in shown]
            features = self.images.pooled(encoder, rows).double().numpy()
            for index, labels in enumerate(truth[shown].T):
                term = stacking.probe_term(features, labels, patients)
                _set_row(network.heads[stain], index, term.weight, term.bias)
                scores[shown, place, index] = term.held_out
        return scores

    def _fit_encoders(
        self, network: AdditiveClassifier, train: list[Case], validation: list[Case], seed: int, folder: Path
    ) -> Table:
        """Train each stain's encoder and head, and return validation scores as cases x stains x targets."""
        recipe = self.recipe
        positive_weight = torch.tensor(recipe.positive_weight, device=self.runtime.device)
        stained = {stain: [case for case in train if stain in case] for stain in network.encoders}

        def terms(stain: Stain, cases: Sequence[Case], level: Augmentation) -> Tensor:
            rows = [self._pick(case[stain], level) for case in cases]
            feature_maps, planes = self.images.feature_maps(network.encoders[stain], rows, level)
            return network.embed(stain, feature_maps, planes[:, :1])[:, :-1].float()

        def losses(_: int) -> dict[str, Tensor]:
            by_stain: dict[str, Tensor] = {}
            for stain in network.encoders:
                if stained[stain]:
                    cases = draw(stained[stain], recipe.batch_size)
                    labels = torch.stack([self._labels(cases, target) for target in network.targets], dim=1)
                    by_stain[stain] = functional.binary_cross_entropy_with_logits(
                        terms(stain, cases, recipe.augmentation), labels, pos_weight=positive_weight
                    )
            return by_stain

        @torch.no_grad()
        def scores() -> Table:
            table = np.full((len(validation), len(network.encoders), network.width), np.nan)
            for place, stain in enumerate(network.encoders):
                for shown in chunks([index for index, case in enumerate(validation) if stain in case], 16):
                    table[shown, place] = terms(stain, [validation[at] for at in shown], "none").cpu().numpy()
            return table

        def score() -> float:
            return metrics.auc(np.c_[self._labels(validation).cpu(), np.nanmean(scores()[:, :, 0], axis=1)])

        optimise(network, losses, score, recipe, len(train), seed, folder, self.runtime)
        return scores()

    def _fit_fused(self, split: Split, seed: int, folder: Path) -> Fitted:
        recipe = self.recipe
        network = initialised(lambda: FusedClassifier(recipe.architecture), seed, self.runtime)
        train = self._cases(network, split.train)
        validation = self._cases(network, split.validation)
        truth = self._labels(validation).cpu().numpy()
        weight = torch.tensor(recipe.positive_weight, device=self.runtime.device)

        def losses(_: int) -> dict[str, Tensor]:
            cases = draw(train, recipe.batch_size)
            logits = self._logits(network, cases, recipe.augmentation, recipe.input_dropout)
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
        logits = validation_logits()
        calibrate(network.calibration, logits, truth, recipe.balanced)
        return network, validation, network.calibration(self.runtime.tensor(logits))[:, None]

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

    def _labels(self, cases: Sequence[Case], target: str = LSIL) -> Tensor:
        labels = [self._sample(case).histology in TARGETS[target].histologies for case in cases]
        return self.runtime.tensor(np.array(labels, np.float32))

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
                places = self.runtime.tensor(np.array(shown))
                embedding[places] = network.embed(stain, feature_maps, planes[:, :1]).float()
            embeddings.append(embedding)
        clinical = [_partly_hidden(network.learnt(self._sample(case).clinical), dropout) for case in cases]
        logits: Tensor = network(embeddings, clinical)
        return logits

    def _pick(self, rows: list[int], level: Augmentation) -> int:
        return max(rows, key=self.images.sharpness.__getitem__) if level == "none" else draw(rows, 1)[0]


def _partly_hidden(clinical: Clinical, dropout: float) -> Clinical:
    nothing_known = torch.rand(()) < dropout / 2
    return Clinical(
        **{name: value for name, value in clinical if not nothing_known and torch.rand(()) >= dropout}
    )


def _learnable_stains(labelled: Sequence[Sample]) -> list[Stain]:
    patients = Counter(stain for _, stain in {(each.patient, each.stain) for each in labelled})
    return [stain for stain in STAINS if patients[stain] >= MIN_PATIENTS_PER_INPUT]


def _has_both_classes(labelled: Sequence[Sample], target: str) -> bool:
    labels = {(each.patient, each.histology in TARGETS[target].histologies) for each in labelled}
    patients = Counter(label for _, label in labels)
    return min(patients[False], patients[True]) >= MIN_PATIENTS_PER_CLASS


def _varies(labelled: Sequence[Sample], name: str) -> bool:
    """Tell whether enough patients have a clinical value whose code is not the commonest."""
    codes = {
        (each.patient, tuple(clinical_code(Clinical(**{name: getattr(each, name)})))) for each in labelled
    }
    patients = Counter(code for _, code in codes if any(code))
    return patients.total() - max(patients.values(), default=0) >= MIN_PATIENTS_PER_INPUT


def _set_row(layer: nn.Module, row: int, weight: Table, bias: float) -> None:
    layer.get_parameter("weight").data[row] = torch.tensor(weight)
    layer.get_parameter("bias").data[row] = float(bias)
