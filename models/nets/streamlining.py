"""Rewrites a trained convolutional network so that it gives the same answers with less work."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from models.nets.products import Product, linear_layer
from models.nets.winograd import Winograd

RESNETS = "timm.models.resnet"


class Streamlinable(nn.Module, ABC):
    @abstractmethod
    def streamline(self, precision: torch.dtype) -> None:
        """Speed up its own heavy layers. It can then no longer be trained or saved."""


class Unfolded(nn.Module):
    """A convolution as one matrix product, with a row for each place of the kernel."""

    def __init__(self, convolution: nn.Conv2d, precision: torch.dtype) -> None:
        super().__init__()
        weight = convolution.weight.detach().movedim(1, -1).flatten(1)
        self.multiply = linear_layer(weight, convolution.bias, precision)
        self.axes = list(zip((1, 2), convolution.kernel_size, convolution.stride, strict=True))
        above, beside = cast(tuple[int, int], convolution.padding)
        self.padding = 0, 0, beside, beside, above, above

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        """Elsewhere the rows would overlap so much that copying them costs more than it gains."""
        plain = (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
        return plain and max(layer.kernel_size) < 2 * min(layer.stride) and not isinstance(layer.padding, str)

    def forward(self, grid: Tensor) -> Tensor:
        cells = grid.movedim(1, -1)
        if any(self.padding):
            cells = functional.pad(cells, self.padding)
        for axis in self.axes:
            cells = cells.unfold(*axis)
        return self.multiply(cells.movedim(3, -1).flatten(3).contiguous()).movedim(-1, 1)


class HalfPrecision(nn.Module):
    """Takes and gives fp32, so that coordinates and probabilities are never worked out in 16 bits."""

    def __init__(self, inner: nn.Module, precision: torch.dtype) -> None:
        super().__init__()
        self.inner, self.precision = inner, precision
        for layer in inner.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(precision)

    def forward(self, *inputs: Any) -> Any:
        with torch.autocast(next(self.parameters()).device.type, self.precision):
            return _widened(self.inner(*inputs))


def streamlined(network: nn.Module, precision: torch.dtype) -> nn.Module:
    """For inference only. `network` is used up."""
    for parent in list(network.modules()):
        # Only in these does the order of layers say which feeds which.
        if isinstance(parent, nn.Sequential) or type(parent).__module__ == RESNETS:
            for (name, layer), (next_name, next_layer) in pairwise(list(parent.named_children())):
                if type(layer) is nn.Conv2d and type(next_layer) is nn.BatchNorm2d:
                    parent.set_submodule(name, fuse_conv_bn_eval(layer, next_layer))
                    parent.set_submodule(next_name, nn.Identity())
    network.to(memory_format=torch.channels_last)
    if precision in (torch.float16, torch.bfloat16):
        return HalfPrecision(network, precision)
    families = {type(each).__module__ for each in network.modules()} - {RESNETS}
    if any(family.startswith("timm.models") for family in families):
        return network  # Some of these read their layers' weights, so the layers must stay.
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Linear and precision == torch.int16 and Product.suits(layer.weight):
            network.set_submodule(name, Product(layer.weight, layer.bias))
        for faster in Winograd, Unfolded:
            if type(layer) is nn.Conv2d and layer.weight.is_cpu and faster.suits(layer):
                network.set_submodule(name, faster(layer, precision))
    return network


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        widened = value.float()
        if value.dtype == torch.float16 and not widened.sum().isfinite():  # Or it would read as "normal".
            raise FloatingPointError("the network's values are too large for fp16")
        return widened
    if isinstance(value, dict):
        return {key: _widened(each) for key, each in value.items()}
    return type(value)(map(_widened, value))
