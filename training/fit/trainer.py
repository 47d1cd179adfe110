"""This module trains a bundle: it splits the data, fits, measures, and keeps what is good enough."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import click
from safetensors.torch import save_file

from dicom_node.errors import UserError
from models.card import (
    CARD_FILE,
    PUT_TOGETHER,
    WEIGHTS_FILE,
    Card,
    Figure,
    TrainingData,
    check_installed,
    file_sha256,
)
from models.colposcopy.classifier import GLANDULAR
from models.findings import Pixels
from models.pipeline import Pipeline, pipeline_type
from models.plugins import TRAINABLE_PIPELINES, PipelineName
from models.runtime import Runtime
from training.data.manifest import Sample, pseudonyms_of
from training.data.splits import Split, Splitter
from training.fit.parent import Parent
from training.fit.screening import ScreenTask
from training.fit.task import plan_for, starting_from
from training.recipe import About, Recipe
from training.run_folder import claim, hashes_of
from training.scoring.prediction import Examined, examine, share_assessed
from training.scoring.stains import stain_figures
from training.synthetic.generated import write_counter_examples, write_plain_cases

RUN_FOLDER = "training-run"
OTHER_ORGANS = 12
OTHERS_HELD_OUT_EVERY = 4


class Trainer:
    """A trainer turns labelled samples and a recipe into a bundle in the folder `out`."""

    def __init__(
        self,
        pipeline: PipelineName,
        samples: Sequence[Sample],
        others: Sequence[Sample],
        recipe: Recipe,
        out: Path,
        runtime: Runtime,
        stain_colours: Path | None = None,
        parent: Parent | None = None,
    ) -> None:
        """Prepare the images. `others` show other anatomy, which the bundle learns to decline."""
        self.pipeline = pipeline
        self.plan = plan_for(pipeline)
        self.out = out
        self.runtime = runtime
        if stain_colours and not self.plan.stain_task:
            raise UserError(f"A {pipeline} bundle reads no stains. Leave out --stain-colours.")
        if unknown := recipe.networks.keys() - self.plan.tasks.keys():
            raise UserError(
                f"There is no network {unknown.pop()}. A recipe may name {', '.join(self.plan.tasks)}."
            )
        self.parent = parent
        if parent:
            if not parent.bundle.card.training_data.real_images and not all(
                each.generated for each in samples
            ):
                raise UserError(
                    f"{parent.bundle.card.title} learnt only from generated images, so a bundle for real "
                    "ones cannot start from it."
                )
            shaped = {name: parent.shaped(name, each) for name, each in recipe.networks.items()}
            recipe = recipe.model_copy(update={"networks": shaped})
        if any(each.excludes_cancer for each in recipe.networks.values()):
            samples = _without_cancer(samples)
        learnable = {
            name: self.plan.tasks[name].outputs(name, samples, each) for name, each in recipe.networks.items()
        }
        self.outputs = {name: outputs for name, outputs in learnable.items() if outputs}
        if not self.outputs:
            raise UserError(f"The manifest has no labels for the {pipeline} networks. See docs/datasets.md.")
        for name in learnable.keys() - self.outputs.keys():
            click.echo(f"The manifest has no labels for the {name}, which is left out.", err=True)
        adapted = {
            name: self.plan.tasks[name].adapted(name, samples, recipe.networks[name]) for name in self.outputs
        }
        recipe = recipe.model_copy(update={"networks": adapted})
        self.recipe = recipe
        parts = [recipe.screen, *(recipe.networks[name] for name in self.outputs)]
        check_installed(part.backbone for part in parts if part.backbone)

        self.given = samples
        self.hashes = hashes_of(samples)
        self.folder = out / RUN_FOLDER
        self.splitter = Splitter(samples, self.hashes, recipe)
        settings = recipe.model_dump_json()
        self.known_patients = set[str]()
        if parent and any(map(parent.tunes, self.outputs)):
            settings += parent.bundle.checksum
            self.known_patients = parent.known_patients(samples, self.hashes)
            if self.known_patients == {each.patient for each in samples}:
                raise UserError(
                    f"{parent.bundle.card.title} was trained with all of these patients, so none can measure "
                    "what is fine-tuned from it. Add new patients, or leave out --from."
                )
        claim(self.folder, settings, samples, self.hashes)
        # Generated cases let a generated study test an installation. They are never held out.
        generated = self.folder / "generated"
        self.samples = [
            *samples,
            *write_plain_cases(pipeline, recipe.generated_images, recipe.seed, generated),
        ]
        self.tasks = {
            name: self.plan.tasks[name](name, self.samples, recipe.networks[name], self.folder, runtime)
            for name in self.outputs
        }
        self.stains = self.plan.stain_task(self.samples, stain_colours) if self.plan.stain_task else None

        held_out = set(
            sorted({each.patient for each in others if each.split != "train"})[::OTHERS_HELD_OUT_EVERY]
        )
        self.unseen_others = [each for each in others if each.patient in held_out]
        others = [each for each in others if each.patient not in held_out]
        for other in set(TRAINABLE_PIPELINES) - {pipeline}:
            others += write_plain_cases(other, OTHER_ORGANS, recipe.seed, generated)
        others += write_counter_examples(recipe.generated_counter_examples, recipe.seed, generated)
        self.screen = ScreenTask(
            pipeline_type(pipeline),
            self.samples,
            others,
            recipe.screen,
            self.plan.upright,
            self.folder,
            runtime,
        )

    def fit(self, split: Split) -> Pipeline:
        """Fit the screen and every network on one split."""
        split = replace(split, train=[*split.train, *range(len(self.given), len(self.samples))])
        seed = self.recipe.seed
        networks = {}
        for name, task in self.tasks.items():
            with starting_from(
                self.parent.weights_of(name) if self.parent and self.parent.tunes(name) else {}
            ):
                networks[name] = task.fit(split, seed, self.folder / split.name / name)
        if self.stains:
            networks[self.stains.name] = self.stains.fit(split.train + split.validation, seed)
        outputs = [output for each in self.outputs.values() for output in each]
        return pipeline_type(self.pipeline)(
            self.screen.fit(split.train + split.validation, seed), networks, outputs, runtime=self.runtime
        )

    def measure(self) -> tuple[Pipeline, list[Figure], list[int], str]:
        """Return the pipeline to ship, its held-out figures, the rows it has seen, and the method."""
        splits = self.splitter.held_out()
        folds = [(self.fit(split), self._scored(split.test)) for split in splits]
        figures = self._held_out_figures(folds)
        by_device = self.splitter.across_devices() if self.recipe.across_devices else {}
        for device, across in by_device.items():
            elsewhere = examine(self.fit(across), self.samples, self._scored(across.test), stain_given=True)
            first = self._figures(elsewhere)[:1] + share_assessed(elsewhere)
            figures += _renamed(first, f" on {device}, trained without it")
        if len(splits) > 1:
            split = self.splitter.without("all", test=[])
            pipeline = self.fit(split)
            method = f"Trained on all images, and measured by {len(splits)}-fold cross-validation by patient"
        else:
            [split] = splits
            [(pipeline, scored)] = folds
            method = f"Measured on {len(scored)} images of patients held out from training"
        other_anatomy = examine(pipeline, self.unseen_others, range(len(self.unseen_others)))
        figures += share_assessed(other_anatomy, "held-out images of other anatomy wrongly assessed")
        origin = "generated" if self._generated_only else "real"
        method += f". Figures are from {origin} images only, with 95% bootstrap intervals by patient."
        if self.stains:
            method += " Each image's stain was given, but for the stain's own figures and where it says so."
        if any(figure.name.endswith(PUT_TOGETHER) for figure in figures):
            method += (
                " Examinations that are put together from held-out stills mix patients. A real patient's "
                "errors go together, so expect less of real examinations."
            )
        return pipeline, figures, split.train + split.validation, method

    def _held_out_figures(self, folds: Sequence[tuple[Pipeline, list[int]]]) -> list[Figure]:
        def examined(stain_given: bool, alter: Callable[[Pixels], Pixels] | None = None) -> list[Examined]:
            by_fold = (examine(pipeline, self.samples, rows, alter, stain_given) for pipeline, rows in folds)
            return [each for fold in by_fold for each in fold]

        tagged = examined(stain_given=True)
        figures = self._figures(tagged) + share_assessed(tagged)
        if self.stains:
            untagged = examined(stain_given=False)
            first_of_each = {each.output: each for each in reversed(self._figures(untagged))}
            figures += _renamed(first_of_each.values(), ", stain withheld")
            figures += stain_figures(untagged) + self.stains.table_figures(self.recipe.seed)
        if any(each.occlusion for each in self.recipe.networks.values()):
            for name, draw in self.plan.obstructions.items():
                obstructed = examined(True, draw)
                figures += _renamed(
                    self._figures(obstructed)[:3] + share_assessed(obstructed), f" {name.lower()}"
                )
        return figures

    def _figures(self, examined: Sequence[Examined]) -> list[Figure]:
        return self.plan.figures(examined, [output for each in self.outputs.values() for output in each])

    def train(self, about: About) -> Card:
        """Fit and measure the networks, and write a bundle of those that clear their baselines."""
        pipeline, figures, seen, method = self.measure()
        served: dict[str, list[str]] = {}
        for name, outputs in self.outputs.items():
            good = [output for output in outputs if _clears_baseline(output, figures)]
            if outputs[0] in good:
                served[name] = good
        if not served:
            raise UserError(
                "No bundle was written, as nothing clearly beats its baseline. Check or add labels."
            )
        return self.write(pipeline, served, figures, seen, method, about)

    def write(
        self,
        pipeline: Pipeline,
        served: dict[str, list[str]],
        figures: list[Figure],
        seen: list[int],
        method: str,
        about: About,
    ) -> Card:
        """Write the weights and the card. `served` lists the outputs of each network that is kept."""
        parts = {"screen", *served, *([self.stains.name] if self.stains else [])}
        weights = {
            key: value.contiguous()
            for key, value in pipeline.weights.state_dict().items()
            if key.partition(".")[0] in parts
        }
        kept = self.parent.kept(served, self.plan.outputs_of) if self.parent else {}
        if self.parent:
            weights |= self.parent.stored_weights(kept)
        save_file(weights, self.out / WEIGHTS_FILE)
        real = sum(not each.generated for each in self.given)
        limits = [*self.plan.limits, *about.limits]
        if any(figure.name.endswith(PUT_TOGETHER) for figure in figures):
            limits.append(
                "Its call was tested on examinations put together from stills, for want of real ones."
            )
        if any(each.examination_mayo is not None for each in self.given) and all(
            each.uc is None for each in self.given
        ):
            limits.append("Its answers for single images were not measured.")
        if any(self.recipe.networks[name].balanced for name in served):
            limits.append("Its probabilities hold where positive and negative cases are equally common.")
        if not real:
            limits.append("It learnt only from generated images, and assesses no others.")
        card = Card(
            name=about.name,
            version=about.version,
            pipeline=self.pipeline,
            outputs={output: self.plan.meanings[output] for outputs in served.values() for output in outputs},
            limits=tuple(limits),
            method=method,
            figures=tuple(figures),
            preprocessing=pipeline.preprocessing,
            screen=self.recipe.screen.architecture,
            networks={name: self.recipe.networks[name].architecture for name in served},
            thresholds={
                key: round(value.item(), 4)
                for key, value in weights.items()
                if value.ndim == 0 and value.is_floating_point()
            },
            weights_sha256=file_sha256(self.out / WEIGHTS_FILE),
            training_data=TrainingData(
                real_images=real,
                generated_images=len(self.samples) - real,
                patients=len({each.patient for each in self.given}),
                sources=about.sources,
                pseudonyms=pseudonyms_of(self.given),
                fingerprints=tuple(sorted(self.hashes[row] for row in seen)),
            ),
        )
        if self.parent:
            card = self.parent.bequeath(card, kept)
        (self.out / CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")
        return card

    @property
    def _generated_only(self) -> bool:
        return all(each.generated for each in self.given)

    def _scored(self, rows: Sequence[int]) -> list[int]:
        """Return the rows that count in figures.

        Generated images never count beside real ones, nor do patients that a fine-tuned parent knows.
        """
        unseen = [row for row in rows if self.samples[row].patient not in self.known_patients]
        return [row for row in unseen if self._generated_only or not self.samples[row].generated]


def _without_cancer(samples: Sequence[Sample]) -> list[Sample]:
    kept = [each for each in samples if each.histology != "cancer" and each.cytology not in GLANDULAR]
    if left_out := len(samples) - len(kept):
        click.echo(f"The recipe leaves out {left_out} images of cancer or with glandular cytology.", err=True)
    return kept


def _renamed(figures: Iterable[Figure], suffix: str) -> list[Figure]:
    return [figure.model_copy(update={"name": figure.name + suffix}) for figure in figures]


def _clears_baseline(output: str, figures: Sequence[Figure]) -> bool:
    figure = next((each for each in figures if each.output == output), None)
    if figure and figure.clears_baseline:
        return True
    cause = (
        f"it does not clearly beat its baseline: {figure}" if figure else f"nothing was measured: {output}"
    )
    click.echo(f"Not served, as {cause}", err=True)
    return False
