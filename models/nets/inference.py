"""This module converts a trained network so that it gives the same answers with less work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils._pytree import tree_leaves, tree_map_only

from models.runtime import Runtime

Extract = Callable[[Tensor], list[Tensor]]
"""Such a function turns normalised pictures into feature maps."""

IN_ORDER = nn.Sequential, ResNet, BasicBlock, Bottleneck
"""In these modules, each batch norm takes the output of the convolution that is declared before it."""


class ConvertibleNetwork(nn.Module, ABC):
    """A convertible network knows which of its layers are heavy, and may run in 16 bits."""

    @abstractmethod
    def convert_for_inference(self, runtime: Runtime) -> None:
        """Speed up the network's own heavy layers. It can then no longer be trained or saved."""


class Autocast(nn.Module):
    """This wrapper runs a network's convolutions and matrix products in 16 bits.

    It returns float32, so that coordinates and probabilities are never computed in 16 bits.
    """

    def __init__(self, network: nn.Module, device: torch.device, precision: torch.dtype) -> None:
        super().__init__()
        self.network = network
        self.device_type = device.type
        self.precision = precision
        _cast_weights(network, precision)

    def forward(self, *inputs: Any) -> Any:
        # The weights are cast already, and a CUDA graph must not depend on autocast's cache.
        with torch.autocast(self.device_type, self.precision, cache_enabled=False):
            outputs = tree_map_only(Tensor, Tensor.float, self.network(*inputs))
        # A graph cannot hold a check that waits for the GPU, so it makes its own after each replay.
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self.precision == torch.float16 and not is_capturing:
            check_finite(tree_leaves(outputs))
        return outputs


class FullPrecision(nn.Module):
    """This wrapper keeps a sensitive part of a network in float32, where the rest runs in 16 bits."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, features: Tensor) -> Any:
        with torch.autocast(features.device.type, enabled=False):
            return self.part(features.float())


def for_inference(network: nn.Module, device: torch.device, precision: torch.dtype) -> nn.Module:
    """Return a network with folded batch norms, channels last and the given precision.

    `network` is changed in place, and must be in evaluation mode.
    """
    _fold_batch_norms(network)
    network.to(device).to(memory_format=torch.channels_last)
    return network if precision == torch.float32 else Autocast(network, device, precision)


def check_finite(outputs: Iterable[Tensor]) -> None:
    """Raise an error after an overflow, because a score that is not a number would read as "normal"."""
    if not torch.stack([each.sum() for each in outputs]).isfinite().all():
        raise FloatingPointError("the network's values are too large for float16")


def _fold_batch_norms(network: nn.Module) -> None:
    for parent in [each for each in network.modules() if isinstance(each, IN_ORDER)]:
        for (name, layer), (next_name, next_layer) in pairwise(list(parent.named_children())):
            # Subclasses do more, such as an activation, which folding would lose.
            if type(layer) is nn.Conv2d and type(next_layer) is nn.BatchNorm2d:
                parent.set_submodule(name, fuse_conv_bn_eval(layer, next_layer))
                parent.set_submodule(next_name, nn.Identity())


def _cast_weights(module: nn.Module, precision: torch.dtype) -> None:
    """Cast the weights of convolutions and linear layers once, or autocast would do so in every pass."""
    if isinstance(module, nn.Conv2d | nn.Linear):
        module.to(precision)
    elif not isinstance(module, FullPrecision):
        for child in module.children():
            _cast_weights(child, precision)
