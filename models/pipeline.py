"""This module defines what every pipeline does, and loads one from its bundle."""

import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import ClassVar, Self, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from models.card import WEIGHTS_FILE, Architecture, Bundle, BundleError, Figure
from models.findings import (
    WORKING_SIZE,
    Clinical,
    NotAssessed,
    Outcome,
    Picture,
    Pixels,
    Summary,
)
from models.model import REAL_IMAGE, Model
from models.nets.encoder import Encoder, fuse, pictures_of, tissue_mean, tissue_of
from models.nets.inference import ConvertibleNetwork
from models.plugins import SPECS, PipelineName
from models.runtime import Runtime, return_freed_memory
from models.screen import Screen
from models.view import View, cut


@dataclass(frozen=True)
class MaskedPicture:
    """A masked picture has a coarse mask of the area that a pipeline looks at.

    Training and serving both cut their views from it.
    """

    pixels: Pixels
    area: Pixels

    def view(self, architecture: Architecture) -> View:
        """Cut out the masked area at a network's input size."""
        return cut(self.pixels, self.area, architecture)


class Batch:
    """A batch computes the views and features of its pictures once, however many networks read them."""

    def __init__(self, pictures: Sequence[MaskedPicture], runtime: Runtime) -> None:
        self.pictures = pictures
        self.runtime = runtime
        self._views: dict[object, list[View]] = {}
        self._frozen_features: dict[object, tuple[list[Tensor], Tensor]] = {}

    def views(self, encoder: Encoder) -> list[View]:
        """Return every picture, cut and scaled for an encoder."""
        architecture = encoder.architecture
        key = architecture.input_size, architecture.keep_aspect
        if key not in self._views:
            self._views[key] = [picture.view(architecture) for picture in self.pictures]
        return self._views[key]

    def encode(self, encoder: Encoder, rows: Sequence[int]) -> tuple[list[View], list[Tensor], Tensor]:
        """Return the views, feature maps and tissue masks of the pictures at `rows`."""
        all_views = self.views(encoder)
        views = [all_views[row] for row in rows]
        network = encoder.architecture
        if not network.frozen:
            return views, *self._encode(encoder, views)
        key = (
            network.encoder,
            network.blocks,
            network.input_size,
            network.keep_aspect,
            network.colour_features,
        )
        if key not in self._frozen_features:
            self._frozen_features[key] = self._encode(encoder, all_views)
        feature_maps, tissue = self._frozen_features[key]
        # Indexing with a list copies, which a whole batch can do without.
        chosen = slice(None) if list(rows) == list(range(len(self.pictures))) else list(rows)
        return views, [each[chosen] for each in feature_maps], tissue[chosen]

    def _encode(self, encoder: Encoder, views: Sequence[View]) -> tuple[list[Tensor], Tensor]:
        return encoder(pictures_of(views, self.runtime)), tissue_of(views, self.runtime)


