"""This module finds a data set's labelled examinations, or puts some together from its loose stills."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from models.uc.examination import MIN_VIEWS, WINDOW
from training.data.manifest import Sample, examinations
from training.uc.multiple_instance import bags_of

ENOUGH = 10
"""So many active examinations, and as many healthy ones, make putting others together needless."""
SHORTEST = 10
LONGEST = 40


class LabelledExamination(NamedTuple):
    """A labelled examination has its rows in capture order, and its true activity and grade."""

    rows: list[int]
    is_active: bool
    mayo: int | None


def ordered_examinations(samples: Sequence[Sample], rows: Iterable[int]) -> list[list[int]]:
    """Group the rows whose capture order is known by examination, in that order."""
    return examinations(samples, (row for row in rows if samples[row].order is not None))


def recorded(samples: Sequence[Sample]) -> list[LabelledExamination]:
    """List the examinations that have a subscore, and the others whose images have labels and an order.

    One inflamed image makes the latter active.
    """
    found = []
    for rows in bags_of(samples, range(len(samples))):
        if len(rows) >= MIN_VIEWS:
            subscore = samples[rows[0]].examination_mayo
            found.append(LabelledExamination(rows, bool(subscore), subscore))
    others = [row for row, each in enumerate(samples) if each.examination_mayo is None]
    for rows in ordered_examinations(samples, others):
        labelled = [samples[row] for row in rows if samples[row].uc is not None]
        if len(labelled) >= MIN_VIEWS:
            grades = [each.mayo for each in labelled if each.uc]
            mayo = None if None in grades else max(filter(None, grades), default=0)
            found.append(LabelledExamination(rows, bool(grades), mayo))
    return found


def has_enough(labelled: Sequence[LabelledExamination]) -> bool:
    active = sum(each.is_active for each in labelled)
    return min(active, len(labelled) - active) >= ENOUGH


def put_together(
    samples: Sequence[Sample], count: int, rng: np.random.Generator
) -> list[LabelledExamination]:
    """Draw examinations at random. Every other one holds a run of five or more stills of one grade."""
    healthy = [row for row, each in enumerate(samples) if each.uc is False]
    inflamed = [row for row, each in enumerate(samples) if each.uc]
    if not (healthy and inflamed):
        return []
    by_grade: dict[int | None, list[int]] = {}
    for row in inflamed:
        by_grade.setdefault(samples[row].mayo, []).append(row)
    drawn = []
    for index in range(count):
        length = int(rng.integers(SHORTEST, LONGEST + 1))
        rows = _shuffled(healthy, length, rng)
        if index % 2:
            drawn.append(LabelledExamination(rows, False, 0))
            continue
        mayo = samples[int(rng.choice(inflamed))].mayo
        if len(by_grade[mayo]) < WINDOW:
            mayo = None
        run = WINDOW if rng.random() < 0.5 else int(rng.integers(WINDOW, length + 1))
        start = int(rng.integers(length - run + 1))
        rows[start : start + run] = _shuffled(inflamed if mayo is None else by_grade[mayo], run, rng)
        drawn.append(LabelledExamination(rows, True, mayo))
    return drawn


def _shuffled(rows: list[int], count: int, rng: np.random.Generator) -> list[int]:
    """Repeat no still before all have had their turn."""
    rounds = [rng.permutation(rows) for _ in range(-(-count // len(rows)))]
    return list(np.concatenate(rounds)[:count].tolist())
