"""This module says what the UC pipeline learns, and how it is scored."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from models.card import Figure
from models.findings import Mask, Pixels, percent
from models.uc.network import LOCATIONS
from models.uc.pipeline import LOCATION, MAYO, UC
from training import plots
from training.data.occlusion import with_inset, with_instrument
from training.fit.task import Plan
from training.scoring import metrics
from training.scoring.metrics import Scorer
from training.scoring.prediction import Examined, Illustrations, Mistake, findings
from training.uc.examination_scores import examination_figures
from training.uc.multiple_instance import is_labelled_by_examination
from training.uc.task import UcTask

CALLS = {False: "normal", True: "UC", None: "indeterminate"}
NO_GRADE = "no grade"


def figures(examined: Sequence[Examined], outputs: Sequence[str]) -> list[Figure]:
    """Score the probability, grade and location of each image, and whole examinations.

    An output's first figure decides whether it is served, so the kind that has more labels comes first.
    """
    pairs = findings(examined)

    labelled = [(sample, found) for sample, found in pairs if sample.uc is not None]
    uc = Scorer(UC, [sample.patient for sample, _ in labelled])
    if labelled:
        truth, value, decided = np.array(
            [(s.uc, f.value, f.positive is not None) for s, f in labelled], float
        ).T
        metrics.add_probability(uc, truth, value)
        uc.share("indeterminate", 1 - decided)
        uc.share("accuracy where not indeterminate", decided * ((value >= 0.5) == truth), decided)

    graded = [
        (sample, found) for sample, found in pairs if sample.mayo is not None and "mayo" in found.traits
    ]
    mayo = Scorer(MAYO, [sample.patient for sample, _ in graded])
    mayo.add(
        "quadratic kappa",
        metrics.quadratic_kappa,
        [(s.mayo or 0, int(f.traits["mayo"])) for s, f in graded],
        0,
    )

    placed = [(sample, found) for sample, found in pairs if sample.location and "location" in found.traits]
    location = Scorer(LOCATION, [sample.patient for sample, _ in placed])
    commonest = max(Counter(sample.location for sample, _ in placed).values(), default=0) / max(
        len(placed), 1
    )
    location.share("accuracy", [s.location == f.traits["location"] for s, f in placed], baseline=commonest)
    by_image = uc.figures + mayo.figures + location.figures
    if is_labelled_by_examination([sample for each in examined for sample in each.samples]):
        return examination_figures(examined) + by_image
    return by_image + examination_figures(examined)


def illustrations(examined: Sequence[Examined], outputs: Sequence[str]) -> Illustrations:
    """Collect the charts and the mistakes for an evaluation's page."""
    pairs = findings(examined)
    labelled = [(sample, found) for sample, found in pairs if sample.uc is not None]
    truth = [bool(sample.uc) for sample, _ in labelled]
    values = [found.value for _, found in labelled]
    charts = [plots.roc(truth, values), plots.calibration(truth, values)] if len(set(truth)) > 1 else []
    matrices: dict[str, tuple[list[tuple[str, str]], list[str]]] = {
        "UC": ([(CALLS[s.uc], CALLS[f.positive]) for s, f in labelled], list(CALLS.values())),
        MAYO: (
            [(str(s.mayo), f.traits["mayo"]) for s, f in pairs if s.mayo is not None and "mayo" in f.traits],
            list("0123"),
        ),
        LOCATION: (
            [(s.location, f.traits["location"]) for s, f in pairs if s.location and "location" in f.traits],
            list(LOCATIONS),
        ),
        "Mayo subscore by examination": (_subscores(examined), [*"0123", NO_GRADE]),
    }
    charts += [plots.confusion(title, calls, names) for title, (calls, names) in matrices.items() if calls]
    mistakes = [
        Mistake(size, sample, found, f"Labelled {CALLS[sample.uc]}; probability of UC {percent(found.value)}")
        for sample, found in labelled
        if (size := abs(found.value - bool(sample.uc))) > 0.5
    ]
    return Illustrations(charts, mistakes)


def _subscores(examined: Sequence[Examined]) -> list[tuple[str, str]]:
    """Pair each examination's given subscore with the one that its report states."""
    pairs = []
    for each in examined:
        if (given := each.samples[0].examination_mayo) is not None:
            stated = each.summary.inflammation.grade.mayo if each.summary.inflammation else None
            pairs.append((str(given), NO_GRADE if stated is None else str(stated)))
    return pairs


def _obstructed(draw: Callable[[Pixels, np.random.Generator], tuple[Pixels, Mask]], pixels: Pixels) -> Pixels:
    return draw(pixels, np.random.default_rng(int(pixels.sum())))[0]


PLAN = Plan(
    tasks={"classifier": UcTask},
    upright=False,
    meanings={
        UC: "the probability that one image shows active inflammation, as in ulcerative colitis. Its "
        "evidence is the third of the mucosa that raised it most, which is not the outline of a lesion.",
        MAYO: "the Mayo endoscopic subscore, from 0 to 3. An examination's is that of its worst stretch.",
        LOCATION: "the part of the colon that an image seems to show.",
    },
    limits=(
        "The model cannot recognise cancer, dysplasia or polyps, and cannot tell ulcerative colitis from "
        "Crohn's disease or another colitis.",
    ),
    figures=figures,
    illustrations=illustrations,
    omissions={},
    obstructions={
        "With a drawn instrument": partial(_obstructed, with_instrument),
        "With a drawn inset": partial(_obstructed, with_inset),
    },
)
