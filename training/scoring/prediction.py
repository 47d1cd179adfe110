"""This module runs a pipeline over labelled examinations, exactly as the node would."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from matplotlib.figure import Figure as Chart
from tqdm import tqdm

from models.card import Figure
from models.findings import Finding, Outcome, Picture, Pixels, Summary
from models.pipeline import Pipeline
from training.data.manifest import Sample, examinations
from training.data.pictures import picture_of
from training.scoring.metrics import Scorer
from training.scoring.thresholds import SCREEN


@dataclass(frozen=True)
class Examined:
    """This record holds one examination's samples, and a pipeline's answers for them."""

    samples: list[Sample]
    own: list[Outcome]
    """These outcomes have their stains settled, but precede the study-level step."""
    summary: Summary
    pipeline: Pipeline


class Mistake(NamedTuple):
    """A mistake is a wrong answer to show on an evaluation's page. The largest are shown first."""

    size: float
    sample: Sample
    finding: Finding | None
    caption: str


class Illustrations(NamedTuple):
    """The illustrations of an evaluation are its charts and its mistakes."""

    charts: list[Chart]
    mistakes: list[Mistake]


def examine(
    pipeline: Pipeline,
    samples: Sequence[Sample],
    rows: Iterable[int],
    alter: Callable[[Pixels], Pixels] | None = None,
    stain_given: bool = False,
) -> list[Examined]:
    """Assess the examinations at `rows`. Unless `stain_given`, the pipeline must tell each stain itself."""

    def picture(row: int) -> Picture:
        read = picture_of(samples[row], pipeline.working_size)
        pixels = alter(read.pixels) if alter else read.pixels
        return replace(read, pixels=pixels, stain=samples[row].stain if stain_given else None)

    def concluded(group: list[int]) -> Examined:
        own = [samples[row] for row in group]
        given = {index: each.stain for index, each in enumerate(own) if stain_given and each.stain}
        outcomes = pipeline.reconsider([first[row] for row in group], lambda at: picture(group[at]), given)
        return Examined(own, outcomes, pipeline.summarise(outcomes, own[0].clinical), pipeline)

    groups = examinations(samples, rows)
    ordered = [row for group in groups for row in group]
    pictures = map(picture, tqdm(ordered, "Assessing", disable=None, leave=False))
    first = dict(zip(ordered, pipeline.assess(pictures), strict=True))
    return list(map(concluded, groups))


def outcomes(examined: Sequence[Examined]) -> Iterator[tuple[Sample, Outcome]]:
    """Pair each sample with its final outcome."""
    for each in examined:
        yield from zip(each.samples, each.summary.outcomes, strict=True)


def findings(examined: Sequence[Examined]) -> list[tuple[Sample, Finding]]:
    """Pair each sample that was assessed with its finding."""
    return [(sample, outcome) for sample, outcome in outcomes(examined) if isinstance(outcome, Finding)]


def share_assessed(examined: Sequence[Examined], name: str = "images assessed") -> list[Figure]:
    """Return the share of images that were assessed, as a list of at most one figure."""
    pairs = list(outcomes(examined))
    scorer = Scorer(SCREEN, [sample.patient for sample, _ in pairs])
    scorer.share(name, [isinstance(outcome, Finding) for _, outcome in pairs])
    return scorer.figures
