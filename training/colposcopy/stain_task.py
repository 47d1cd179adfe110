"""This module trains the stain classifier: further from a site's labels, or afresh from a colour table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dicom_node.clinical.spreadsheet import read_table, refuse
from models.card import Figure
from models.colposcopy import stain_classifier
from models.colposcopy.cervix import Colpophotograph, find_colpophotograph
from models.colposcopy.stain import AssignedStain, assign_stains
from models.colposcopy.stain_classifier import CLASSES, StainClassifier, colour_percentiles
from models.findings import BY_COLOUR, NotAssessed, Picture, Pixels, Stain
from training.colposcopy.generate import TISSUE, photograph
from training.data.manifest import PARSERS, Sample, examinations
from training.data.pictures import picture_of
from training.scoring.stains import compare_stains
from training.scoring.thresholds import IN_COLOUR_TABLE

COPIES = 6
PENALTY = 10
"""The penalty weighs the squared distance of the weights from their start against the summed loss."""
FOLDS = 5
GENERATED_CASES = 12


class Colours(NamedTuple):
    """A picture's colours are some pixels from its middle, with its labelled stain."""

    pixels: Pixels
    stain: Stain | None


Case = list[Colours]


class StainTask:
    """A stain task samples each picture's colours once, and fits the classifier on any part of them."""

    name = stain_classifier.NAME

    def __init__(self, samples: Sequence[Sample], table: Path | None) -> None:
        self.samples = samples
        self.table = read_colours(table) if table else {}
        self.colours: dict[int, Colours] = {}
        for row, sample in enumerate(samples):
            if isinstance(found := find_colpophotograph(picture_of(sample)), Colpophotograph):
                label = None if sample.stain_guessed else sample.stain
                self.colours[row] = Colours(found.middle[::3, ::3].copy(), label)

    def fit(self, rows: Sequence[int], seed: int) -> StainClassifier:
        return _fit(self._cases(rows), list(self.table.values()), seed)

    def table_figures(self, seed: int) -> list[Figure]:
        """Cross-validate by case within the table."""
        own = self._cases(range(len(self.samples)))
        names = list(self.table)
        predictions = []
        for fold in range(FOLDS if names else 0):
            held_out = names[fold::FOLDS]
            classifier = _fit(own, [self.table[name] for name in names if name not in held_out], seed)
            for name in held_out:
                case = self.table[name]
                untagged = AssignedStain("acetic", BY_COLOUR).traits
                outcomes = [
                    NotAssessed(
                        reason="", traits=untagged, notes={"colours": colour_percentiles(each.pixels)}
                    )
                    for each in case
                ]
                assignments = assign_stains(classifier, outcomes, {})
                predictions += [
                    (name, each.stain, assignments[at].stain) for at, each in enumerate(case) if each.stain
                ]
        return compare_stains(predictions, IN_COLOUR_TABLE)

    def _cases(self, rows: Sequence[int]) -> list[Case]:
        usable = (row for row in rows if row in self.colours)
        return [[self.colours[row] for row in case] for case in examinations(self.samples, usable)]


def read_colours(path: Path) -> dict[str, Case]:
    """Read a table with one row for each picture: its case, order, stain, and pixels as RGB in hex."""
    columns = ["case", "order", "stain", "pixels"]
    cases = defaultdict(list)
    faults = []
    for line, row in read_table(path, {name: [name] for name in columns}, required=columns):
        try:
            pixels = np.frombuffer(bytes.fromhex(row["pixels"]), np.uint8).reshape(-1, 3)
            colours = Colours(pixels, PARSERS["stain"](row.get("stain", "")))
            cases[row["case"]].append((PARSERS["order"](row["order"]), colours))
        except KeyError as column:
            faults.append(f"line {line}: {column} is missing")
        except ValueError as fault:
            faults.append(f"line {line}: {fault}")
    if faults:
        raise refuse(path, faults)
    return {
        name: [each for _, each in sorted(case, key=lambda pair: pair[0])] for name, case in cases.items()
    }


def _fit(own: list[Case], table: list[Case], seed: int) -> StainClassifier:
    rng = np.random.default_rng(seed)
    if table:
        classifier = StainClassifier()
        cases = [*own, *table, *_generated(rng)]
        colours = torch.tensor([colour_percentiles(each.pixels) for case in cases for each in case])
        classifier.mean.copy_(colours.mean(dim=0))
        classifier.scale.copy_(colours.std(dim=0))
        for parameter in classifier.parameters():
            nn.init.zeros_(parameter)
    else:
        classifier = StainClassifier.reference()
        cases = own
        # From one class alone it would only learn to give that answer.
        if len({_class_of(each.stain) for case in cases for each in case if each.stain}) < 2:
            return classifier
    copies = [copy for case in cases for copy in _varied(case, rng)]
    features = [
        classifier.standardised([colour_percentiles(each.pixels) for each in copy]) for copy in copies
    ]
    labels = [torch.tensor([_class_of(each.stain) for each in copy]) for copy in copies]
    _regress(classifier.alone, torch.cat(features), torch.cat(labels))
    if several := [index for index, copy in enumerate(copies) if len(copy) > 1]:
        in_context = torch.cat([classifier.with_context(features[index]).detach() for index in several])
        _regress(classifier.in_case, in_context, torch.cat([labels[index] for index in several]))
    return classifier


def _varied(case: Case, rng: np.random.Generator) -> Iterator[Case]:
    """Show a case under other lamps, and half of the time with some of its pictures left out."""
    yield case
    for copy in range(1, COPIES):
        gains = np.exp(rng.normal(0, 0.05, 3) + rng.normal(0, 0.12))
        kept = rng.integers(2, len(case) + 1) if copy % 2 and len(case) > 2 else len(case)
        chosen = (case[index] for index in rng.permutation(len(case))[:kept])
        yield [Colours((each.pixels * gains).clip(0, 255).astype(np.uint8), each.stain) for each in chosen]


def _regress(layer: nn.Linear, features: Tensor, labels: Tensor) -> None:
    """Fit a logistic regression that is drawn towards the layer's present weights, with balanced classes."""
    features = features[labels >= 0]
    labels = labels[labels >= 0]
    counts = labels.bincount(minlength=len(CLASSES))
    weights = len(labels) / (counts.count_nonzero() * counts.clamp(min=1))
    starts = [parameter.detach().clone() for parameter in layer.parameters()]
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = functional.cross_entropy(layer(features), labels, weights, reduction="sum")
        for parameter, start in zip(layer.parameters(), starts, strict=True):
            total = total + PENALTY / 2 * (parameter - start).square().sum()
        total.backward()
        return total

    optimizer.step(loss)


def _class_of(stain: Stain | None) -> int:
    return -1 if stain is None else CLASSES.index("acetic" if stain == "saline" else stain)


def _generated(rng: np.random.Generator) -> Iterator[Case]:
    """Add generated cases, so that a generated study can test an installation."""
    for _ in range(GENERATED_CASES):
        found = {
            stain: find_colpophotograph(Picture(photograph(rng, 128, stain, []).pixels)) for stain in TISSUE
        }
        yield [
            Colours(each.middle[::3, ::3], stain)
            for stain, each in found.items()
            if isinstance(each, Colpophotograph)
        ]
