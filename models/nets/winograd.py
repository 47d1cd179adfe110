"""A 3 x 3 convolution with a quarter of the multiplications.

It is F(4 x 4, 3 x 3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from models.kernels import VECTOR, Kernel, hl
from models.nets.products import Product

TILE, REACH = 4, 6
POINTS = torch.tensor([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2], dtype=torch.float64)
"""And infinity. These lose less to rounding than the usual whole numbers."""
TILES_AT_ONCE = 192
"""Enough for efficient products, and few enough to stay in the processor's cache."""


def _values(terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at the points."""
    return torch.cat([POINTS[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])


OF_INPUT, OF_KERNEL, OF_OUTPUT = _values(REACH).inverse().T, _values(3).float(), _values(TILE).T


class Winograd(nn.Module):
    def __init__(self, convolution: nn.Conv2d, precision: torch.dtype) -> None:
        super().__init__()
        weight, bias = convolution.weight.detach(), convolution.bias
        spectra = torch.einsum("ay,bx,oiyx->aboi", OF_KERNEL, OF_KERNEL, weight).flatten(0, 1).contiguous()
        self.multiply: Callable[[Tensor], Tensor] = (
            Product(spectra) if precision == torch.int16 else partial(torch.matmul, other=spectra.mT)
        )
        self.bias = torch.zeros(len(weight)) if bias is None else bias.detach().clone()

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        """Narrow layers gain nothing."""
        form = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
        plain = form == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layer.padding_mode == "zeros"
        return plain and Product.suits(layer.weight[..., 0, 0]) and layer.in_channels >= 64

    def forward(self, grid: Tensor) -> Tensor:
        size, inputs, rows, columns = grid.shape
        cells, across = grid.movedim(1, -1).contiguous(), -(-columns // TILE)
        result = torch.empty(size, rows, columns, len(self.bias))
        down = max(TILES_AT_ONCE // max(size * across, 1), 1)
        for top in range(0, rows, down * TILE):
            band = result[:, top : top + down * TILE]
            tiles = size, -(-band.shape[1] // TILE), across
            spectra = _spectra(cells, top, into=torch.empty(REACH, REACH, *tiles, inputs))
            products = self.multiply(spectra.flatten(2, 4).flatten(0, 1))
            _cells(products.view(REACH, REACH, *tiles, len(self.bias)), self.bias, into=band)
        return result.movedim(-1, 1)


@Kernel
def _spectra(cells: Any, top: Any) -> Any:
    channel, x, y, across, down, picture, lane = (hl.Var() for _ in range(7))
    tile, halfway, spectra = (hl.Func() for _ in range(3))
    place = across, down, picture
    bounds = [(hl.Expr(), hl.Expr()), (0, cells.dim(1).extent()), (0, cells.dim(2).extent())]
    padded = hl.BoundaryConditions.constant_exterior(cells, 0, bounds)

    tile[channel, x, y, *place] = padded[channel, TILE * across + x - 1, top + TILE * down + y - 1, picture]
    halfway[channel, x, y, *place] = _mixed(OF_INPUT, x, lambda each: tile[channel, each, y, *place])
    spectra[channel, *place, x, y] = _mixed(OF_INPUT, y, lambda each: halfway[channel, x, each, *place])

    spectra.bound(x, 0, REACH).bound(y, 0, REACH)
    spectra.split(channel, channel, lane, VECTOR, hl.TailStrategy.RoundUp).vectorize(lane)
    spectra.reorder(lane, y, x, channel, *place).unroll(y).parallel(down)
    tile.compute_at(spectra, channel).vectorize(channel)
    halfway.compute_at(spectra, channel).vectorize(channel).unroll(x)
    return spectra


@Kernel
def _cells(products: Any, bias: Any) -> Any:
    channel, x, y, across, down, picture, lane = (hl.Var() for _ in range(7))
    halfway, tile, cells = (hl.Func() for _ in range(3))
    place = across, down, picture

    halfway[channel, x, y, *place] = _mixed(OF_OUTPUT, x, lambda each: products[channel, *place, each, y])
    tile[channel, x, y, *place] = _mixed(OF_OUTPUT, y, lambda each: halfway[channel, x, each, *place])
    cells[channel, x, y, picture] = (
        tile[channel, x % TILE, y % TILE, x // TILE, y // TILE, picture] + bias[channel]
    )

    cells.output_buffer().dim(1).set_min(0).dim(2).set_min(0)
    cells.split(channel, channel, lane, VECTOR, hl.TailStrategy.RoundUp).vectorize(lane)
    cells.tile(x, y, across, down, x, y, TILE, TILE, hl.TailStrategy.GuardWithIf)
    cells.reorder(lane, x, y, channel, *place).parallel(down)
    halfway.compute_at(cells, channel).bound(x, 0, TILE).vectorize(channel).unroll(x)
    tile.compute_at(cells, channel).bound(x, 0, TILE).bound(y, 0, TILE).vectorize(channel).unroll(y)
    return cells


def _mixed(transform: Tensor, row: Any, term: Callable[[int], Any]) -> Any:
    """A row of the transform times the terms. Unrolling picks the row, and its zeros cost nothing."""
    sums = [
        sum(term(index) * hl.f32(weight) for index, weight in enumerate(weights) if abs(weight) > 1e-9)
        for weights in transform.tolist()
    ]
    return hl.mux(row, sums)
