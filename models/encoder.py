"""The timm network that turns pictures into grids of features."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.card import Architecture, Backbone, BundleError, check_installed, file_sha256
from models.view import Shape, View

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class Encoder(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        if architecture.frozen and architecture.backbone:
            check_installed([architecture.backbone])
            network = _shared(architecture.backbone, architecture.input_size)
        else:
            network = self.trained = _create(
                architecture.encoder, architecture.input_size, **architecture.options
            )
        # A bound method, so that a frozen network stays out of this module's parameters, state and mode.
        self._grids = network.forward_intermediates
        self.widths: list[int] = [network.feature_info[block]["num_chs"] for block in architecture.blocks]
        self.width = sum(self.widths)

    def start_from_backbone(self) -> None:
        architecture = self.architecture
        if architecture.backbone and not architecture.frozen:
            self.trained.load_state_dict(_public(architecture.backbone, architecture.input_size).state_dict())

    def forward(self, pictures: Tensor) -> list[Tensor]:
        """From pictures x RGB x rows x columns, in 0 to 1, to a grid for each of the chosen blocks."""
        normalised = (pictures - IMAGENET_MEAN.to(pictures.device)) / IMAGENET_STD.to(pictures.device)
        grids: list[Tensor] = self._grids(
            normalised.contiguous(memory_format=torch.channels_last),
            indices=list(self.architecture.blocks),
            norm=True,
            stop_early=True,
            intermediates_only=True,
        )
        return grids


def as_tensors(views: Sequence[View]) -> tuple[Tensor, Tensor]:
    """Pictures, and where they show tissue."""
    pixels = torch.from_numpy(np.stack([view.pixels for view in views])).to(DEVICE)
    tissue = torch.from_numpy(np.stack([view.tissue for view in views])).to(DEVICE)
    return pixels.permute(0, 3, 1, 2) / 255, tissue[:, None].float()


def fuse(grids: Sequence[Tensor]) -> Tensor:
    """All features on the coarsest grid."""
    return torch.cat([coarsen(grid, like=grids[-1]) for grid in grids], dim=1)


def coarsen(planes: Tensor, like: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(planes, (like.shape[-2], like.shape[-1]))


def tissue_mean(grid: Tensor, tissue: Tensor) -> Tensor:
    share = coarsen(tissue, like=grid)
    return (grid * share).sum(dim=(-2, -1)) / share.sum(dim=(-2, -1)).clamp(min=1e-6)


def _create(name: str, size: Shape, **options: Any) -> Any:
    if name.startswith("vit"):  # Its position embedding depends on the size.
        options["img_size"] = size
    return timm.create_model(name, num_classes=0, **options).to(memory_format=torch.channels_last)


def _public(backbone: Backbone, size: Shape) -> Any:
    check_installed([backbone])
    if file_sha256(backbone.path) != backbone.sha256:
        name = backbone.name
        raise BundleError(f"The backbone {name} is damaged. Run `scopenode models install {name}`.")
    return _create(backbone.name, size, pretrained=True, pretrained_cfg_overlay={"file": str(backbone.path)})


@cache
def _shared(backbone: Backbone, size: Shape) -> Any:
    return _public(backbone, size).eval().requires_grad_(False).to(DEVICE)
