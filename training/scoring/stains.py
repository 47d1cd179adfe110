"""This module scores the stains that a pipeline assigned against their labels."""

from collections.abc import Sequence

import numpy as np

from models.card import Figure
from models.findings import SALINE_OR_ACETIC
from training.scoring.metrics import Scorer
from training.scoring.prediction import Examined, outcomes
from training.scoring.thresholds import STAIN


def stain_figures(examined: Sequence[Examined]) -> list[Figure]:
    """Score the stains of the images that a person has labelled."""
    predictions = [
        (sample.patient, str(sample.stain), outcome.traits["stain"])
        for sample, outcome in outcomes(examined)
        if sample.stain and not sample.stain_guessed and "stain" in outcome.traits
    ]
    return compare_stains(predictions)


def compare_stains(predictions: Sequence[tuple[str, str, str]], suffix: str = "") -> list[Figure]:
    """Score rows of patient, label and assigned stain. "Saline or acetic" is right for both of those."""
    if not predictions:
        return []
    patients, labels, assigned = np.array(predictions).T
    is_undecided = assigned == SALINE_OR_ACETIC
    passes = is_undecided | (assigned == "acetic")
    scorer = Scorer(STAIN, patients.tolist())
    scorer.share(
        f"accuracy{suffix}", (labels == assigned) | (is_undecided & np.isin(labels, ["saline", "acetic"]))
    )
    shares = {
        "acetic kept": ("acetic", passes),
        "acetic kept and examined for lesions": ("acetic", assigned == "acetic"),
        "saline passed as acetic": ("saline", assigned == "acetic"),
        "green filter passed as acetic": ("green filter", passes),
        "iodine passed as acetic": ("iodine", passes),
    }
    for name, (label, part) in shares.items():
        scorer.share(name + suffix, part & (labels == label), labels == label)
    return scorer.figures
