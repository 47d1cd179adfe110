"""This module runs Harada et al.'s comparison and ablations, on any manifest with locations and order."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dicom_node.errors import UserError
from models.runtime import Runtime
from models.uc.network import LOCATIONS, UcNetwork
from training import plots
from training.data.manifest import Sample
from training.data.splits import Splitter
from training.recipe import NetworkRecipe, Recipe
from training.run_folder import claim, hashes_of
from training.scoring import metrics
from training.uc.losses import MISSING
from training.uc.task import UcTask

MEASURES = ["Precision", "Recall", "F1", "Specificity", "Accuracy"]
STRIPS = 6

ALL_LABELS = "Supervised, all labels"
SUPERVISED = "Supervised"
PSEUDO_LABEL = "Pseudo-Label"
FIXMATCH = "FixMatch"
LOCATION = "+ location"
DISENTANGLED = "+ location, disentangling"
PROPOSED = "+ location, disentangling, order"
WITHIN_SEGMENT = "+ location, disentangling, order within a segment"

Changes = dict[str, Any]
PLAIN: Changes = {
    "method": "supervised",
    "location_weight": 0,
    "adversarial_weight": 0,
    "order_weight": 0,
    "mayo_weight": 0,
    "triplets_within": "examination",
}
# Each method starts from the settings chosen for another, and picks a candidate on validation images.
METHODS: dict[str, tuple[str | None, list[Changes]]] = {
    ALL_LABELS: (None, [{}]),
    SUPERVISED: (None, [{}]),
    PSEUDO_LABEL: (None, [{"method": "pseudo-label", "unlabelled_weight": weight} for weight in (0.3, 1)]),
    FIXMATCH: (None, [{"method": "fixmatch", "unlabelled_weight": weight} for weight in (0.3, 1)]),
    LOCATION: (None, [{"location_weight": weight} for weight in (0.3, 1)]),
    DISENTANGLED: (LOCATION, [{"adversarial_weight": weight} for weight in (0.03, 0.1)]),
    PROPOSED: (
        DISENTANGLED,
        [{"order_weight": w, "margin": m} for w, m in [(0.03, 1), (0.3, 0.1), (0.3, 1)]],
    ),
    WITHIN_SEGMENT: (PROPOSED, [{"triplets_within": "segment"}]),
}


@dataclass(frozen=True)
class Run:
    """A run holds the results of one method with one seed."""

    validation_accuracy: float
    location_probes: list[float]
    """These say how well the UC feature tells the location, among normal images and among those with UC."""
    calls: list[int]
    smoothed_calls: list[int]
    strip_calls: list[list[int]]


class Experiment:
    """An experiment trains each method with a share of the labels, and tests them all on the same images."""

    def __init__(
        self, samples: Sequence[Sample], recipe: Recipe, labelled_share: float, out: Path, runtime: Runtime
    ) -> None:
        if not any(each.location and each.order is not None for each in samples):
            raise UserError("The experiment needs the columns location and order. Add them to the manifest.")
        samples = [replace(each, examination_mayo=None) for each in samples]  # It would betray hidden labels.
        hashes = hashes_of(samples)
        claim(out, [recipe.model_dump_json(), labelled_share], samples, hashes)
        self.share = labelled_share
        self.out = out
        self.base = recipe.networks["classifier"]
        self.split = Splitter(samples, hashes, recipe).held_out()[0]
        self.task = UcTask("classifier", samples, self.base, out, runtime)
        self.truth = self.task.uc
        self.test = self.task.labelled(self.task.images.usable(self.split.test))
        # As in the paper's figure 3, the strips show training examinations, with only some labels given.
        sequences = self.task.sequences(self.task.labelled(self.task.images.usable(self.split.train)))
        self.shown = sorted(sequences, key=lambda rows: len(self.truth[rows].unique()) < 2)[:STRIPS]
        self.chosen: dict[str | None, Changes] = {None: {}}
        self.runs: dict[str, list[Run]] = {}

    def run(self, seeds: int) -> str:
        """Run every method, and return the tables. Finished runs are read back, so the command resumes."""
        for method, (parent, candidates) in METHODS.items():
            options = [self.chosen[parent] | changes for changes in candidates]
            self.chosen[method] = max(
                options, key=lambda each: self._run(method, each, 0).validation_accuracy
            )
            self.runs[method] = [self._run(method, self.chosen[method], seed) for seed in range(seeds)]
            click.echo(f"Done: {method}", err=True)
        plots.strips(self._strips()).savefig(self.out / "strips.png")
        (self.out / "tables.md").write_text(tables := self._tables(seeds), encoding="utf-8")
        return tables

    def _given(self, seed: int) -> torch.Tensor:
        """Return the labels that remain, which are the same for every method.

        Validation images lose theirs too, since they choose checkpoints and calibrate. Each class is
        thinned by itself, so that neither vanishes.
        """
        rng = np.random.default_rng(seed)
        given = self.truth.clone()
        for part, label in product((self.split.train, self.split.validation), (0, 1)):
            rows = [row for row in self.task.images.usable(part) if self.truth[row] == label]
            given[rng.permutation(rows)[math.ceil(self.share * len(rows)) :].tolist()] = MISSING
        return given

    def _run(self, method: str, changes: Changes, seed: int) -> Run:
        name = "-".join(f"{key}={value}" for key, value in changes.items()) or "supervised"
        folder = self.out / "runs" / ("all-labels" if method == ALL_LABELS else name) / f"seed-{seed}"
        if not (result := folder / "result.json").exists():
            task = self.task
            task.recipe = NetworkRecipe.model_validate(self.base.model_dump() | PLAIN | changes)
            task.uc = self.truth if method == ALL_LABELS else self._given(seed)
            network = task.fit(self.split, seed, folder)
            validation = task.images.usable(self.split.validation)
            accuracy = task.accuracy(network, task.labelled(validation))
            task.uc = self.truth
            logits = task.logits(network, self.test)
            run = Run(
                accuracy,
                [self._location_probe(network, validation, label) for label in (0, 1)],
                (logits > 0).int().tolist(),
                (task.smoothed(network, self.test, logits, float(network.persistence)) >= 0.5).int().tolist(),
                [(task.logits(network, rows) > 0).int().tolist() for rows in self.shown],
            )
            folder.mkdir(parents=True, exist_ok=True)
            result.with_suffix(".partial").write_text(json.dumps(vars(run)))
            result.with_suffix(".partial").replace(result)
        return Run(**json.loads(result.read_text()))

    def _location_probe(self, network: UcNetwork, validation: list[int], label: int) -> float:
        """Measure how well a fresh linear classifier tells the location from the UC feature, in one class.

        Across classes even a perfect feature would tell it, since colitis favours the rectum.
        """
        task = self.task
        eligible = ((self.truth == label) & (task.location != MISSING)).tolist()
        train = [row for row in validation if eligible[row]]
        test = [row for row in self.test if eligible[row]]
        if any(len(task.location[rows].unique()) < len(LOCATIONS) for rows in (train, test)):
            return math.nan
        probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=2000))
        probe.fit(task.uc_features(network, train).cpu(), task.location[train])
        return float(
            balanced_accuracy_score(task.location[test], probe.predict(task.uc_features(network, test).cpu()))
        )

    def _tables(self, seeds: int) -> str:
        truth = self.truth[self.test].numpy()

        def cell(values: Sequence[float]) -> str:
            if np.isnan(values).any():
                return "not measured"
            return f"{100 * np.mean(values):.1f} ± {100 * np.std(values, ddof=1):.1f}"

        def row(name: str, calls: Sequence[list[int]], *more: str) -> str:
            scores = [metrics.binary_measures(truth, np.array(each)) for each in calls]
            cells = [cell([metrics.ratio(each[measure]) for each in scores]) for measure in MEASURES]
            return f"| {' | '.join([name, *cells, *more])} |"

        def head(*more: str) -> list[str]:
            return [f"| {' | '.join(['Method', *MEASURES, *more])} |", "|---" * (6 + len(more)) + "|"]

        calls = {method: [run.calls for run in runs] for method, runs in self.runs.items()}
        probes = {
            method: np.transpose([run.location_probes for run in runs]) for method, runs in self.runs.items()
        }
        origin = "generated" if all(each.generated for each in self.task.samples) else "real"
        lines = [
            f"{len(truth)} {origin} test images, {truth.mean():.0%} with UC. "
            f"{self.share:.0%} of the training and validation labels unless stated. "
            f"Percent, as mean ± standard deviation over {seeds} seeds.\n",
            *head(),
            *(row(method, calls[method]) for method in (ALL_LABELS, SUPERVISED, PSEUDO_LABEL, FIXMATCH)),
            row("Order-guided", calls[PROPOSED]),
            *(
                row(f"{name}, calibrated and smoothed", [run.smoothed_calls for run in self.runs[method]])
                for name, method in [
                    ("Supervised", SUPERVISED),
                    ("Order-guided", PROPOSED),
                    ("Order-guided within a segment", WITHIN_SEGMENT),
                ]
            ),
            row('Always "UC"', [[1] * len(truth)] * seeds),
            "",
            *head("Location probe, normal", "Location probe, UC"),
            *(
                row(method, calls[method], *(cell(each.tolist()) for each in probes[method]))
                for method in (SUPERVISED, LOCATION, DISENTANGLED, PROPOSED, WITHIN_SEGMENT)
            ),
            "\nA probe reads location from the UC feature, within one class. Chance is 33.3.",
            "\nChosen on validation images:\n",
            *(f"- {method}: {json.dumps(changes)}" for method, changes in self.chosen.items() if changes),
        ]
        return "\n".join(lines) + "\n"

    def _strips(self) -> list[dict[str, list[int]]]:
        given = self._given(seed=0)
        return [
            {
                "Truth": self.truth[rows].tolist(),
                "Given in training": given[rows].tolist(),
                "Without order": self.runs[DISENTANGLED][0].strip_calls[index],
                "With order": self.runs[PROPOSED][0].strip_calls[index],
            }
            for index, rows in enumerate(self.shown)
        ]
