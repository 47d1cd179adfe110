"""Figures with bootstrap intervals."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from models.card import Figure

Table = NDArray[np.float64]
RESAMPLES = 2000


def figure(
    name: str,
    measure: Callable[[Table], float],
    rows: Table,
    patients: Sequence[str],
    baseline: float | None = None,
) -> Figure:
    """Measure `rows`, one per image. Patients are resampled whole, since their images are alike."""
    _, owner, counts = np.unique(patients, return_inverse=True, return_counts=True)
    rng = np.random.default_rng(0)
    resampled = []
    for _ in range(RESAMPLES):
        draws = np.bincount(rng.integers(len(counts), size=len(counts)), minlength=len(counts))
        resampled.append(measure(np.repeat(rows, draws[owner], axis=0)))
    low, high = np.nanpercentile(resampled, [2.5, 97.5]).round(3)
    baseline = None if baseline is None else round(baseline, 3)
    return Figure(name=name, value=round(measure(rows), 3), low=low, high=high, baseline=baseline)


def ratio(rows: Table) -> float:
    """The first column's sum over the second's."""
    part, whole = rows.sum(axis=0)
    return float(part / whole) if whole else np.nan


def auc(rows: Table) -> float:
    """The chance that a positive outscores a negative, from rows of label and score. Ties count half."""
    positives, negatives = rows[rows[:, 0] == 1, 1], np.sort(rows[rows[:, 0] == 0, 1])
    if not positives.size or not negatives.size:
        return np.nan
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / (2 * negatives.size))
