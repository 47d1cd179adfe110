"""This module has the two discriminators that disentangle the UC feature from the location feature."""

import torch
from torch import Tensor, nn

from models.uc.network import LOCATIONS
from training.uc import losses

HIDDEN_WIDTH = 64
LEARNING_RATE = 1e-2
WEIGHT_DECAY = 0.03
"""Without it the discriminators grow so sure that their gradient drowns that of the UC labels."""
STEPS = 2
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
        self.optimizer = torch.optim.Adam(
            self.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )

    def forward(self, uc_features: Tensor, location_features: Tensor, uc: Tensor, location: Tensor) -> Tensor:
        """Return the network's adversarial loss on a batch, and then train the discriminators on it.

        In the other order the network would fight what they had merely memorised of that batch.
        """
        games: list[Game] = [
            (self.location_discriminator, uc_features.float(), location),
            (self.uc_discriminator, location_features.float(), uc),
        ]
        # Mixed precision would need a gradient scaler, and would cache weights that change at every step.
        with torch.autocast(uc_features.device.type, enabled=False):
            adversarial = torch.stack([losses.adversarial_loss(*game) for game in games]).sum()
            for _ in range(STEPS):
                self.optimizer.zero_grad()
                torch.autograd.backward([losses.discriminative_loss(*game) for game in games])
                self.optimizer.step()
        return adversarial


def _discriminator(width: int, classes: int) -> nn.Module:
    standardise = nn.BatchNorm1d(width, affine=False, track_running_stats=False)
    return nn.Sequential(
        standardise, nn.Linear(width, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, classes)
    )
