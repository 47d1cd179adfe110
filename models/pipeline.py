"""What every pipeline does, and how one is loaded from its bundle."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib import import_module
from typing import ClassVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from models.card import WEIGHTS_FILE, Architecture, Bundle, BundleError, Figure, PipelineName
from models.findings import (
    NOTHING_ASSESSED,
    WORKING_SIZE,
    Clinical,
    NotAssessed,
    Outcome,
    Picture,
    Pixels,
    Stain,
    Summary,
)
from models.nets.encoder import Encoder, fuse, pictures_of, tissue_mean, tissue_of
from models.nets.streamlining import Streamlinable
from models.runtime import DEVICE, fastest_precision, fastest_runtime, return_freed_memory
from models.screen import Screen
from models.view import View, cut

PictureSource = Callable[[int], Picture | NotAssessed]


@dataclass(frozen=True)
class Subject:
    """A picture, and a coarse mask of what a pipeline looks at. Training and serving cut views from it."""

    pixels: Pixels
    area: Pixels

    def view(self, architecture: Architecture) -> View:
        return cut(self.pixels, self.area, architecture)


class Batch:
    """Subjects whose views and features are computed once, however many networks read them."""

    def __init__(self, subjects: Sequence[Subject]) -> None:
        self.subjects = subjects
        self._views: dict[object, list[View]] = {}
        self._grids: dict[object, tuple[list[Tensor], Tensor]] = {}

    def views(self, encoder: Encoder) -> list[View]:
        spec = encoder.architecture
        if (key := (spec.input_size, spec.keep_aspect)) not in self._views:
            self._views[key] = [subject.view(spec) for subject in self.subjects]
        return self._views[key]

    def encode(self, encoder: Encoder, rows: Sequence[int]) -> tuple[list[View], list[Tensor], Tensor]:
        """Views, feature grids and tissue masks of some of the subjects."""
        views = [self.views(encoder)[row] for row in rows]
        spec = encoder.architecture
        if not spec.frozen:
            return views, encoder(pictures_of(views)), tissue_of(views)
        key = spec.encoder, spec.blocks, spec.input_size, spec.keep_aspect, spec.colour_features
        if key not in self._grids:
            self._grids[key] = encoder(pictures_of(self.views(encoder))), tissue_of(self.views(encoder))
        grids, tissue = self._grids[key]
        chosen = slice(None) if list(rows) == list(range(len(self.subjects))) else list(rows)
        return views, [grid[chosen] for grid in grids], tissue[chosen]


class Pipeline(ABC):
    """Each package under `models` names its own as `pipeline.PIPELINE`."""

    subject: ClassVar[str]
    preprocessing: ClassVar[str]
    network_types: ClassVar[Mapping[str, Callable[[Architecture], nn.Module]]]
    optional_weights: ClassVar[tuple[str, ...]]
    """Patterns for the weights that a bundle may lack. Those keep the values that they were built with."""

    def __init__(
        self,
        screen: Screen,
        networks: Mapping[str, nn.Module],
        outputs: Collection[str],
        figures: Sequence[Figure] = (),
        generated_only: bool = False,
    ) -> None:
        self.screen, self.networks, self.outputs, self.figures = screen, networks, outputs, figures
        self.generated_only = generated_only
        self.weights = nn.ModuleDict({"screen": screen, **networks}).eval().to(DEVICE)
        sizes = [each.architecture.input_size for each in self.weights.modules() if isinstance(each, Encoder)]
        self.working_size = max(WORKING_SIZE, *map(min, sizes))

    @staticmethod
    @abstractmethod
    def find(picture: Picture) -> Subject | NotAssessed: ...

    @abstractmethod
    def examine(self, batch: Batch, rows: Sequence[int]) -> list[Outcome]:
        """Run the networks on the subjects that passed the screen."""

    @abstractmethod
    def conclude(self, outcomes: Sequence[Outcome], clinical: Clinical) -> Summary:
        """Answer for a study in which there is at least one finding."""

    def reconsider(
        self, outcomes: Sequence[Outcome], picture_at: PictureSource, reviewed: Mapping[int, Stain]
    ) -> list[Outcome]:
        """Assess again the pictures that the rest of their study, or a reviewer, shows were misread.

        Call it before `summarise`. Pictures are numbered from 0, in capture order.
        """
        return list(outcomes)

    @torch.inference_mode()
    def summarise(self, outcomes: Sequence[Outcome], clinical: Clinical) -> Summary:
        """Answer for a study from its outcomes, in capture order."""
        if all(isinstance(outcome, NotAssessed) for outcome in outcomes):
            return Summary(NOTHING_ASSESSED, list(outcomes))
        return self.conclude(outcomes, clinical)

    def warm_up(self) -> None:
        """Have each lane read weights and compile its loops, so that the first study need not wait."""
        encoder, runtime = self.screen.encoder, fastest_runtime()
        blank = torch.zeros(1, 3, *encoder.architecture.input_size, device=DEVICE)
        read = torch.inference_mode()(lambda _: encoder(blank))
        list(runtime.map(read, range(runtime.lanes * runtime.batch_size)))

    def admit(self, picture: Picture) -> Subject | NotAssessed:
        if self.generated_only and not picture.generated:
            return NotAssessed(reason="the model learnt only from generated images, and this one is real")
        return self.find(picture)

    def assess(self, pictures: Iterable[Picture | NotAssessed]) -> list[Outcome]:
        """Given a generator, it holds only a few pictures at once, and works while the next are made."""
        return list(fastest_runtime().map(self.assess_batch, pictures))

    @torch.inference_mode()
    def assess_batch(self, pictures: Sequence[Picture | NotAssessed]) -> list[Outcome]:
        found = [self.admit(each) if isinstance(each, Picture) else each for each in pictures]
        subjects = [each for each in found if isinstance(each, Subject)]
        outcomes = iter(self._assess(Batch(subjects)) if subjects else [])
        return [next(outcomes) if isinstance(each, Subject) else each for each in found]

    def _assess(self, batch: Batch) -> list[Outcome]:
        views, grids, tissue = batch.encode(self.screen.encoder, range(len(batch.subjects)))
        objections = [
            self.screen.objection(view.sharpness, features, self.subject)
            for view, features in zip(views, tissue_mean(fuse(grids), tissue), strict=True)
        ]
        passed = [row for row, objection in enumerate(objections) if not objection]
        outcomes = iter(self.examine(batch, passed) if passed else [])
        return [NotAssessed(reason=objection) if objection else next(outcomes) for objection in objections]


def pipeline_type(name: PipelineName) -> type[Pipeline]:
    kind: type[Pipeline] = import_module(f"models.{name}.pipeline").PIPELINE
    return kind


def load(bundle: Bundle, precision: torch.dtype | None = None) -> Pipeline:
    """Ready to serve, by default in the precision that is fastest here."""
    pipeline = as_trained(bundle)
    for module in [each for each in pipeline.weights.modules() if isinstance(each, Streamlinable)]:
        module.streamline(precision or fastest_precision())
        return_freed_memory()
    return pipeline


def as_trained(bundle: Bundle) -> Pipeline:
    card, kind = bundle.card, pipeline_type(bundle.card.pipeline)
    try:
        networks = {
            name: kind.network_types[name](architecture) for name, architecture in card.networks.items()
        }
        pipeline = kind(
            Screen(card.screen), networks, card.outputs, card.figures, not card.training_data.real_images
        )
        defaults = {
            name: value
            for name, value in pipeline.weights.state_dict().items()
            if any(fnmatch(name, pattern) for pattern in kind.optional_weights)
        }
        pipeline.weights.load_state_dict(defaults | load_file(bundle.folder / WEIGHTS_FILE))
    except (KeyError, RuntimeError, SafetensorError) as error:
        raise BundleError(f"The weights of {card.title} do not fit its networks. Train it again.") from error
    return pipeline
