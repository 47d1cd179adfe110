"""ConvNeXt's 7 x 7 convolution of each channel by itself, in half the time that torch takes on a CPU."""

from typing import Any

import halide as hl
import torch
from torch import Tensor

from models.kernels import Kernel, zeros_around

SIDE, CHANNELS = 7, 8


def convolve_depthwise(cells: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Channels come last, in the weight too."""
    return _convolve(cells, weight, bias, into=torch.empty(cells.shape))


@Kernel
def _convolve(cells: Any, weight: Any, bias: Any) -> Any:
    channel, x, y, picture, lane, run = (hl.Var() for _ in range(6))
    padded, sums, result = (hl.Func() for _ in range(3))
    place, tap = (channel, x, y, picture), hl.RDom([(0, SIDE), (0, SIDE)])

    padded[place] = zeros_around(cells)[place]
    sums[place] = bias[channel]
    sums[place] += (
        padded[channel, x + tap.x - SIDE // 2, y + tap.y - SIDE // 2, picture] * weight[channel, tap.x, tap.y]
    )
    result[place] = sums[place]

    result.split(channel, channel, lane, CHANNELS, hl.TailStrategy.RoundUp).vectorize(lane)
    result.split(x, run, x, SIDE, hl.TailStrategy.GuardWithIf).reorder(lane, x, run, y, channel).unroll(x)
    sums.compute_at(result, run).bound_extent(x, SIDE).vectorize(channel).unroll(x)
    sums.update().reorder(channel, x, tap.x, tap.y).vectorize(channel).unroll(x).unroll(tap.x)
    padded.compute_at(result, channel).vectorize(channel)
    return result.parallel(channel)
