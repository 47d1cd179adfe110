"""This module defines how a network is trained, and what else a pipeline supplies for training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import torch
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression
from torch import nn

from models.card import Figure
from models.findings import Pixels
from models.nets.calibration import Calibration
from models.nets.encoder import Encoder
from models.plugins import PipelineName, training_package
from models.runtime import Runtime
from training.data.manifest import Sample
from training.data.splits import Split
from training.recipe import NetworkRecipe
from training.scoring.prediction import Examined, Illustrations

_STARTING_WEIGHTS = ContextVar[Mapping[str, torch.Tensor]]("starting_weights")


class Task(ABC):
    """A task prepares one network's images once, and can then fit the network on any split of them."""

    @abstractmethod
    def __init__(
        self, name: str, samples: Sequence[Sample], recipe: NetworkRecipe, scratch: Path, runtime: Runtime
    ) -> None: ...

    @staticmethod
    @abstractmethod
    def outputs(name: str, samples: Sequence[Sample], recipe: NetworkRecipe) -> list[str]:
        """List what the labels allow this network to learn, starting with its main output."""

    @classmethod
    def adapted(cls, name: str, samples: Sequence[Sample], recipe: NetworkRecipe) -> NetworkRecipe:
        """Return the recipe with whatever parts of the architecture follow from the labels."""
        return recipe

    @abstractmethod
    def fit(self, split: Split, seed: int, folder: Path) -> nn.Module: ...


class StainLearner(Protocol):
    """A stain learner fits the stain classifier.

    It takes no recipe, and may have a table of colours beside the images.
    """

    name: str

    def fit(self, rows: Sequence[int], seed: int) -> nn.Module: ...

    def table_figures(self, seed: int) -> list[Figure]: ...


@dataclass(frozen=True)
class Plan:
    """A plan says which networks a pipeline trains, how they are scored, and what the card says of them."""

    tasks: Mapping[str, type[Task]]
    upright: bool
    """An upright pipeline's pictures have a right way up, so augmentation does not turn them."""
    meanings: Mapping[str, str]
    limits: tuple[str, ...]
    figures: Callable[[Sequence[Examined], Sequence[str]], list[Figure]]
    """An output is served only if the interval of its first figure clears the baseline."""
    illustrations: Callable[[Sequence[Examined], Sequence[str]], Illustrations]
    omissions: Mapping[str, Callable[[Sample], Sample | None]]
    """Each omission removes an input that a real case may lack."""
    obstructions: Mapping[str, Callable[[Pixels], Pixels]] = field(default_factory=dict)
    """Each obstruction draws something that may come into view, and should not change the answer."""
    stain_task: Callable[[Sequence[Sample], Path | None], StainLearner] | None = None
    outputs_of: Mapping[str, Collection[str]] = field(default_factory=dict)
    """Each network that a new bundle can keep from another is given with the outputs that it may serve."""


def plan_for(pipeline: PipelineName) -> Plan:
    plan: Plan = import_module(f"{training_package(pipeline)}.plan").PLAN
    return plan


@contextmanager
def starting_from(weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Have `initialised` give networks these weights, in place of public or random ones."""
    token = _STARTING_WEIGHTS.set(weights)
    try:
        yield
    finally:
        _STARTING_WEIGHTS.reset(token)


def initialised[Module: nn.Module](build: Callable[[], Module], seed: int, runtime: Runtime) -> Module:
    """Build a network from a seed and its encoders' public weights, on the runtime's device."""
    torch.manual_seed(seed)
    network = build()
    for module in network.modules():
        if isinstance(module, Encoder):
            module.start_training(runtime)
    # Scalars are thresholds and calibrations, which each training sets anew.
    shapes = {name: value.shape for name, value in network.state_dict().items() if value.ndim}
    given = _STARTING_WEIGHTS.get({})
    network.load_state_dict(
        {name: given[name] for name in given if given[name].shape == shapes.get(name)}, strict=False
    )
    return network.to(runtime.device)


def draw[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Draw items at random, with replacement, by torch's generator."""
    return [items[index] for index in torch.randint(len(items), [count]).tolist()]


def chunks[Item](items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def calibrate(calibration: Calibration, logits: Any, labels: ArrayLike, balanced: bool) -> None:
    """Fit Platt scaling. With `balanced`, probabilities read as if both classes were equally common."""
    spread = float(logits.std()) or 1
    regression = LogisticRegression(alpha=0.1, class_weight="balanced" if balanced else None)
    regression.fit(logits.reshape(-1, 1) / spread, labels)
    # A negative slope would turn a useless network upside down, and the evidence map with it.
    calibration.slope.fill_(max(regression.coef_.item() / spread, 1e-6))
    calibration.intercept.fill_(regression.intercept_.item())
