"""Declines pictures that a model has no grounds to answer for."""

import torch
from torch import Tensor, nn
from torch.nn import functional

PROTOTYPES = 9
"""Eight kinds of real training picture, and one of generated ones."""


class Gate(nn.Module):
    """Limits on sharpness, and on likeness to the training pictures. Training sets them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.prototypes = nn.Buffer(torch.zeros(PROTOTYPES, width))
        self.min_likeness = nn.Buffer(torch.tensor(torch.inf))
        self.min_sharpness = nn.Buffer(torch.tensor(torch.inf))

    def likeness(self, features: Tensor) -> Tensor:
        """Cosine similarity of each picture's mean features to the nearest prototype."""
        return (functional.normalize(features, dim=-1) @ self.prototypes.T).amax(dim=-1)

    def objection(self, sharpness: float, features: Tensor, subject: str) -> str | None:
        if sharpness < self.min_sharpness:
            return "the image is too blurred"
        if self.likeness(features) < self.min_likeness:
            return f"the image is unlike the {subject} that the model learnt from"
        return None
