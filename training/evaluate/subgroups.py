"""This module divides examinations into the subgroups for which an evaluation gives figures."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence

from training.data.manifest import Sample
from training.scoring.prediction import Examined

AGE_LIMITS = 30, 50
AGE_GROUPS = "under 30", "30 to 49", "50 or over"


def subgroups(examined: Sequence[Examined]) -> dict[str, dict[str, list[Examined]]]:
    """Return each table's title, and its subgroups by name. A value that all share gives no table."""
    tables = defaultdict[str, dict[str, list[Examined]]](dict)
    for each in examined:
        for kind, value in _values(each.samples).items():
            name = f"{kind[0].upper()}{kind[1:]} {'unknown' if value is None else value}"
            tables[f"By {kind}"].setdefault(name, []).append(each)
    return {title: dict(sorted(groups.items())) for title, groups in tables.items() if len(groups) > 1}


def _values(samples: Sequence[Sample]) -> dict[str, object]:
    first = samples[0]
    grades = [first.examination_mayo, *(each.mayo for each in samples)]
    return {
        "HPV": first.hpv,
        "zone": first.zone,
        "age": None if first.age is None else AGE_GROUPS[bisect(AGE_LIMITS, first.age)],
        "histology": first.histology,
        "worst Mayo grade": max((grade for grade in grades if grade is not None), default=None),
    }
