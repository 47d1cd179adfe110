"""What a pipeline's folder under `training` supplies, as the `TASK` of its `task` module."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from models.card import Figure, PipelineName
from models.findings import Mask, Outcome
from models.pipeline import Pipeline
from models.view import View
from training.manifest import LabelColumn, Sample


@dataclass(frozen=True)
class Example:
    """One view of an image, after the frozen encoder."""

    features: Tensor
    tissue: Tensor
    target: Tensor
    sharpness: float
    patient: str | None
    """None for a generated image."""


class Task(ABC):
    name: ClassVar[PipelineName]
    pipeline: ClassVar[type[Pipeline]]
    label: ClassVar[LabelColumn]

    @abstractmethod
    def keep(self, features: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor]:
        """As much of a view's grids as the head needs."""

    @abstractmethod
    def target(self, view: View, positive: bool | None, mask: Mask | None, grid: int) -> Tensor: ...

    @abstractmethod
    def fit(self, examples: Sequence[Example], seed: int) -> nn.Module: ...

    @abstractmethod
    def figures(self, samples: Sequence[Sample], outcomes: Sequence[Outcome]) -> list[Figure]:
        """Score held-out outcomes. The first figure decides whether the bundle ships."""
