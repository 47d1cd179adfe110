"""A model is a loaded bundle. This module says what a worker needs of one, whatever it is built from."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from models.card import Bundle
from models.findings import (
    NOTHING_ASSESSED,
    WORKING_SIZE,
    Clinical,
    NotAssessed,
    Outcome,
    Picture,
    Stain,
    Summary,
)
from models.plugins import SPECS
from models.runtime import Runtime

PictureSource = Callable[[int], Picture | NotAssessed]
"""A picture source decodes a study's picture, given its place in capture order from 0."""

REAL_IMAGE = NotAssessed(reason="the model learnt only from generated images, and this one is real")


class Model(ABC):
    """A model assesses each picture as it arrives, and then answers for the whole study."""

    working_size = WORKING_SIZE
    """Pictures are decoded with a shorter side of at least this many pixels, if they have so many."""

    @classmethod
    @abstractmethod
    def load(cls, bundle: Bundle, runtime: Runtime) -> Self:
        """Load a bundle, ready to serve. Raise `BundleError` if it cannot be used."""

    @abstractmethod
    def assess(self, pictures: Iterable[Picture | NotAssessed]) -> list[Outcome]:
        """Return one outcome for each picture, in order. A picture that failed to decode passes through."""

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

    def summarise(self, outcomes: Sequence[Outcome], clinical: Clinical) -> Summary:
        """Answer for a study from its outcomes, in capture order."""
        if all(isinstance(outcome, NotAssessed) for outcome in outcomes):
            return Summary(NOTHING_ASSESSED, list(outcomes))
        return self.conclude(outcomes, clinical)

    def warm_up(self) -> None:  # noqa: B027  Most models need none.
        """Do whatever would otherwise delay the first study."""


class PerPictureModel(Model):
    """This simple kind of model reads one picture at a time."""

    def __init__(self, bundle: Bundle) -> None:
        self.generated_only = not bundle.card.training_data.real_images

    @abstractmethod
    def assess_picture(self, picture: Picture) -> Outcome:
        """Return a finding, or say why the picture is not assessed."""

    def assess(self, pictures: Iterable[Picture | NotAssessed]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for picture in pictures:
            if isinstance(picture, NotAssessed):
                outcomes.append(picture)
            elif self.generated_only and not picture.generated:
                outcomes.append(REAL_IMAGE)
            else:
                outcomes.append(self.assess_picture(picture))
        return outcomes


def load_model(bundle: Bundle, runtime: Runtime) -> Model:
    """Load a bundle with the class that its pipeline's spec names."""
    model_class: type[Model] = pkgutil.resolve_name(SPECS[bundle.card.pipeline].implementation)
    return model_class.load(bundle, runtime)
