"""This module defines the least that a validation must show, whatever thresholds a site sets."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from models.card import Figure

Check = Mapping[str, Any]

MIN_PER_CLASS = 10
MIN_PATIENTS = 2 * MIN_PER_CLASS
GAIN = "AUC gain over "
"""A measure with this beginning compares an output with a clinical value, on the same patients."""
CLASS_MEASURES = {
    "pooled Dice": ("images with a lesion outlined", "images without a lesion left empty"),
    "balanced accuracy by examination": ("sensitivity by examination", "specificity by examination"),
}
"""A main measure that does not count its rarer class is given here with a measure of each class."""
UNMEASURED = "these cases' labels cannot show it"
MEASURED = re.compile(r"lower bound (-?[\d.]+), from (\d+) patients")


def proven(patients: int) -> float:
    """Return the Clopper-Pearson bound for n in n, since a bootstrap of faultless cases has no spread."""
    return float(0.025 ** (1 / patients))


def minimum_checks(outputs: Iterable[str], figures: Sequence[Figure]) -> list[dict[str, Any]]:
    """Check that each output met both classes, and that its interval clears its trivial baselines."""
    checks = []
    for output in outputs:
        own = {figure.name: figure for figure in figures if figure.output == output}
        main = next(iter(own.values()), None)
        if main is None or main.baseline is None or not main.patients:
            checks.append(_check(output, "measured on both classes", UNMEASURED, met=False))
            continue
        counted = [own.get(name) for name in CLASS_MEASURES.get(main.name, [main.name])]
        fewest = min((figure and figure.patients) or 0 for figure in counted)
        requirement = f"at least {MIN_PER_CLASS} patients in each class"
        checks.append(_check(output, requirement, f"{fewest} patients", fewest >= MIN_PER_CLASS))
        for figure in [main, *(each for each in own.values() if each.name.startswith(GAIN))]:
            bound = min(figure.low, proven(fewest or main.patients))
            baseline = figure.baseline or 0
            requirement = f"{figure.name} above the trivial baseline of {baseline:g}"
            measured = f"{figure.value:.3f}, lower bound {bound:.3f}"
            checks.append(_check(output, requirement, measured, bound > baseline))
    return checks


def shows_minimum(outputs: Iterable[str], checks: Sequence[Check]) -> bool:
    """Tell whether the checks on record for a passed validation show the minimum for every output."""
    checked = {check.get("minimum_of") for check in checks}
    return all(output in checked or _follows_from_thresholds(output, checks) for output in outputs)


def _follows_from_thresholds(output: str, checks: Sequence[Check]) -> bool:
    """Judge a record that holds only the site's own thresholds, by the bounds that it states.

    Only the UC probability and the Mayo grade have baselines that are the same on any cases.
    """

    def bound(measure: str) -> float:
        for check in checks:
            is_measure = check["requirement"].startswith(f"{output}, {measure} at least")
            stated = MEASURED.search(check["measured"])
            if is_measure and stated and int(stated[2]) >= MIN_PER_CLASS:
                return float(stated[1])
        return 0

    if output == "UC probability":
        return bound("AUC") > 0.5 or bound("sensitivity") + bound("specificity") > 1
    return bound("quadratic kappa") > 0


def _check(output: str, requirement: str, measured: str, met: bool) -> dict[str, Any]:
    return {"requirement": f"{output}, {requirement}", "measured": measured, "met": met, "minimum_of": output}
