"""This module turns a network's logit into one that can be read as a probability."""

import torch
from torch import Tensor, nn


class Calibration(nn.Module):
    """A calibration applies Platt scaling to logits. Training fits it on validation images."""

    def __init__(self, slope: float = 1.0) -> None:
        super().__init__()
        self.slope = nn.Buffer(torch.tensor(slope))
        self.intercept = nn.Buffer(torch.tensor(0.0))

    def forward(self, logits: Tensor) -> Tensor:
        return self.slope * logits + self.intercept
