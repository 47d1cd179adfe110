"""This module builds timm's networks, and loads their public weights."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import timm
import torch
from timm.models import ConvNeXt, VisionTransformer
from torch import Tensor, nn

from models.backbone_files import verified_path
from models.card import Backbone
from models.nets.inference import FullPrecision, for_inference
from models.view import Shape


class FeatureExtractor(nn.Module):
    """A feature extractor runs a timm network as far as the chosen blocks, and returns their feature maps."""

    def __init__(self, network: Any, blocks: Sequence[int]) -> None:
        super().__init__()
        self.network = network
        self.blocks = list(blocks)

    def forward(self, pictures: Tensor) -> list[Tensor]:
        feature_maps: list[Tensor] = self.network.forward_intermediates(
            pictures, indices=self.blocks, norm=True, stop_early=True, intermediates_only=True
        )
        return feature_maps


def is_published(name: str) -> bool:
    """Tell whether timm publishes weights under this architecture and tag."""
    return "." in name and bool(timm.is_model_pretrained(name))


def create_network(name: str, size: Shape, **options: Any) -> Any:
    """Build a timm network without its classifier."""
    if not is_published(name):  # The tag of a site's own weights means nothing to timm.
        name = name.partition(".")[0]
    if name.startswith("vit") or getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        # timm then resamples the position embedding once, as it loads the weights.
        options["img_size"] = size
    return timm.create_model(name, num_classes=0, **options).to(memory_format=torch.channels_last)


def public_network(backbone: Backbone, size: Shape) -> Any:
    """Build a timm network with its public weights, from the installed file."""
    weights = {"file": str(verified_path(backbone))}
    return create_network(backbone.name, size, pretrained=True, pretrained_cfg_overlay=weights)


@lru_cache(maxsize=1)
def public_weights(backbone: Backbone, size: Shape) -> Any:
    """Return the weights from which fine-tuning starts. Most networks of a recipe share them."""
    return public_network(backbone, size).state_dict()


def block_widths(network: Any) -> list[int]:
    """Return the number of channels in each block's feature map."""
    return [block["num_chs"] for block in network.feature_info]


@cache
def public_block_widths(backbone: Backbone, size: Shape) -> list[int]:
    """Return a backbone's block widths without reading its weights."""
    with torch.device("meta"):
        return block_widths(create_network(backbone.name, size))


@lru_cache(maxsize=8)  # That is enough for every encoder of a bundle in training.
def frozen_extractor(
    backbone: Backbone, size: Shape, blocks: tuple[int, ...], device: torch.device, precision: torch.dtype
) -> nn.Module:
    """Return a frozen backbone that is ready for inference. Encoders that ask for the same one share it."""
    network = public_network(backbone, size).eval()
    last = len(block_widths(network)) - 1
    if 0 <= min(blocks) <= max(blocks) < last:  # A negative index would mean another block after pruning.
        network.prune_intermediate_layers(list(blocks), prune_head=False)
    if precision != torch.float32 and isinstance(network, ConvNeXt | VisionTransformer):
        # Their linear layers do nearly all the work, but their convolutions cause much of the error.
        for name, layer in list(network.named_modules()):
            if isinstance(layer, nn.Conv2d):
                network.set_submodule(name, FullPrecision(layer))
    return for_inference(FeatureExtractor(network, blocks), device, precision).requires_grad_(False)
