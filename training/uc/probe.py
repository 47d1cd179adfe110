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

PENALTIES = np.logspace(-1, 1.5, 6)
"""These ridge penalties are tried, each multiplied by the number of features."""
INNER_FOLDS = 5
GENERATED_WEIGHT = 0.2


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
) -> tuple[list[int], Tensor]:
    """Fit the network's linear heads, and return the rows for calibration with their out-of-fold scores."""

    def regress(layer: nn.Linear, labels: Tensor, targets: Tensor) -> tuple[list[int], Any]:
        known = [row for row in rows if labels[row] != MISSING]
        samples = [task.samples[row] for row in known]
        is_generated = np.array([bool(each.generated) for each in samples])
        mixed_in = is_generated & ~is_generated.all()  # Without real images, the generated ones count fully.
        features = task.images.pooled(network.encoder, known).double().numpy()
        patients = np.array([each.patient for each in samples])
        scores = _ridge(
            layer, features, labels[known].numpy(), targets[known].double().numpy(), patients, mixed_in, seed
        )
        return [row for row, skip in zip(known, mixed_in, strict=True) if not skip], scores

    outputs = task.outputs("classifier", [task.samples[row] for row in rows], task.recipe)
    if MAYO in outputs:
        graded, scores = regress(network.severity, task.mayo, task.mayo[:, None])
        # Regression shrinks scores towards the middle; these cut points give each grade its share back.
        shares = [float((task.mayo[graded] <= grade).float().mean()) for grade in range(3)]
        network.cut_points.data.copy_(torch.tensor(np.quantile(scores, shares)))
    if LOCATION in outputs:
        regress(
            network.location_classifier, task.location, task.location[:, None] == torch.arange(len(LOCATIONS))
        )
    scored, scores = regress(network.uc_classifier, task.uc, task.uc[:, None] - 0.5)
    return scored, torch.tensor(scores[:, 0]).float()


def _ridge(
    layer: nn.Linear, features: Any, labels: Any, targets: Any, patients: Any, mixed_in: Any, seed: int
) -> Any:
    """Fit `layer` to images x copies x features. The penalty is chosen by cross-validation within them."""
    _, copies, width = features.shape
    real = np.flatnonzero(~mixed_in)
    generated = np.flatnonzero(mixed_in)
    scaler = StandardScaler().fit(features[real].reshape(-1, width))
    features = (features - scaler.mean_) / scaler.scale_
    weights = np.full(len(labels), GENERATED_WEIGHT)
    weights[real] = compute_sample_weight("balanced", labels[real])

    def fit(rows: Any, penalty: float) -> Ridge:
        rows = np.r_[rows, generated]
        return Ridge(penalty * width).fit(
            features[rows].reshape(-1, width),
            targets[rows].repeat(copies, axis=0),
            weights[rows].repeat(copies),
        )

    def held_out_scores(penalty: float) -> Any:
        scores = np.empty_like(targets[real])
        folds = GroupKFold(min(INNER_FOLDS, len(set(patients[real]))), shuffle=True, random_state=seed)
        for train, check in folds.split(real, groups=patients[real]):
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
