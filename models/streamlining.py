"""Rewrites a trained convolutional network so that it gives the same answers with less work."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

# Lavin and Gray's F(4 x 4, 3 x 3), from "Fast Algorithms for Convolutional Neural Networks".
TILE, REACH = 4, 6
OF_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
OF_KERNEL = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
OF_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]

TILES_AT_ONCE = 128
"""Enough for efficient products, and few enough to stay in the processor's cache."""


class Streamlinable(nn.Module, ABC):
    @abstractmethod
    def streamline(self, precision: torch.dtype) -> None:
        """Speed up its own heavy layers. It can then no longer be trained or saved."""


class Winograd(nn.Module):
    """A 3 x 3 convolution with a quarter of the multiplications. It needs fp32."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.bias = convolution.bias
        self.of_input, self.of_output = nn.Buffer(_both_ways(OF_INPUT)), nn.Buffer(_both_ways(OF_OUTPUT))
        kernels = convolution.weight.detach().permute(2, 3, 1, 0).flatten(0, 1)
        self.kernels = nn.Buffer(torch.tensordot(_both_ways(OF_KERNEL), kernels, 1))

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        """Narrow layers gain nothing. The widest have small grids, and kernels that would outgrow them."""
        form = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
        plain = form == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layer.padding_mode == "zeros"
        return plain and layer.in_channels >= 64 and 64 <= layer.out_channels <= 256

    def forward(self, grid: Tensor) -> Tensor:
        size, _, rows, columns = grid.shape
        _, inputs, outputs = self.kernels.shape
        padded = functional.pad(grid.movedim(1, -1), (0, 0, 1, 1 + -columns % TILE, 1, 1 + -rows % TILE))
        tiles = padded.unfold(1, REACH, TILE).unfold(2, REACH, TILE).permute(4, 5, 0, 1, 2, 3)
        down, across = tiles.shape[3:5]
        result = grid.new_empty(size, down, TILE, across, TILE, outputs)
        step = max(TILES_AT_ONCE // max(size * across, 1), 1)
        for band, place in zip(tiles.split(step, dim=3), result.split(step, dim=1), strict=True):
            spectra = (self.of_input @ band.flatten(0, 1).flatten(1)).unflatten(1, (-1, inputs))
            products = spectra @ self.kernels
            if self.bias is not None:  # The output transform weighs this point by 1 in every pixel.
                products[REACH + 1] += self.bias
            target = place.permute(2, 4, 0, 1, 3, 5)
            target.copy_((self.of_output @ products.flatten(1)).view(target.shape))
        return result.flatten(3, 4).flatten(1, 2)[:, :rows, :columns].contiguous().movedim(-1, 1)


class Pointwise(nn.Module):
    """A 1 x 1 convolution as one matrix product, which on a single core is faster than torch's own."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(convolution.weight.detach().flatten(1)), convolution.bias
        self.stride = convolution.stride

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        return (layer.kernel_size, layer.padding, layer.groups) == ((1, 1), (0, 0), 1)

    def forward(self, grid: Tensor) -> Tensor:
        cells = grid.movedim(1, -1)[:, :: self.stride[0], :: self.stride[1]].contiguous()
        return functional.linear(cells, self.weight, self.bias).movedim(-1, 1)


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
        if isinstance(parent, nn.Sequential) or type(parent).__module__ == "timm.models.resnet":
            for (name, layer), (next_name, next_layer) in pairwise(list(parent.named_children())):
                if type(layer) is nn.Conv2d and type(next_layer) is nn.BatchNorm2d:
                    parent.set_submodule(name, fuse_conv_bn_eval(layer, next_layer))
                    parent.set_submodule(next_name, nn.Identity())
    network.to(memory_format=torch.channels_last)
    if precision != torch.float32:
        return HalfPrecision(network, precision)
    for name, layer in list(network.named_modules()):
        for faster in Winograd, Pointwise:
            if type(layer) is nn.Conv2d and layer.weight.is_cpu and faster.suits(layer):
                network.set_submodule(name, faster(layer))
    return network


def _both_ways(transform: Any) -> Tensor:
    """Along rows and columns at once."""
    matrix = torch.tensor(transform, dtype=torch.float32)
    return torch.kron(matrix, matrix)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        widened = value.float()
        if value.dtype == torch.float16 and not widened.sum().isfinite():  # Or it would read as "normal".
            raise FloatingPointError("the network's values are too large for fp16")
        return widened
    if isinstance(value, dict):
        return {key: _widened(each) for key, each in value.items()}
    return type(value)(map(_widened, value))
