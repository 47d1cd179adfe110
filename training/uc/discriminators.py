"""This module has the two discriminators that disentangle the UC feature from the location feature."""

import torch
from torch import Tensor, nn

from models.uc.network import LOCATIONS
from training.uc import losses

HIDDEN_WIDTH = 64
LEARNING_RATE = 3e-3
STEPS = 5
"""The discriminators take so many steps for each of the network's, so that they keep up with it."""

Game = tuple[nn.Module, Tensor, Tensor]
"""A game is a discriminator, the features that it reads, and the labels that it looks for in them."""


class Discriminators(nn.Module):
    """One discriminator reads location from the UC feature, and the other UC from the location feature.

    They have their own optimiser. Their input is standardised, or the network would fool them by merely
    shrinking what it should remove.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        self.location_discriminator = _discriminator(width, len(LOCATIONS)).to(device)
        self.uc_discriminator = _discriminator(width, 2).to(device)
        self.optimizer = torch.optim.Adam(self.parameters(), LEARNING_RATE, fused=True)

    def forward(self, uc_features: Tensor, location_features: Tensor, uc: Tensor, location: Tensor) -> Tensor:
        """Train the discriminators on a batch, and return the network's adversarial loss against them."""
        games: list[Game] = [
            (self.location_discriminator, uc_features.float(), location),
            (self.uc_discriminator, location_features.float(), uc),
        ]
        # Mixed precision would need a gradient scaler, and would cache weights that change at every step.
        with torch.autocast(uc_features.device.type, enabled=False):
            for _ in range(STEPS):
                self.optimizer.zero_grad()
                torch.autograd.backward([losses.discriminative_loss(*game) for game in games])
                self.optimizer.step()
            return torch.stack([losses.adversarial_loss(*game) for game in games]).sum()


def _discriminator(width: int, classes: int) -> nn.Module:
    standardise = nn.BatchNorm1d(width, affine=False, track_running_stats=False)
    return nn.Sequential(
        standardise, nn.Linear(width, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, classes)
    )