class Pipeline(Model):
    """A pipeline screens pictures, runs a bundle's networks on them, and answers for their study."""

    expected_images: ClassVar[str]
    """These words complete "the image is unlike the … that the model learnt from"."""
    preprocessing: ClassVar[str]
    """This sentence goes into the card of each trained bundle."""
    network_types: ClassVar[Mapping[str, Callable[[Architecture], nn.Module]]]
    """Each network that a card may name is built by one of these."""
    optional_weights: ClassVar[tuple[str, ...]]
    """A bundle may lack the weights that match these patterns. They then keep their initial values."""

    def __init__(
        self,
        screen: Screen,
        networks: Mapping[str, nn.Module],
        outputs: Collection[str],
        figures: Sequence[Figure] = (),
        generated_only: bool = False,
        *,
        runtime: Runtime,
    ) -> None:
        self.screen = screen
        self.networks = networks
        self.outputs = outputs
        self.figures = figures
        self.generated_only = generated_only
        self.runtime = runtime
        self.weights = nn.ModuleDict({"screen": screen, **networks}).eval().to(runtime.device)
        sizes = [each.architecture.input_size for each in self.weights.modules() if isinstance(each, Encoder)]
        self.working_size = max(WORKING_SIZE, *map(min, sizes))

    @staticmethod
    @abstractmethod
    def find(picture: Picture) -> MaskedPicture | NotAssessed:
        """Find the area to look at, or decline a picture that plainly has none."""

    @abstractmethod
    def examine(self, batch: Batch, rows: Sequence[int]) -> list[Outcome]:
        """Run the networks on the pictures at `rows`, which have passed the screen."""

    @classmethod
    def load(cls, bundle: Bundle, runtime: Runtime) -> Self:
        return cast(Self, load(bundle, runtime))

    @torch.inference_mode()
    def summarise(self, outcomes: Sequence[Outcome], clinical: Clinical) -> Summary:
        return super().summarise(outcomes, clinical)

    def warm_up(self) -> None:
        """Run a blank picture in each thread, so that the first study does not pay for torch's set-up."""
        encoder = self.screen.encoder
        blank = torch.zeros(1, 3, *encoder.architecture.input_size, device=self.runtime.device)
        encode = torch.inference_mode()(lambda _: encoder(blank))
        list(self.runtime.map(encode, range(self.runtime.parallel_batches * self.runtime.batch_size)))

    def admit(self, picture: Picture) -> MaskedPicture | NotAssessed:
        """Return the area of a picture that the networks will see, or why they will not see it."""
        if self.generated_only and not picture.generated:
            return REAL_IMAGE
        return self.find(picture)

    def assess(self, pictures: Iterable[Picture | NotAssessed]) -> list[Outcome]:
        """Return an outcome for each picture.

        Given a generator, it holds only a few pictures at once, and works while the next are decoded.
        """
        return list(self.runtime.map(self.assess_batch, pictures))

    @torch.inference_mode()
    def assess_batch(self, pictures: Sequence[Picture | NotAssessed]) -> list[Outcome]:
        """Assess some pictures together, in the calling thread."""
        found = [self.admit(each) if isinstance(each, Picture) else each for each in pictures]
        admitted = [each for each in found if isinstance(each, MaskedPicture)]
        outcomes = iter(self._screen_and_examine(Batch(admitted, self.runtime)) if admitted else [])
        return [next(outcomes) if isinstance(each, MaskedPicture) else each for each in found]

    def _screen_and_examine(self, batch: Batch) -> list[Outcome]:
        views, feature_maps, tissue = batch.encode(self.screen.encoder, range(len(batch.pictures)))
        reasons = [
            self.screen.reason_to_decline(view.sharpness, features, self.expected_images)
            for view, features in zip(views, tissue_mean(fuse(feature_maps), tissue), strict=True)
        ]
        passed = [row for row, reason in enumerate(reasons) if not reason]
        outcomes = iter(self.examine(batch, passed) if passed else [])
        return [NotAssessed(reason=reason) if reason else next(outcomes) for reason in reasons]


def pipeline_type(name: PipelineName) -> type[Pipeline]:
    kind: type[Model] = pkgutil.resolve_name(SPECS[name].implementation)
    if not issubclass(kind, Pipeline):
        raise BundleError(f"The {name} pipeline offers no training or evaluation. See its own package.")
    return kind


def load(bundle: Bundle, runtime: Runtime | None = None) -> Pipeline:
    """Load a bundle, ready to serve. Without a runtime, it takes this machine's fastest."""
    runtime = runtime or Runtime.create()
    pipeline = as_trained(bundle, runtime)
    for network in [each for each in pipeline.weights.modules() if isinstance(each, ConvertibleNetwork)]:
        network.convert_for_inference(runtime)
        return_freed_memory()
    return pipeline


def as_trained(bundle: Bundle, runtime: Runtime) -> Pipeline:
    """Load a bundle's networks as training left them: on the runtime's device, but in float32."""
    card = bundle.card
    kind = pipeline_type(bundle.card.pipeline)
    if not card.screen:
        raise BundleError(f"The card of {card.title} names no screen. Train it again.")
    try:
        networks = {
            name: kind.network_types[name](architecture) for name, architecture in card.networks.items()
        }
        generated_only = not card.training_data.real_images
        pipeline = kind(
            Screen(card.screen), networks, card.outputs, card.figures, generated_only, runtime=runtime
        )
        defaults = {
            name: value
            for name, value in pipeline.weights.state_dict().items()
            if any(fnmatch(name, pattern) for pattern in kind.optional_weights)
        }
        # A card may serve only some of the networks whose weights the file holds.
        stored = load_file(bundle.folder / WEIGHTS_FILE)
        served = {name: value for name, value in stored.items() if name.partition(".")[0] in pipeline.weights}
        pipeline.weights.load_state_dict(defaults | served)
    except torch.OutOfMemoryError as error:
        raise BundleError(f"The GPU has too little free memory for {card.title}. Free some.") from error
    except (KeyError, RuntimeError, SafetensorError) as error:
        raise BundleError(f"The weights of {card.title} do not fit its networks. Train it again.") from error
    return pipeline
