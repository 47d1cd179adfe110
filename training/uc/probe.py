"""This module fits a linear probe: a ridge regression on a frozen encoder's mean features.

That is the most that a few hundred labels support.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor, nn

from models.uc.network import LOCATIONS, UcNetwork
from models.uc.pipeline import LOCATION, MAYO
from training.data.manifest import Sample
from training.fit.prepared_images import PreparedImages
from training.recipe import NetworkRecipe
from training.uc.losses import MISSING
from training.uc.multiple_instance import ImageLabels, bags_of, inferred_labels

PENALTIES = np.logspace(-1, 1.5, 6)
"""These ridge penalties are tried, each multiplied by the number of features."""
INNER_FOLDS = 5
GENERATED_WEIGHT = 0.2
ROUNDS = 3
"""Key instances are chosen so many times."""


class LabelledImages(Protocol):
    """A probe learns from this part of `UcTask`."""

    samples: Sequence[Sample]
    recipe: NetworkRecipe
    images: PreparedImages
    uc: Tensor
    mayo: Tensor
    location: Tensor

    @staticmethod
    def outputs(name: str, samples: Sequence[Sample], recipe: NetworkRecipe) -> list[str]: ...


def fit_probe(
    task: LabelledImages, network: UcNetwork, rows: list[int], seed: int
) -> tuple[list[int], Tensor, ImageLabels]:
    """Fit the network's linear heads.

    Return the rows for calibration, their out-of-fold scores, and the labels that were learnt from.
    """
    learnt = ImageLabels(task.uc, task.mayo)
    if bags_of(task.samples, rows):
        severities = _held_out_severities(task, network, rows, seed)
        learnt = inferred_labels(task.samples, learnt, severities.keys(), severities)

    def regress(
        layer: nn.Linear, labels: Tensor, targets: Tensor, keep_unlabelled: bool = False
    ) -> tuple[list[int], Any]:
        known = [row for row in rows if keep_unlabelled or labels[row] != MISSING]
        samples = [task.samples[row] for row in known]
        mixed_in = _mixed_in(samples)
        features = task.images.pooled(network.encoder, known).double().numpy()
        patients = np.array([each.patient for each in samples])
        scores = _ridge(
            layer, features, labels[known].numpy(), targets[known].double().numpy(), patients, mixed_in, seed
        )
        return [row for row, skip in zip(known, mixed_in, strict=True) if not skip], scores

    outputs = task.outputs("classifier", [task.samples[row] for row in rows], task.recipe)
    if MAYO in outputs:
        graded, scores = regress(network.severity, learnt.mayo, learnt.mayo[:, None])
        # Regression shrinks scores towards the middle; these cut points give each grade its share back.
        shares = [float((learnt.mayo[graded] <= grade).float().mean()) for grade in range(3)]
        network.cut_points.data.copy_(torch.tensor(np.quantile(scores, shares)))
    if LOCATION in outputs:
        regress(
            network.location_classifier, task.location, task.location[:, None] == torch.arange(len(LOCATIONS))
        )
    scored, scores = regress(network.uc_classifier, learnt.uc, learnt.uc[:, None] - 0.5, keep_unlabelled=True)
    return scored, torch.tensor(scores[:, 0]).float(), learnt


def _held_out_severities(
    task: LabelledImages, network: UcNetwork, rows: list[int], seed: int
) -> dict[int, float]:
    """Score each image by multiple-instance learning on other patients.

    A model that had learnt from an examination would confirm its own first guess at the key instances.
    """
    samples = [task.samples[row] for row in rows]
    real = np.array(rows)[~_mixed_in(samples)]
    patients = [task.samples[row].patient for row in real]
    pooled = task.images.pooled(network.encoder, real.tolist()).mean(dim=1)
    features = StandardScaler().fit_transform(pooled.double().numpy())
    own = ImageLabels(task.uc, task.mayo)
    held_out: dict[int, float] = {}
    for train, check in _folds(patients, seed):
        severities = None
        for _ in range(ROUNDS):
            labels = inferred_labels(task.samples, own, real[train].tolist(), severities)
            grades = torch.maximum(labels.uc, labels.mayo).numpy()[real]  # Ungraded UC is at least Mayo 1.
            known = train[grades[train] != MISSING]
            ridge = Ridge(PENALTIES[0] * features.shape[1]).fit(features[known], grades[known])
            severities = dict(zip(real.tolist(), ridge.predict(features).tolist(), strict=True))
        held_out.update(zip(real[check].tolist(), ridge.predict(features[check]).tolist(), strict=True))
    return held_out


def _mixed_in(samples: Sequence[Sample]) -> Any:
    """Mark the generated images among real ones. Without real images, the generated ones count fully."""
    is_generated = np.array([bool(each.generated) for each in samples])
    return is_generated & ~is_generated.all()


def _folds(patients: Any, seed: int) -> list[tuple[Any, Any]]:
    folds = GroupKFold(min(INNER_FOLDS, len(set(patients))), shuffle=True, random_state=seed)
    return list(folds.split(patients, groups=patients))


def _ridge(
    layer: nn.Linear, features: Any, labels: Any, targets: Any, patients: Any, mixed_in: Any, seed: int
) -> Any:
    """Fit `layer` to images x copies x features. The penalty is chosen by cross-validation within them.

    Return the out-of-fold scores of the real images. Those without a label are scored, but not learnt from.
    """
    _, copies, width = features.shape
    real = np.flatnonzero(~mixed_in)
    generated = np.flatnonzero(mixed_in)
    scaler = StandardScaler().fit(features[real].reshape(-1, width))
    features = (features - scaler.mean_) / scaler.scale_
    weights = np.full(len(labels), GENERATED_WEIGHT)
    labelled = real[labels[real] != MISSING]
    weights[real] = 0
    weights[labelled] = compute_sample_weight("balanced", labels[labelled])

    def fit(rows: Any, penalty: float) -> Ridge:
        rows = np.r_[rows, generated]
        rows = rows[labels[rows] != MISSING]
        return Ridge(penalty * width).fit(
            features[rows].reshape(-1, width),
            targets[rows].repeat(copies, axis=0),
            weights[rows].repeat(copies),
        )

    def held_out_scores(penalty: float) -> Any:
        scores = np.empty_like(targets[real])
        for train, check in _folds(patients[real], seed):
            scores[check] = (
                fit(real[train], penalty).predict(features[real[check], 0]).reshape(len(check), -1)
            )
        return scores

    candidates = {penalty: held_out_scores(penalty) for penalty in PENALTIES}
    best = min(
        candidates, key=lambda penalty: weights[real] @ np.square(candidates[penalty] - targets[real]).sum(1)
    )
    regression = fit(real, best)
    weight = np.atleast_2d(regression.coef_) / scaler.scale_
    bias = regression.intercept_ - weight @ scaler.mean_
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return candidates[best]
