"""This module says what the colposcopy pipeline learns, and scores it by Yuan et al.'s measures."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from models.card import Figure
from models.colposcopy.classifier import STAINS
from models.colposcopy.outputs import AREAS, HSIL, HSIL_SITES, INVASION, LSIL, SIL_AREAS, TARGETS, area_output
from models.findings import Finding, percent
from training import plots
from training.colposcopy.case_scores import case_figures, threshold_of
from training.colposcopy.classifier_task import ClassifierTask
from training.colposcopy.outline_scores import MATCH, compare, detection_figures, outline_figures
from training.colposcopy.stain_task import StainTask
from training.colposcopy.tasks import DetectorTask, SegmenterTask
from training.data.manifest import Sample
from training.fit.task import Plan
from training.scoring import metrics
from training.scoring.metrics import Scorer
from training.scoring.prediction import Examined, Illustrations, Mistake

CALLS = {False: "normal", True: "LSIL+"}


def figures(examined: Sequence[Examined], outputs: Sequence[str]) -> list[Figure]:
    """Score each of `outputs`, and the colposcopists' own impressions where the manifest has them."""
    result = [figure for target in TARGETS if target in outputs for figure in case_figures(examined, target)]
    result += _colposcopist_figures(examined)
    for stain in STAINS:
        compared = compare(examined, stain)
        if (area := area_output(stain, outputs)) in outputs:
            result += outline_figures(compared, area)
        if HSIL_SITES[stain] in outputs:
            result += detection_figures(compared, stain)
    if set(HSIL_SITES.values()).intersection(outputs):
        sites = Scorer("Biopsy sites", [each.samples[0].patient for each in examined])
        counts = [
            sum(len(found.sites) for found in each.summary.outcomes if isinstance(found, Finding))
            for each in examined
        ]
        sites.share("biopsies per case", counts)
        result += sites.figures
    return result


def _classified(examined: Sequence[Examined]) -> list[tuple[Sample, bool, float]]:
    """List each classified case's first sample, whether it is LSIL or worse, and the model's probability."""
    return [
        (
            each.samples[0],
            each.samples[0].is_lsil_or_worse,
            each.summary.measurements["lsil_probability"],
        )
        for each in examined
        if each.samples[0].is_lsil_or_worse is not None and each.summary.measurements
    ]


def _colposcopist_figures(examined: Sequence[Examined]) -> list[Figure]:
    firsts = [each.samples[0] for each in examined]
    cases = [case for case in firsts if case.is_lsil_or_worse is not None and case.impression]
    scorer = Scorer("Colposcopists' impression of LSIL+", [case.patient for case in cases])
    if cases:
        truth, called = np.array([(case.is_lsil_or_worse, case.impression != "normal") for case in cases]).T
        metrics.add_binary(scorer, truth, called)
    return scorer.figures


def illustrations(examined: Sequence[Examined], outputs: Sequence[str]) -> Illustrations:
    """Collect the charts and the mistakes for an evaluation's page."""
    cases = _classified(examined)
    charts = []
    truth = [case[1] for case in cases]
    probabilities = [case[2] for case in cases]
    if len(set(truth)) > 1:
        threshold = threshold_of(examined[0], LSIL)
        calls = [(CALLS[positive], CALLS[probability >= threshold]) for _, positive, probability in cases]
        charts += [plots.roc(truth, probabilities), plots.calibration(truth, probabilities)]
        charts.append(plots.confusion("Case", calls, list(CALLS.values())))
    mistakes = [
        Mistake(
            size, sample, None, f"Histology {sample.histology}; probability of LSIL+ {percent(probability)}"
        )
        for sample, positive, probability in cases
        if (size := abs(probability - positive)) > 0.5
    ]
    for stain in STAINS:
        compared = compare(examined, stain)
        area = area_output(stain, outputs)
        if area in outputs and (marked := [each for each in compared if each.outlined + each.lesion]):
            dice = [2 * each.overlap / (each.outlined + each.lesion) for each in marked]
            charts.append(plots.histogram(area, "Dice of each image that is not empty", dice))
            mistakes += [
                Mistake(
                    (each.outlined + each.lesion - 2 * each.overlap) / each.pixels,
                    each.sample,
                    each.finding,
                    f"Dice {value:.2f}",
                )
                for each, value in zip(marked, dice, strict=True)
                if value < MATCH
            ]
        if HSIL_SITES[stain] in outputs and compared:
            best = np.concatenate([each.hsil_iou.max(axis=1, initial=0) for each in compared])
            charts.append(plots.histogram(HSIL_SITES[stain], "IoU of each box with the nearest HSIL", best))
    return Illustrations(charts, mistakes)


PLAN = Plan(
    tasks={
        "classifier": ClassifierTask,
        **{f"{stain}_segmenter": SegmenterTask for stain in STAINS},
        **{f"{stain}_detector": DetectorTask for stain in STAINS},
    },
    upright=True,
    meanings={
        LSIL: "the calibrated probability that histology shows LSIL or worse.",
        HSIL: "the calibrated probability that histology shows HSIL or worse.",
        INVASION: "the calibrated probability that histology shows invasive cancer. It cannot exclude one.",
        **dict.fromkeys(
            SIL_AREAS.values(), "where the picture looks like lesions that were graded LSIL or HSIL."
        ),
        AREAS["acetic"]: "where the epithelium appears white after acetic acid.",
        AREAS["iodine"]: "where the epithelium does not take up iodine.",
        **dict.fromkeys(
            HSIL_SITES.values(),
            "the places most likely to hold HSIL. Their hours count around the estimated os.",
        ),
    },
    limits=(
        "The model cannot exclude cancer, recognise glandular lesions, or see into the cervical canal.",
        "Colour cannot tell saline from acetic acid. Without a description, each white-light image but the "
        "first of several is taken to follow acetic acid.",
        "The rim of the cervix is an estimate, so the outlined share is too.",
    ),
    figures=figures,
    illustrations=illustrations,
    omissions={
        "No acetic image": lambda sample: None if sample.stain == "acetic" else sample,
        "No iodine image": lambda sample: None if sample.stain == "iodine" else sample,
        "No clinical data": lambda sample: replace(sample, age=None, hpv=None, cytology=None, zone=None),
    },
    stain_task=StainTask,
    outputs_of={
        "classifier": TARGETS,
        **{f"{stain}_segmenter": (AREAS[stain], SIL_AREAS[stain]) for stain in STAINS},
        **{f"{stain}_detector": (HSIL_SITES[stain],) for stain in STAINS},
    },
)
