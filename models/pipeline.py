"""This module defines what every pipeline does, and loads one from its bundle."""

import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatch
from typing import ClassVar, Self, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from models.batch import Batch, Outputs
from models.card import WEIGHTS_FILE, Architecture, Bundle, BundleError, Figure
from models.findings import (
    WORKING_SIZE,
    Clinical,
    Finding,
    NotAssessed,
    Outcome,
    Picture,
    Summary,
)
from models.model import REAL_IMAGE, Model
from models.nets import cuda_graphs
from models.nets.encoder import Encoder, tissue_mean
from models.nets.inference import ConvertibleNetwork, Extract
from models.plugins import SPECS, PipelineName
from models.preprocessing import sharpness_of
from models.runtime import Runtime, return_freed_memory
from models.screen import Screen
from models.view import MaskedPicture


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
    def score(self, batch: Batch) -> None:
        """Run the networks on a batch, and leave their outputs with it. This must not wait for the device."""

    @abstractmethod
    def finding(self, batch: Batch, row: int, outputs: Outputs) -> Finding:
        """Turn the outputs for one picture, which has passed the screen, into its finding."""

    @property
    def batched_encoders(self) -> list[Encoder]:
        """Return the encoders that take whole batches at their own input size."""
        return [each for each in self.weights.modules() if isinstance(each, Encoder)]

    @classmethod
    def load(cls, bundle: Bundle, runtime: Runtime) -> Self:
        return cast(Self, load(bundle, runtime))

    @torch.inference_mode()
    def summarise(self, outcomes: Sequence[Outcome], clinical: Clinical) -> Summary:
        return super().summarise(outcomes, clinical)

    def warm_up(self) -> None:
        """Run a blank picture in each thread, so that the first study does not pay for torch's set-up."""
        if self.runtime.device.type == "cuda":
            self.capture_graphs(cuda_graphs.Recorder())
        encoder = self.screen.encoder
        blank = torch.zeros(1, 3, *encoder.architecture.input_size, device=self.runtime.device)
        encode = torch.inference_mode()(lambda batch: [encoder(blank)] * len(batch))
        list(self.runtime.map(encode, range(self.runtime.parallel_batches)))

    def capture_graphs(self, recorder: cuda_graphs.Recorder) -> None:
        """Make the encoders replay CUDA graphs. Those that share a frozen backbone share its graphs."""
        graphed: dict[Extract, Extract] = {}
        for encoder in self.batched_encoders:
            if extract := encoder.converted:
                if extract not in graphed:
                    shape = self.runtime.batch_size, *encoder.architecture.input_size, 3
                    example = torch.randn(shape, device=self.runtime.device).permute(0, 3, 1, 2)
                    graphed[extract] = cuda_graphs.graphed(extract, example, recorder)
                encoder.converted = graphed[extract]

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
        outcomes = iter(self._examine(Batch(admitted, self.runtime)) if admitted else [])
        return [next(outcomes) if isinstance(each, MaskedPicture) else each for each in found]

    def score_batch(self, batch: Batch) -> None:
        """Do all of a batch's work on the device.

        The networks also see the few pictures that the screen declines, which costs less than waiting for it.
        """
        views, pictures, _ = batch.inputs(self.screen.encoder)
        sharpness = sharpness_of(views, pictures, self.runtime)
        features = batch.encode(self.screen.encoder)
        is_familiar = self.screen.is_familiar(tissue_mean(features.fused, features.tissue_share))
        batch.keep(sharpness=sharpness, is_blurred=self.screen.is_blurred(sharpness), is_familiar=is_familiar)
        self.score(batch)

    def _examine(self, batch: Batch) -> list[Outcome]:
        self.score_batch(batch)
        return [self._outcome(batch, row, outputs) for row, outputs in enumerate(batch.fetch())]

    def _outcome(self, batch: Batch, row: int, outputs: Outputs) -> Outcome:
        if outputs["is_blurred"]:
            return NotAssessed(reason="the image is too blurred")
        if not outputs["is_familiar"]:
            return NotAssessed(
                reason=f"the image is unlike the {self.expected_images} that the model learnt from"
            )
        return self.finding(batch, row, outputs)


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
