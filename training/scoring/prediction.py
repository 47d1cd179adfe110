"""Runs a pipeline over labelled examinations, exactly as the node would."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from matplotlib.figure import Figure as Chart
from tqdm import tqdm

from models.card import Figure
from models.findings import Finding, Outcome, Pixels, Summary
from models.pipeline import Pipeline
from training.data.manifest import Sample, examinations
from training.data.pictures import picture_of
from training.scoring.metrics import Scorer
from training.scoring.thresholds import SCREEN


@dataclass(frozen=True)
class Examined:
    samples: list[Sample]
    own: list[Outcome]
    """Before the study-level step."""
    summary: Summary


class Mistake(NamedTuple):
    size: float
    sample: Sample
    finding: Finding | None
    caption: str


class Exhibits(NamedTuple):
    charts: list[Chart]
    mistakes: list[Mistake]


def examine(
    pipeline: Pipeline,
    samples: Sequence[Sample],
    rows: Iterable[int],
    alter: Callable[[Pixels], Pixels] | None = None,
) -> list[Examined]:
    groups = examinations(samples, rows)
    ordered = [row for group in groups for row in group]
    pictures = (picture_of(samples[row]) for row in tqdm(ordered, "Assessing", disable=None, leave=False))
    if alter:
        pictures = (replace(picture, pixels=alter(picture.pixels)) for picture in pictures)
    own = dict(zip(ordered, pipeline.assess(pictures), strict=True))
    examined = []
    for group in groups:
        outcomes = [own[row] for row in group]
        summary = pipeline.summarise(outcomes, samples[group[0]].clinical)
        examined.append(Examined([samples[row] for row in group], outcomes, summary))
    return examined


def outcomes(examined: Sequence[Examined]) -> Iterator[tuple[Sample, Outcome]]:
    for each in examined:
        yield from zip(each.samples, each.summary.outcomes, strict=True)


def findings(examined: Sequence[Examined]) -> list[tuple[Sample, Finding]]:
    return [(sample, outcome) for sample, outcome in outcomes(examined) if isinstance(outcome, Finding)]


def share_assessed(examined: Sequence[Examined], name: str = "images assessed") -> list[Figure]:
    pairs = list(outcomes(examined))
    scorer = Scorer(SCREEN, [sample.patient for sample, _ in pairs])
    scorer.share(name, [isinstance(outcome, Finding) for _, outcome in pairs])
    return scorer.figures
