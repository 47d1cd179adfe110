"""This module declines pictures that a model has no grounds to answer for."""

import torch
from torch import Tensor, nn

from models.card import Architecture
from models.nets.encoder import Encoder

PROTOTYPES = 12


class Screen(nn.Module):
    """A screen limits a picture's blur, and its distance from the training pictures.

    Until it is trained, no picture passes.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.encoder = Encoder(architecture)
        width = self.encoder.width
        self.scale = nn.Buffer(torch.ones(width))
        self.prototypes = nn.Buffer(torch.zeros(PROTOTYPES, width))
        self.max_distance = nn.Buffer(torch.tensor(-1.0))
        self.min_sharpness = nn.Buffer(torch.tensor(0.0))
        self.other_anatomy = nn.Linear(width, 1)

    def distance(self, features: Tensor) -> Tensor:
        """Return the distance from mean features to the nearest prototype, in standard deviations."""
        apart = (features[..., None, :] - self.prototypes) / self.scale
        return apart.square().mean(dim=-1).sqrt().amin(dim=-1)

    def is_blurred(self, sharpness: Tensor) -> Tensor:
        return sharpness < self.min_sharpness

    def is_familiar(self, features: Tensor) -> Tensor:
        """Tell whether each picture is like those in training. Features that are not numbers are not."""
        other_anatomy: Tensor = self.other_anatomy(features)[..., 0]
        return (self.distance(features) <= self.max_distance) & (other_anatomy <= 0)
