"""This module tells white-light, green-filter and iodine pictures apart by their colours.

Many cameras balance a green filter back to a pale pink, so the same colours mean white light on one
colposcope and the filter on another. A picture is therefore compared with the others of its case.
"""

from typing import Self

import cv2
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from models.card import WEIGHTS_FILE
from models.findings import Pixels, Stain
from models.nets.inference import ConvertibleNetwork
from models.plugins import reference_folder
from models.runtime import Runtime

NAME = "stain"
"""The classifier's weights have this prefix in a bundle."""
CLASSES: tuple[Stain, ...] = ("acetic", "green filter", "iodine")
"""Colour cannot tell saline from acetic acid, so the first stands for both."""
PERCENTILES = [10, 25, 50, 75, 90]
FEATURES = 5 * len(PERCENTILES)


def colour_percentiles(pixels: Pixels) -> list[float]:
    """Describe some RGB pixels by L, a, b, and the log ratios of green to red and of blue to green."""
    rgb = pixels.reshape(-1, 3).astype(np.float32)
    lab = cv2.cvtColor(rgb[None] / 255, cv2.COLOR_RGB2Lab)[0]
    ratios = np.diff(np.log(rgb + 8), axis=1)
    # Sorting is several times faster than np.percentile, and gives the same values.
    ranks = np.multiply(PERCENTILES, (len(rgb) - 1) / 100)
    percentiles = [np.interp(ranks, np.arange(len(rgb)), np.sort(each)) for each in (*lab.T, *ratios.T)]
    return list(np.concatenate(percentiles).round(3).tolist())


class StainClassifier(ConvertibleNetwork):
    """A stain classifier has two logistic regressions: for a picture alone, and for one in its case."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(FEATURES))
        self.scale = nn.Buffer(torch.ones(FEATURES))
        self.alone = nn.Linear(FEATURES, len(CLASSES))
        self.in_case = nn.Linear(3 * FEATURES, len(CLASSES))

    @classmethod
    def reference(cls) -> Self:
        """Load the reference bundle's classifier, from which a site's own starts."""
        weights = load_file(reference_folder("colposcopy") / WEIGHTS_FILE)
        classifier = cls()
        classifier.load_state_dict({name: weights[f"{NAME}.{name}"] for name in classifier.state_dict()})
        return classifier

    def convert_for_inference(self, runtime: Runtime) -> None:
        self.cpu()  # It is tiny, and decides for each picture before a batch goes to the device.

    def standardised(self, colours: list[list[float]]) -> Tensor:
        return (torch.tensor(colours, device=self.mean.device) - self.mean) / self.scale

    def with_context(self, own: Tensor) -> Tensor:
        """Add each picture's distance from the case's median, and from its surest white-light pictures."""
        logits = self.alone(own)
        weights = (logits[:, 0] - logits[:, 1:].amax(dim=1)).softmax(dim=0)
        return torch.cat([own, own - own.quantile(0.5, dim=0), own - weights @ own], dim=1)

    @torch.no_grad()
    def forward(self, colours: list[list[float]]) -> Tensor:
        """Give the probability of each class, for each picture of one case."""
        own = self.standardised(colours)
        logits: Tensor = self.alone(own) if len(own) == 1 else self.in_case(self.with_context(own))
        return logits.softmax(dim=1)
