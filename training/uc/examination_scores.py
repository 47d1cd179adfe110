"""This module scores the call and the grade that a whole colonoscopy gets."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from models.card import PUT_TOGETHER, Figure
from models.findings import Grade, Outcome
from models.uc.examination import Grader
from models.uc.pipeline import EXAMINATION_ACCURACY, MAYO, UC, UcPipeline
from training.data.manifest import Sample
from training.scoring import metrics
from training.scoring.metrics import Measure, Scorer, Table
from training.scoring.prediction import Examined
from training.uc.examinations import LabelledExamination, has_enough, put_together, recorded

DRAWN = 2000
RESAMPLES = 60
DRAWN_PER_RESAMPLE = 150

Still = tuple[Sample, Outcome]
Graded = tuple[LabelledExamination, Grade]


def examination_figures(examined: Sequence[Examined]) -> list[Figure]:
    """Score the recorded examinations and, if they are too few, others that are put together from stills."""
    patients = []
    graded = list[Graded]()
    for each in examined:
        for truth in recorded(each.samples):
            patients.append(each.samples[0].patient)
            graded.append((truth, _grader(each).grade(each.own).grade))
    scorers = {output: Scorer(output, patients) for output in (UC, MAYO)}
    for output, name, measure, table, baseline in _measures(graded):
        scorers[output].add(name, measure, table, baseline)
    figures = scorers[UC].figures + scorers[MAYO].figures
    return (
        figures if has_enough([truth for truth, _ in graded]) else figures + _put_together_figures(examined)
    )


def _put_together_figures(examined: Sequence[Examined]) -> list[Figure]:
    """Resample patients before putting examinations together, since more draws are no more evidence."""
    rng = np.random.default_rng(0)
    # In cross-validation each fold has its own grader, which must meet only stills that are new to it.
    folds: dict[Grader, dict[str, list[Still]]] = defaultdict(lambda: defaultdict(list))
    for each in examined:
        folds[_grader(each)][each.samples[0].patient] += zip(each.samples, each.own, strict=True)

    def measured(count: int, resample: bool) -> dict[tuple[str, str, float | None], float]:
        graded = []
        for grader, patients in folds.items():
            names = rng.choice(list(patients), len(patients)) if resample else list(patients)
            stills = [still for name in names for still in patients[name]]
            for truth in put_together([sample for sample, _ in stills], count // len(folds), rng):
                graded.append((truth, grader.grade([stills[row][1] for row in truth.rows]).grade))
        return {
            (output, name, base): measure(table) for output, name, measure, table, base in _measures(graded)
        }

    values = {key: value for key, value in measured(DRAWN, False).items() if not np.isnan(value)}
    resampled = [measured(DRAWN_PER_RESAMPLE, True) for _ in range(RESAMPLES if values else 0)]
    figures = []
    for key, value in values.items():
        output, name, baseline = key
        low, high = np.nanpercentile([value, *(each.get(key, np.nan) for each in resampled)], [2.5, 97.5])
        figures.append(
            Figure(
                output=output,
                name=name + PUT_TOGETHER,
                value=round(value, 3),
                low=round(min(low, value), 3),
                high=round(max(high, value), 3),
                baseline=baseline,
            )
        )
    return figures


def _measures(graded: Sequence[Graded]) -> Iterator[tuple[str, str, Measure, Table, float | None]]:
    """List each figure's output, name, measure, table and baseline. Indeterminate is never right."""
    if not graded:
        return
    active = np.array([truth.is_active for truth, _ in graded])
    calls = np.array([grade.activity for _, grade in graded])
    right = calls == np.where(active, "active", "none")
    yield UC, EXAMINATION_ACCURACY, _balanced_accuracy, np.c_[active, right].astype(float), 0.5
    shares = {
        "sensitivity": (right, active),
        "specificity": (right, ~active),
        "false alarms": (calls == "active", ~active),
        "healthy but indeterminate": (calls == "indeterminate", ~active),
    }
    for name, (part, whole) in shares.items():
        yield UC, f"{name} by examination", metrics.ratio, np.c_[part & whole, whole].astype(float), None
    grades = np.array([(truth.mayo, grade.mayo) for truth, grade in graded], float)
    yield MAYO, "quadratic kappa by examination", _kappa, grades, 0


def _balanced_accuracy(rows: Table) -> float:
    classes = [rows[rows[:, 0] == label, 1] for label in (0, 1)]
    return float(np.mean([each.mean() for each in classes])) if all(map(len, classes)) else np.nan


def _kappa(rows: Table) -> float:
    known = rows[~np.isnan(rows).any(axis=1)]
    return metrics.quadratic_kappa(known) if len(known) else np.nan


def _grader(examined: Examined) -> Grader:
    return cast(UcPipeline, examined.pipeline).network.grader()
