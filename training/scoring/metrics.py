"""This module computes figures with bootstrap intervals.

A measure reads a table with a row for each image or case.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from models.card import Figure

Table = NDArray[np.float64]
Measure = Callable[[Table], float]
RESAMPLES = 1000


class Scorer:
    """A scorer collects the figures of one output.

    It resamples whole patients, since their images are alike.
    """

    def __init__(self, output: str, patients: Sequence[str]) -> None:
        self.output = output
        self.figures = list[Figure]()
        names, self.owner = np.unique(patients, return_inverse=True)
        rng = np.random.default_rng(0)
        chances = np.ones(len(names)) / len(names)
        self.draws = rng.multinomial(len(names), chances, RESAMPLES) if len(names) else np.empty(0, int)

    def add(self, name: str, measure: Measure, table: ArrayLike, baseline: float | None = None) -> None:
        """Add a figure, unless these rows cannot give it, as with a sensitivity without positives."""
        rows = np.asarray(table, float)
        if not rows.size or np.isnan(value := measure(rows)):
            return
        resampled = [measure(rows.repeat(draws[self.owner], axis=0)) for draws in self.draws]
        low, high = np.nanpercentile(resampled, [2.5, 97.5]).round(3)
        baseline = None if baseline is None else round(baseline, 3)
        self.figures.append(
            Figure(
                output=self.output,
                name=name,
                value=round(value, 3),
                low=low,
                high=high,
                baseline=baseline,
                patients=self._patients(measure, rows),
            )
        )

    def _patients(self, measure: Measure, rows: Table) -> int:
        """Count the patients in a share's denominator, or in the rarer class of an AUC."""
        groups = [self.owner]
        if measure is ratio:
            groups = [self.owner[rows[:, 1] > 0]]
        elif measure in (auc, auc_gain):
            groups = [self.owner[rows[:, 0] == label] for label in (0, 1)]
        return min(len(set(group)) for group in groups)

    def share(self, name: str, part: ArrayLike, whole: ArrayLike = 1, baseline: float | None = None) -> None:
        """Add the figure that divides the sum of `part` by the sum of `whole`."""
        self.add(name, ratio, _columns(part, whole), baseline)


def ratio(rows: Table) -> float:
    """Divide the first column's sum by the second's."""
    part, whole = rows.sum(axis=0)
    return float(part / whole) if whole else np.nan


def binary_measures(truth: ArrayLike, called: ArrayLike) -> dict[str, Table]:
    """Return each usual measure of a yes-or-no call, as a table for `ratio`."""
    is_so = np.asarray(truth, float)
    said_so = np.asarray(called, float)
    hit = is_so * said_so
    cleared = (1 - is_so) * (1 - said_so)
    return {
        "Recall": _columns(hit, is_so),
        "Specificity": _columns(cleared, 1 - is_so),
        "Accuracy": _columns(hit + cleared, 1),
        "Precision": _columns(hit, said_so),
        "NPV": _columns(cleared, 1 - said_so),
        "F1": _columns(2 * hit, is_so + said_so),
    }


def add_binary(scorer: Scorer, truth: ArrayLike, called: ArrayLike) -> None:
    """Add sensitivity, specificity, accuracy, PPV, NPV and F1."""
    measures = binary_measures(truth, called)
    names = {
        "Recall": "sensitivity",
        "Specificity": "specificity",
        "Accuracy": "accuracy",
        "Precision": "PPV",
    }
    for measure, name in (names | {"NPV": "NPV"}).items():
        scorer.add(name, ratio, measures[measure])
    scorer.add("F1", ratio, measures["F1"], baseline=ratio(binary_measures(truth, np.ones_like(truth))["F1"]))


def add_probability(scorer: Scorer, truth: Table, probability: Table, threshold: Table | float = 0.5) -> None:
    """Add the figures of a probability. AUC is first, since the first decides whether an output is served."""
    scorer.add("AUC", auc, np.c_[truth, probability], baseline=0.5)
    add_binary(scorer, truth, probability >= threshold)
    scorer.share("Brier score", np.square(probability - truth))


def auc(rows: Table) -> float:
    """Return the chance that a positive outscores a negative, from rows of label and score.

    Ties count half.
    """
    positives = rows[rows[:, 0] == 1, 1]
    negatives = np.sort(rows[rows[:, 0] == 0, 1])
    if not positives.size or not negatives.size:
        return np.nan
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / (2 * negatives.size))


def auc_gain(rows: Table) -> float:
    """Return how far one score's AUC exceeds another's, from rows of label and the two scores."""
    return auc(rows[:, [0, 1]]) - auc(rows[:, [0, 2]])


def quadratic_kappa(rows: Table) -> float:
    """Return Cohen's kappa with quadratic weights, from rows of two grades."""
    first, second = rows.T
    by_chance = first.var() + second.var() + (first.mean() - second.mean()) ** 2
    return float(1 - np.square(first - second).mean() / by_chance) if by_chance else np.nan


def _columns(*columns: Any) -> Table:
    return np.column_stack(np.broadcast_arrays(*columns)).astype(float)
