"""The network that turns pictures into grids of features."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.card import Architecture, Backbone, BundleError, check_installed, file_sha256
from models.nets.backbones import FROZEN_BACKBONES
from models.nets.streamlining import Streamlinable, streamlined
from models.runtime import DEVICE, fastest_precision, to_device
from models.view import Shape, View

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406], device=DEVICE).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225], device=DEVICE).view(3, 1, 1)
COLOUR_FEATURES = 12

Reader = Callable[[Tensor, Sequence[int]], list[Tensor]]
"""From normalised pictures to the grids of some blocks."""


class TimmReader(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.widths: Sequence[int] = [block["num_chs"] for block in network.feature_info]

    def forward(self, pictures: Tensor, blocks: Sequence[int]) -> list[Tensor]:
        grids: list[Tensor] = self.network.forward_intermediates(
            pictures, indices=list(blocks), norm=True, stop_early=True, intermediates_only=True
        )
        return grids


class Encoder(Streamlinable):
    read: Reader
    """Never a module, so that a frozen network stays out of this one's parameters, state and mode."""
    read_exactly: Reader | None = None
    """The same in fp32, for a frozen backbone."""
    precision = torch.float32

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        if architecture.frozen and architecture.backbone:
            check_installed([architecture.backbone])
            self.read, widths = _shared(architecture.backbone, torch.float32)
        else:
            self.trained = _create(architecture.encoder, architecture.input_size, **architecture.options)
            reader = TimmReader(self.trained)
            self.read, widths = reader.forward, reader.widths
        self.widths = [widths[block] for block in architecture.blocks]
        self.widths += [COLOUR_FEATURES] * architecture.colour_features
        self.width = sum(self.widths)

    def start_from_backbone(self) -> None:
        architecture = self.architecture
        if architecture.backbone and not architecture.frozen:
            self.trained.load_state_dict(_public_weights(architecture.backbone, architecture.input_size))

    def streamline(self, precision: torch.dtype) -> None:
        self.precision = precision
        if self.architecture.frozen and self.architecture.backbone:
            self.read_exactly = self.read
            self.read, _ = _shared(self.architecture.backbone, precision)
        else:
            self.read = streamlined(TimmReader(self.trained), precision).forward

    def forward(self, pictures: Tensor, read: Reader | None = None) -> list[Tensor]:
        """From pictures x RGB x rows x columns, in 0 to 1, to a grid for each of the chosen blocks."""
        spec = self.architecture
        normalised = ((pictures - IMAGENET_MEAN) / IMAGENET_STD).contiguous(memory_format=torch.channels_last)
        if self.training and spec.backbone and not spec.frozen and fastest_precision() == torch.bfloat16:
            # Nearly all the work of fine-tuning is here, and the heads' coordinates need more than bf16.
            with torch.autocast("cpu", torch.bfloat16):
                grids = [grid.float() for grid in self.read(normalised, spec.blocks)]
        else:
            grids = (read or self.read)(normalised, spec.blocks)
        return [*grids, colour_features(pictures, like=grids[-1])] if spec.colour_features else grids


def colour_features(pictures: Tensor, like: Tensor) -> Tensor:
    """Give each patch its mean colour, its spread, and how it stands out from the picture's middle."""
    red, green, blue = (functional.avg_pool2d(pictures, 2) + 0.03).log().unbind(1)
    colour = torch.stack([green, green - red, blue - green], dim=1)
    mean = coarsen(colour, like)
    spread = (coarsen(colour.square(), like) - mean.square()).clamp(min=0).sqrt()
    rows, columns = mean.shape[-2:]
    middle = mean[..., rows // 4 : rows - rows // 4, columns // 4 : columns - columns // 4].flatten(2)
    relative = [mean - middle.quantile(share, dim=2)[..., None, None] for share in (0.2, 0.5)]
    return torch.cat([mean, spread, *relative], dim=1)


def pictures_of(views: Sequence[View]) -> Tensor:
    return to_device(np.stack([view.pixels for view in views])).permute(0, 3, 1, 2) / 255


def tissue_of(views: Sequence[View]) -> Tensor:
    return to_device(np.stack([view.tissue for view in views]))[:, None].float()


def fuse(grids: Sequence[Tensor]) -> Tensor:
    """All features on the coarsest grid."""
    return torch.cat([coarsen(grid, like=grids[-1]) for grid in grids], dim=1)


def coarsen(planes: Tensor, like: Tensor) -> Tensor:
    rows, columns = like.shape[-2:]
    if planes.shape[-2:] == (rows, columns):
        return planes
    return functional.adaptive_avg_pool2d(planes, (rows, columns))


def tissue_mean(grid: Tensor, tissue: Tensor) -> Tensor:
    share = coarsen(tissue, like=grid)
    return (grid * share).sum(dim=(-2, -1)) / share.sum(dim=(-2, -1)).clamp(min=1e-6)


def public_network(backbone: Backbone, size: Shape | None = None) -> Any:
    weights = {"file": str(_intact(backbone))}
    return _create(backbone.name, size, pretrained=True, pretrained_cfg_overlay=weights)


@lru_cache(maxsize=1)
def _public_weights(backbone: Backbone, size: Shape) -> Any:
    """A recipe's networks mostly start from the same."""
    return public_network(backbone, size).state_dict()


def _create(name: str, size: Shape | None, **options: Any) -> Any:
    import timm  # It takes seconds, and the reference bundles do without.

    if name.startswith("vit"):  # Its position embedding depends on the size.
        options["img_size"] = size
    return timm.create_model(name, num_classes=0, **options).to(memory_format=torch.channels_last)


def _intact(backbone: Backbone) -> Path:
    check_installed([backbone])
    if file_sha256(backbone.path) != backbone.sha256:
        name = backbone.name
        raise BundleError(f"The backbone {name} is damaged. Run `scopenode models install {name}`.")
    return backbone.path


@cache
def _shared(backbone: Backbone, precision: torch.dtype) -> tuple[Reader, Sequence[int]]:
    """A frozen backbone, and the width of each of its blocks."""
    if kind := FROZEN_BACKBONES.get(backbone.name):
        return kind(_intact(backbone), precision), kind.widths
    reader = TimmReader(public_network(backbone)).eval().to(DEVICE)
    return streamlined(reader, precision).requires_grad_(False).forward, reader.widths
