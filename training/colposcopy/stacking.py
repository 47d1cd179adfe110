"""This module fits the linear parts of an additive classifier, and weighs them on held-out cases."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge

from models.findings import Mask
from training.scoring import metrics
from training.scoring.metrics import Table

FOLDS = 5
STACKING_STEPS = 5000
RIDGE_PENALTIES = (10, 1, 0.1, 0.01)
"""These are per feature and copy. The strongest comes first, so that it wins a tie."""
CLINICAL_PRIOR = 4
"""This penalty keeps the clinical model's weight near 1. A penalty of 1 keeps the others near 0."""


class Term(NamedTuple):
    """A term is a linear function of some features."""

    weight: Table
    bias: float
    held_out: Table
    """Each case has the value here that a fit without its patient gave it."""


def clinical_term(codes: Table, truth: Table, patients: Sequence[str]) -> Term:
    """Fit a logistic regression on the clinical data alone."""

    def fit(rows: Mask) -> tuple[Table, float]:
        if len(set(truth[rows])) < 2:
            return np.zeros(codes.shape[1]), log_odds(truth[rows])
        regression = LogisticRegression().fit(codes[rows], truth[rows])
        return regression.coef_[0], regression.intercept_[0]

    held_out = np.zeros(len(truth))
    for is_held_out in _folds(truth, patients):
        weight, bias = fit(~is_held_out)
        held_out[is_held_out] = codes[is_held_out] @ weight + bias
    return Term(*fit(np.ones(len(truth), bool)), held_out)


def probe_term(features: Table, truth: Table, patients: Sequence[str]) -> Term:
    """Fit a ridge regression on cases x copies x features, with the penalty that cross-validates best.

    The term is the mean of the folds' fits, so that it has the scale of the held-out values.
    """
    _, copies, width = features.shape
    mean = features.mean(axis=(0, 1))
    scale = features.std(axis=(0, 1)).clip(min=1e-6)
    standardised = (features - mean) / scale
    penalties = np.array(RIDGE_PENALTIES) * width * copies
    held_out = np.zeros((len(truth), len(penalties)))
    weights = []
    for is_held_out in _folds(truth, patients):
        labels = np.tile(truth[~is_held_out].repeat(copies)[:, None], len(penalties))
        ridge = Ridge(penalties).fit(standardised[~is_held_out].reshape(-1, width), labels)
        held_out[is_held_out] = standardised[is_held_out, 0] @ ridge.coef_.T
        weights.append(ridge.coef_)
    best = np.argmax([metrics.auc(np.c_[truth, scores]) for scores in held_out.T])
    weight = np.mean(weights, axis=0)[best] / scale
    return Term(weight, -float(weight @ mean), held_out[:, best])


def stack(clinical: Table, pictures: Table, truth: Table) -> tuple[float, Table, float]:
    """Return the weight of the clinical logit, those of the pictures' standardised scores, and an intercept.

    The fit starts from the clinical model alone, and a picture counts only as far as it improves on that.
    """
    columns = np.c_[clinical, pictures, np.ones(len(truth))]
    prior = np.r_[1, np.zeros(columns.shape[1] - 1)]
    penalty = np.r_[CLINICAL_PRIOR, np.ones(columns.shape[1] - 1)]

    lowest = np.r_[np.zeros(len(prior) - 1), -np.inf]
    # This is projected gradient descent on the log loss, with the step that its curvature allows.
    step = 1 / (np.linalg.norm(columns, 2) ** 2 / 4 + CLINICAL_PRIOR)
    weights = prior
    for _ in range(STACKING_STEPS):
        probabilities = (1 + np.tanh(columns @ weights / 2)) / 2
        gradient = columns.T @ (probabilities - truth) + penalty * (weights - prior)
        weights = np.maximum(weights - step * gradient, lowest)
    return weights[0], weights[1:-1], weights[-1]


def log_odds(truth: Table) -> float:
    """Return the log odds of a positive, with half a case added to each class."""
    return float(np.log((truth.sum() + 0.5) / (len(truth) - truth.sum() + 0.5)))


def _folds(truth: Table, patients: Sequence[str]) -> Iterator[Mask]:
    """Yield a mask of the cases of each fold. Patients are dealt in turn, the positive ones first."""
    dealt = dict.fromkeys(patients[case] for case in np.argsort(-truth, kind="stable"))
    fold_of = {patient: place % FOLDS for place, patient in enumerate(dealt)}
    folds = np.array([fold_of[patient] for patient in patients])
    return (folds == fold for fold in np.unique(folds))
