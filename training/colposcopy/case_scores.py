"""This module scores a case classifier, beside each of its parts and each clinical value alone."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from dicom_node.ledger.validation_minimum import GAIN
from models.card import Figure
from models.colposcopy.classifier import CLINICAL_INPUTS, CODED_CYTOLOGY, AdditiveClassifier, CaseClassifier
from models.colposcopy.outputs import TARGETS
from models.findings import Clinical
from training.scoring import metrics
from training.scoring.metrics import Scorer, Table
from training.scoring.prediction import Examined

RANKS = {"hpv": ("negative", "positive"), "cytology": CODED_CYTOLOGY}
"""These values run from the mildest to the worst, so each is a score that needs no model."""


def case_figures(examined: Sequence[Examined], target: str) -> list[Figure]:
    """Score one target on the cases that have histology, and give the share of cases that were assessed."""
    coverage = Scorer(target, [each.samples[0].patient for each in examined])
    coverage.share("cases assessed", [bool(each.summary.measurements) for each in examined])
    cases = [
        each
        for each in examined
        if each.samples[0].is_lsil_or_worse is not None and each.summary.measurements
    ]
    if not cases:
        return coverage.figures
    samples = [each.samples[0] for each in cases]
    measurement = TARGETS[target].measurement
    truth = np.array([each.histology in TARGETS[target].histologies for each in samples], float)
    probability = np.array([each.summary.measurements[measurement] for each in cases])
    scorer = Scorer(target, [each.patient for each in samples])
    # In cross-validation, each case meets the threshold of its own fold.
    thresholds = np.array([threshold_of(each, target) for each in cases])
    metrics.add_probability(scorer, truth, probability, thresholds)

    if isinstance(_classifier(cases[0]), AdditiveClassifier):
        with torch.inference_mode():
            clinical = [
                _classifier(each).probabilities({}, each.samples[0].clinical)[target] for each in cases
            ]
        images = [each.pipeline.summarise(each.own, Clinical()).measurements for each in cases]
        if set(_classifier(cases[0]).inputs).intersection(CLINICAL_INPUTS):
            scorer.add("AUC of the clinical data alone", metrics.auc, np.c_[truth, clinical])
        if all(images):  # A classifier that needs its clinical data gives no answer without them.
            scores = [each[measurement] for each in images]
            scorer.add("AUC of the images alone", metrics.auc, np.c_[truth, scores])
    for column, order in RANKS.items():
        values = [getattr(each, column) for each in samples]
        if len(set(values).intersection(order)) > 1:
            ranks = _ranks(values, order)
            name = f"{CLINICAL_INPUTS[column]} alone"
            scorer.add(f"AUC of {name}", metrics.auc, np.c_[truth, ranks])
            scorer.add(GAIN + name, metrics.auc_gain, np.c_[truth, probability, ranks], baseline=0)
    return scorer.figures + coverage.figures


def threshold_of(examined: Examined, target: str) -> float:
    """Return the probability from which a case counts as positive."""
    return _classifier(examined).threshold(target) or 0.5


def _classifier(examined: Examined) -> CaseClassifier:
    return cast(CaseClassifier, examined.pipeline.networks["classifier"])


def _ranks(values: Sequence[str | None], order: Sequence[str]) -> Table:
    """Return each value's place in `order`. An unknown value gets the mean of the others."""
    ranks = np.array([order.index(value) if value in order else np.nan for value in values])
    return np.where(np.isnan(ranks), np.nanmean(ranks), ranks)
