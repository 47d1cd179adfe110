"""Scores the stains that a pipeline told against their labels."""

from collections.abc import Sequence

import numpy as np

from models.card import Figure
from models.findings import SALINE_OR_ACETIC
from training.scoring.metrics import Scorer
from training.scoring.prediction import Examined, outcomes
from training.scoring.thresholds import STAIN


def stain_figures(examined: Sequence[Examined]) -> list[Figure]:
    told = [
        (sample.patient, str(sample.stain), outcome.traits["stain"])
        for sample, outcome in outcomes(examined)
        if sample.stain and not sample.stain_guessed and "stain" in outcome.traits
    ]
    return compare_stains(told)


def compare_stains(told: Sequence[tuple[str, str, str]], suffix: str = "") -> list[Figure]:
    """Score rows of patient, label and reading. "Saline or acetic" is right for both of those."""
    if not told:
        return []
    patients, labels, readings = np.array(told).T
    is_undecided = readings == SALINE_OR_ACETIC
    passes = is_undecided | (readings == "acetic")
    scorer = Scorer(STAIN, patients.tolist())
    scorer.share(
        f"accuracy{suffix}", (labels == readings) | (is_undecided & np.isin(labels, ["saline", "acetic"]))
    )
    shares = {
        "acetic kept": ("acetic", passes),
        "acetic kept and examined for lesions": ("acetic", readings == "acetic"),
        "saline passed as acetic": ("saline", readings == "acetic"),
        "green filter passed as acetic": ("green filter", passes),
        "iodine passed as acetic": ("iodine", passes),
    }
    for name, (label, part) in shares.items():
        scorer.share(name + suffix, part & (labels == label), labels == label)
    return scorer.figures
