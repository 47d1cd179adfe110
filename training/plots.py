"""This module draws the charts of training runs and evaluations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, roc_curve

BLUE = "#3b6ea5"
RED = "#c8432f"
GREY = "#c9ccd1"


def _chart(title: str, across: str, up: str) -> tuple[Figure, Any]:
    figure = Figure((3.9, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curves(points: Sequence[Mapping[str, float]]) -> Figure:
    """Plot the losses and the validation score of a run, by step."""
    figure = Figure((9, 3.6), layout="constrained")
    losses, validation = figure.subplots(1, 2)
    steps = [point["step"] for point in points]
    for name in [name for name in points[-1] if name != "step"]:
        axes = validation if name == "validation" else losses
        axes.plot(steps, [point.get(name, np.nan) for point in points], marker=".", label=name)
    losses.set(title="Training losses", xlabel="Step")
    validation.set(title="Validation score", xlabel="Step")
    losses.legend()
    return figure


def roc(truth: ArrayLike, scores: ArrayLike) -> Figure:
    figure, axes = _chart("ROC", "1 - specificity", "Sensitivity")
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    axes.plot(*roc_curve(truth, scores)[:2], color=BLUE)
    return figure


def calibration(truth: ArrayLike, probabilities: ArrayLike) -> Figure:
    """Plot the share of positives against the stated probability."""
    figure, axes = _chart("Calibration", "Stated probability", "Share that is positive")
    observed, stated = calibration_curve(truth, probabilities, n_bins=6, strategy="quantile")
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    axes.plot(stated, observed, color=BLUE, marker="o")
    return figure


def confusion(title: str, calls: Sequence[tuple[str, str]], names: Sequence[str]) -> Figure:
    """Draw a confusion matrix from pairs of a label and the model's answer."""
    truth, called = zip(*calls, strict=True)
    figure, axes = _chart(title, "Model", "Label")
    counts = confusion_matrix(truth, called, labels=names)
    labelled = [name in truth for name in names]
    counts = counts[labelled]
    axes.imshow(counts, cmap="Blues", vmin=0, vmax=1.8 * counts.max(), aspect="auto")
    axes.set_xticks(range(len(names)), names, fontsize=8)
    axes.set_yticks(range(len(counts)), np.array(names)[labelled], fontsize=8)
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column, row, count, ha="center", va="center")
    return figure


def histogram(title: str, across: str, values: ArrayLike) -> Figure:
    figure, axes = _chart(title, across, "Count")
    axes.hist(values, bins=10, range=(0, 1), color=BLUE, rwidth=0.9)
    return figure


def strips(examinations: Sequence[Mapping[str, Sequence[int]]]) -> Figure:
    """Draw each examination as named rows of 1 (UC), 0 (normal) and -1 (unlabelled), in capture order."""
    figure = Figure((10, 0.5 + 1.3 * len(examinations)), layout="constrained")
    figure.suptitle("Images in capture order. Red: UC. Blue: normal. Grey: unlabelled.")
    for axes, rows in zip(figure.subplots(len(examinations), squeeze=False)[:, 0], examinations, strict=True):
        colours = ListedColormap([GREY, BLUE, RED])
        axes.pcolormesh(list(rows.values()), cmap=colours, vmin=-1, vmax=1, edgecolors="white")
        axes.set_yticks(np.arange(len(rows)) + 0.5, list(rows), fontsize=9)
        axes.set(xticks=[], frame_on=False)
        axes.invert_yaxis()
    return figure
