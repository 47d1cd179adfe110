"""Trains a light head on a frozen encoder, cross-validates it by patient and writes a bundle."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from sklearn.cluster import KMeans
from sklearn.model_selection import StratifiedGroupKFold
from torch.nn import functional
from tqdm import tqdm

from dicom_node.errors import UserError
from models.backbone import DEVICE, Encoder
from models.card import CARD_FILE, WEIGHTS_FILE, Card, Figure, PipelineName, TrainingData, file_sha256
from models.findings import Finding, Mask, NotAssessed, Outcome, Picture, Pixels
from models.gate import PROTOTYPES, Gate
from models.pipeline import Pipeline, encode, tissue_mean
from models.view import View
from training import metrics
from training.augment import augment
from training.generated import generate
from training.manifest import Sample, read_manifest
from training.recipe import About, Recipe
from training.task import Example, Task

MIN_PATIENTS = 20
# The gate leaves this much room beyond the oddest training views, for scopes that it has not seen.
UNLIKENESS_MARGIN = 1.5
SHARPNESS_MARGIN = 0.75


def train(pipeline: PipelineName, manifest: Path, recipe: Recipe, about: About, out: Path) -> Card:
    task: Task = import_module(f"training.{pipeline}.task").TASK
    samples = read_manifest(manifest, task.label)
    patients = len({sample.patient for sample in samples})
    if patients < MIN_PATIENTS:
        raise UserError(
            f"{manifest} has labels for {patients} patients. Training needs at least {MIN_PATIENTS}."
        )

    trainer = Trainer(task, recipe, samples)
    figures = trainer.cross_validate()
    if not figures[0].low > (figures[0].baseline or 0):
        raise UserError(
            f"No bundle was written, as the model does not clearly beat the baseline. {figures[0]}. "
            "Check the labels, or add patients."
        )

    out.mkdir(parents=True, exist_ok=True)
    save_file(trainer.fit(held_out=set()).trained.state_dict(), out / WEIGHTS_FILE)
    card = Card(
        name=about.name,
        version=about.version,
        pipeline=pipeline,
        architecture=recipe.architecture,
        outputs=recipe.outputs,
        threshold=recipe.threshold,
        limits=recipe.limits + about.limits,
        training_data=TrainingData(
            images=len(samples),
            patients=patients,
            generated_images=recipe.generated_images,
            sources=about.sources,
        ),
        method=(
            f"{recipe.folds}-fold cross-validation by patient, on real images, with 95% bootstrap intervals "
            "by patient. The bundle's weights were then trained in the same way on all images."
        ),
        figures=tuple(figures),
        weights_sha256=file_sha256(out / WEIGHTS_FILE),
    )
    (out / CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return card


class Trainer:
    """Encodes every view once; each fit then takes seconds."""

    def __init__(self, task: Task, recipe: Recipe, samples: Sequence[Sample]) -> None:
        self.task, self.recipe, self.samples = task, recipe, samples
        self.encoder = Encoder(recipe.architecture)
        self.examples: list[Example] = []
        self.unaltered: list[tuple[View, Example] | NotAssessed] = []
        rng = np.random.default_rng(recipe.seed)
        for sample in tqdm(samples, "Encoding images", disable=None):
            pixels, mask = sample.read()
            self.unaltered.append(self._add(pixels, mask, sample.uc, sample.patient))
            for _ in range(recipe.copies - 1):
                self._add(*augment(rng, pixels, mask), sample.uc, sample.patient)
        positives = (index % 2 == 0 for index in range(recipe.generated_images))
        for picture in generate(task.name, positives, recipe.seed):
            self._add(*augment(rng, picture.pixels, picture.region), picture.positive, None)

    def _add(
        self, pixels: Pixels, mask: Mask | None, positive: bool | None, patient: str | None
    ) -> tuple[View, Example] | NotAssessed:
        view = self.task.pipeline.prepare(Picture(pixels), self.encoder.input_size)
        if isinstance(view, NotAssessed):
            return view
        features, tissue = (grids[0].cpu() for grids in encode(self.encoder, [view]))
        target = self.task.target(view, positive, mask, grid=features.shape[-1])
        self.examples.append(Example(*self.task.keep(features, tissue), target, view.sharpness(), patient))
        return view, self.examples[-1]

    def fit(self, held_out: set[str]) -> Pipeline:
        examples = [example for example in self.examples if example.patient not in held_out]
        if len({example.patient for example in examples}) < MIN_PATIENTS / 2:
            reasons = {outcome.reason for outcome in self.unaltered if isinstance(outcome, NotAssessed)}
            raise UserError(
                f"Too few images are usable: {'; '.join(reasons)}. Check that they suit the pipeline."
            )
        gate, head = fit_gate(examples, self.recipe.seed), self.task.fit(examples, self.recipe.seed)
        return self.task.pipeline(self.encoder, gate, head, self.recipe.threshold)

    def judge(self, pipeline: Pipeline, index: int) -> Outcome:
        """What the served pipeline would say of a sample."""
        entry = self.unaltered[index]
        if isinstance(entry, NotAssessed):
            return entry
        view, example = entry
        return pipeline.judge(view, example.features.to(DEVICE, torch.float32), example.tissue.to(DEVICE))

    def cross_validate(self) -> list[Figure]:
        patients = [sample.patient for sample in self.samples]
        folds = StratifiedGroupKFold(self.recipe.folds, shuffle=True, random_state=self.recipe.seed)
        splits = list(folds.split(patients, [bool(sample.uc) for sample in self.samples], patients))
        judged: dict[int, Outcome] = {}
        for _, held_out in tqdm(splits, "Cross-validating", disable=None):
            pipeline = self.fit({patients[index] for index in held_out})
            judged |= {index: self.judge(pipeline, index) for index in held_out}
        outcomes = [judged[index] for index in range(len(patients))]
        assessed = np.array([(isinstance(outcome, Finding), 1) for outcome in outcomes], float)
        return [
            *self.task.figures(self.samples, outcomes),
            metrics.figure("Images assessed", metrics.ratio, assessed, patients),
        ]


def fit_gate(examples: Sequence[Example], seed: int) -> Gate:
    means = functional.normalize(torch.stack([tissue_mean(each.features, each.tissue) for each in examples]))
    real = torch.tensor([example.patient is not None for example in examples])
    centres = KMeans(PROTOTYPES - 1, random_state=seed).fit(means[real].numpy()).cluster_centers_
    gate = Gate(means.shape[1])
    gate.prototypes.copy_(
        functional.normalize(torch.vstack([torch.tensor(centres), means[~real].mean(dim=0)]))
    )
    gate.min_likeness.fill_(1 - UNLIKENESS_MARGIN * (1 - gate.likeness(means[real]).quantile(0.01)))
    sharpness = torch.tensor([example.sharpness for example in examples])
    gate.min_sharpness.fill_(SHARPNESS_MARGIN * sharpness[real].quantile(0.02))
    return gate
