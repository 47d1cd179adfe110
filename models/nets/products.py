"""Matrix products in 16-bit integers, of which AVX2 multiplies twice as many at once as it does floats.

Each row of either matrix is scaled to a fixed length before it is rounded. A product of two rows is at most
that of their lengths, so no sum can overflow, and nothing needs calibrating. The error is about fp16's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.kernels import VECTOR, Kernel, hl

LARGEST = 32_000
"""A little less than 16 bits hold, since rounding can lengthen a row."""
ROWS, BLOCKS = 6, 8
"""The sums of so many rows fill the registers. So many blocks of them share a pass over the weights."""


class Product(nn.Module):
    """A linear layer, or a stack of them with a stack of rows for each. It takes and gives fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.outputs, self.inputs = weight.shape[-2:]
        stack = weight.detach().reshape(-1, self.outputs, self.inputs)
        # A row of weights may be twice as long, if each value still fits: the sums have 32 bits.
        step = torch.maximum(stack.norm(dim=-1) / 2, stack.abs().amax(dim=-1)).clamp(min=1e-30) / LARGEST
        whole = (stack / step[..., None]).round().short().view(len(stack), -1, VECTOR, self.inputs // 2, 2)
        self.pairs, self.step = whole.transpose(2, 3).flatten(3).contiguous(), step
        # A copy, since one that lies in a file may be unaligned.
        self.bias = torch.zeros(self.outputs) if bias is None else bias.detach().clone()

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return bool(hl) and weight.is_cpu and not any(size % VECTOR for size in weight.shape[-2:])

    def forward(self, features: Tensor, gelu: bool = False) -> Tensor:
        rows = features.reshape(len(self.step), -1, self.inputs)
        result = torch.empty(*rows.shape[:2], self.outputs)
        _multiply(rows, self.pairs, self.step, self.bias, int(gelu), into=result)
        return result.view(*features.shape[:-1], self.outputs)


def linear_layer(weight: Tensor, bias: Tensor | None, precision: torch.dtype) -> Callable[[Tensor], Tensor]:
    if precision == torch.int16 and Product.suits(weight):
        return Product(weight, bias)
    return partial(functional.linear, weight=weight, bias=bias)


@Kernel
def _multiply(features: Any, pairs: Any, weight_step: Any, bias: Any, gelu: Any) -> Any:
    column, row, layer, lane, run, block, band = (hl.Var() for _ in range(7))
    squares, step, whole, sums, result = (hl.Func() for _ in range(5))
    inputs, last = features.dim(0).extent() // VECTOR * VECTOR, features.dim(1).extent() - 1
    along, pair = hl.RDom([(0, inputs)]), hl.RDom([(0, 2), (0, inputs // 2)])

    squares[row, layer] += features[along.x, hl.min(row, last), layer] ** 2
    step[row, layer] = hl.sqrt(squares[row, layer]) / LARGEST + hl.f32(1e-30)
    scaled = features[column, hl.min(row, last), layer] * (1 / step[row, layer])
    whole[column, row, layer] = hl.i16(hl.i32(hl.round(scaled)))
    feature, weight = whole[2 * pair.y + pair.x, row, layer], pairs[2 * lane + pair.x, pair.y, run, layer]
    sums[lane, run, row, layer] += hl.i32(feature) * hl.i32(weight)
    total = sums[column % VECTOR, column // VECTOR, row, layer]
    value = hl.f32(total) * step[row, layer] * weight_step[column, layer] + bias[column]
    activated = value * (1 + hl.erf(value * hl.f32(0.5**0.5))) / 2
    result[column, row, layer] = hl.select(gelu == 1, activated, value)

    # The schedule. It changes the order of the work, and no result.
    pairs.dim(0).set_min(0).dim(1).set_stride(2 * VECTOR)
    result.output_buffer().dim(0).set_min(0)
    result.split(column, run, lane, VECTOR, hl.TailStrategy.RoundUp).vectorize(lane)
    result.split(row, block, row, ROWS, hl.TailStrategy.GuardWithIf)
    result.split(block, band, block, BLOCKS, hl.TailStrategy.GuardWithIf)
    result.reorder(lane, row, block, run, band, layer).fuse(band, layer, band).parallel(band)
    result.specialize(gelu == 1)
    sums.compute_at(result, block).bound_extent(row, ROWS).vectorize(lane).unroll(row)
    # The vectorised sum of a pair is one instruction.
    sums.update().reorder(pair.x, lane, row, pair.y).atomic().vectorize(pair.x).vectorize(lane).unroll(row)
    whole.compute_at(result, band).vectorize(column, VECTOR)
    step.compute_at(result, band)
    squares.update().atomic().vectorize(along.x, VECTOR)
    return result
