"""Logistic regression on the mean features of the visible mucosa."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor, nn

from dicom_node.errors import UserError
from models.card import Figure
from models.findings import Finding, Mask, Outcome
from models.pipeline import tissue_mean
from models.uc.pipeline import UcHead, UcPipeline
from models.view import View
from training import metrics
from training.manifest import Sample
from training.task import Example, Task

INVERSE_PENALTIES = np.logspace(-4, -1, 7)
INNER_FOLDS = 4
GENERATED_WEIGHT = 0.1


class UcTask(Task):
    name = "uc"
    pipeline = UcPipeline
    label = "uc"

    def keep(self, features: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor]:
        return tissue_mean(features, tissue)[:, None, None], torch.ones(1, 1, 1)

    def target(self, view: View, positive: bool | None, mask: Mask | None, grid: int) -> Tensor:
        return torch.tensor(bool(positive))

    def fit(self, examples: Sequence[Example], seed: int) -> nn.Module:
        """The penalty is chosen by cross-validation within `examples`, so held-out images have no say."""
        scaler = StandardScaler()
        features = scaler.fit_transform([example.features.flatten().double().numpy() for example in examples])
        labels = np.array([bool(example.target) for example in examples])
        patients = np.array([example.patient or "" for example in examples])
        real, generated = np.flatnonzero(patients != ""), np.flatnonzero(patients == "")
        if min(len(set(patients[real][labels[real] == label])) for label in (False, True)) < INNER_FOLDS:
            raise UserError("Too few patients with uc = 1 or with uc = 0. Label at least ten of each.")

        def regress(rows: NDArray[np.intp], inverse_penalty: float) -> LogisticRegression:
            # Both classes weigh the same: the mix of a training set says nothing about a hospital's.
            weights = np.r_[
                compute_sample_weight("balanced", labels[rows]), [GENERATED_WEIGHT] * len(generated)
            ]
            rows = np.r_[rows, generated]
            return LogisticRegression(C=inverse_penalty, max_iter=500).fit(
                features[rows], labels[rows], weights
            )

        def validation_loss(inverse_penalty: float) -> float:
            folds = StratifiedGroupKFold(INNER_FOLDS, shuffle=True, random_state=seed)
            predicted = np.empty(len(real))
            for train, check in folds.split(real, labels[real], patients[real]):
                predicted[check] = regress(real[train], inverse_penalty).predict_proba(features[real[check]])[
                    :, 1
                ]
            weights = compute_sample_weight("balanced", labels[real])
            return float(log_loss(labels[real], predicted, sample_weight=weights))

        regression = regress(real, min(INVERSE_PENALTIES, key=validation_loss))
        weight = regression.coef_ / scaler.scale_
        bias = regression.intercept_ - weight @ scaler.mean_
        head = UcHead(weight.size)
        head.load_state_dict({"weight": torch.tensor(weight[..., None, None]), "bias": torch.tensor(bias)})
        return head

    def figures(self, samples: Sequence[Sample], outcomes: Sequence[Outcome]) -> list[Figure]:
        assessed = [pair for pair in zip(samples, outcomes, strict=True) if isinstance(pair[1], Finding)]
        patients = [sample.patient for sample, _ in assessed]
        truth, probability, called = np.array(
            [
                (sample.uc, found.value, found.positive)
                for sample, found in assessed
                if isinstance(found, Finding)
            ],
            float,
        ).T
        return [
            metrics.figure("AUC", metrics.auc, np.c_[truth, probability], patients, baseline=0.5),
            metrics.figure("Sensitivity", metrics.ratio, np.c_[truth * called, truth], patients),
            metrics.figure(
                "Specificity", metrics.ratio, np.c_[(1 - truth) * (1 - called), 1 - truth], patients
            ),
        ]


TASK = UcTask()
