"""This module has the served part of Harada et al.'s network."""

from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor, nn

from models.card import Architecture
from models.findings import Location
from models.nets.calibration import Calibration
from models.nets.encoder import Encoder, fuse, tissue_mean
from models.uc.examination import TEMPERATURE, Grader

LOCATIONS: tuple[Location, ...] = get_args(Location)


class UcNetwork(nn.Module):
    """The UC network has an encoder, a UC branch, a location branch and their classifiers.

    Branches work patch by patch and classifiers are linear, so an image's logit is the mean of its patches'
    logits, and those show where its evidence lies. With width 0 the branches pass features on.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.encoder = Encoder(architecture)
        self.width = architecture.width or self.encoder.width
        self.uc_branch = _branch(self.encoder.width, architecture.width)
        self.location_branch = _branch(self.encoder.width, architecture.width)
        self.uc_classifier = nn.Linear(self.width, 1)
        self.location_classifier = nn.Linear(self.width, len(LOCATIONS))
        # The Mayo head is ordinal: the grade is the number of cut points that one severity score exceeds.
        self.severity = nn.Linear(self.width, 1)
        self.cut_points = nn.Parameter(torch.tensor([-1.0, 0.0, 1.0]))

        self.calibration = Calibration()
        self.examination_calibration = Calibration(slope=1 / TEMPERATURE)
        self.indeterminate_from = nn.Buffer(torch.tensor(0.5))
        self.indeterminate_to = nn.Buffer(torch.tensor(0.5))
        self.prevalence = nn.Buffer(torch.tensor(0.5))
        self.persistence = nn.Buffer(torch.tensor(0.0))

    @property
    def indeterminate_range(self) -> Tensor:
        """Return the probabilities between which a picture gets no call."""
        return torch.stack([self.indeterminate_from, self.indeterminate_to])

    def grader(self) -> Grader:
        """Return a grader of examinations that has this network's calibration."""
        calibration = self.examination_calibration
        values = calibration.slope, calibration.intercept, self.prevalence, self.indeterminate_to
        return Grader(*map(float, values))

    def forward(self, feature_maps: Sequence[Tensor], tissue: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each image's UC feature, its location feature, and the UC feature of each patch."""
        common = fuse(feature_maps)
        patches = self.uc_branch(common)
        return tissue_mean(patches, tissue), tissue_mean(self.location_branch(common), tissue), patches


def _branch(inputs: int, width: int) -> nn.Module:
    if not width:
        return nn.Identity()
    return nn.Sequential(
        nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 1)
    )
