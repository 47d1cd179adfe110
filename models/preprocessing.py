"""This module turns views into a network's input, by tensor operations that run on any device.

Training and serving both use it. Its filters are those of OpenCV, on which stored bundles were trained.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn import functional

from models.runtime import Runtime
from models.view import Shape, View

FINE_SIGMA = 1.5
COARSE_SIGMA = 5
EDGE = np.ones((21, 21), np.uint8)
"""The field's own edge is sharp however blurred the picture is, so sharpness leaves this much of it out."""


class Filter(NamedTuple):
    """A filter says, for each row of its output, which rows of the input it adds up with which weights."""

    indices: Tensor
    weights: Tensor

    def apply(self, values: Tensor) -> Tensor:
        """Filter the first axis of a tensor."""
        rows = values.flatten(1).contiguous()
        sums = functional.embedding_bag(self.indices, rows, mode="sum", per_sample_weights=self.weights)
        return sums.view(-1, *values.shape[1:])


def pictures_of(views: Sequence[View], runtime: Runtime) -> Tensor:
    """Cut, scale and pad some views as an encoder's input: batch x RGB x rows x columns, from 0 to 1."""
    pictures = torch.zeros(len(views), *views[0].tissue.shape, 3, device=runtime.device)
    for picture, view in zip(pictures, views, strict=True):
        part = runtime.tensor(view.crop(view.source).copy())
        picture[view.window] = scaled(part, view.size).round()
        if view.fill is not None:
            torch.where(
                runtime.tensor(view.tissue[..., None]), picture, runtime.tensor(view.fill), out=picture
            )
    return pictures.div_(255).permute(0, 3, 1, 2)


def tissue_of(views: Sequence[View], runtime: Runtime) -> Tensor:
    """Stack the tissue masks of some views as batch x 1 x rows x columns."""
    return runtime.tensor(np.stack([view.tissue for view in views]))[:, None].float()


def sharpness_of(views: Sequence[View], pictures: Tensor, runtime: Runtime) -> Tensor:
    """Return each picture's fine detail as a share of its coarse detail, whatever its exposure."""
    inside = runtime.tensor(
        np.dstack([cv2.erode(view.tissue.view(np.uint8), EDGE) for view in views])
    ).float()
    green = pictures[:, 1].permute(1, 2, 0) * 255
    soft = _blurred(green, FINE_SIGMA)
    softer = _blurred(green, COARSE_SIGMA)
    fine = ((green - soft).square() * inside).sum(dim=(0, 1))
    coarse = ((soft - softer).square() * inside).sum(dim=(0, 1))
    return (fine / (coarse + inside.sum(dim=(0, 1)) + 1)).sqrt()


def scaled(pixels: Tensor, shape: Shape) -> Tensor:
    """Scale rows x columns x channels as `view.resize` does: by averaging areas, or linearly to enlarge.

    torch's own `interpolate` has neither filter exactly, and so would move every bundle's thresholds.
    """
    by_area = len(pixels) >= shape[0]
    down = _box_filter(pixels.shape[0], shape[0], by_area, pixels.device)
    across = _box_filter(pixels.shape[1], shape[1], by_area, pixels.device)
    return _filtered(pixels.float(), down, across)


def _blurred(planes: Tensor, sigma: float) -> Tensor:
    down, across = (_gaussian_filter(length, sigma, planes.device) for length in planes.shape[:2])
    return _filtered(planes, down, across)


def _filtered(planes: Tensor, down: Filter, across: Filter) -> Tensor:
    """Filter rows x columns x channels. The rows move last, since torch transposes a matrix fastest."""
    rows_last = down.apply(planes).flatten(1).T.contiguous().view(*planes.shape[1:], -1)
    return across.apply(rows_last).permute(2, 0, 1)


@lru_cache(maxsize=512)
def _box_filter(length: int, scaled_length: int, by_area: bool, device: torch.device) -> Filter:
    """Weight each pixel by its overlap with a box. A box of one pixel's width interpolates linearly."""
    step = length / scaled_length
    width = step if by_area else 1
    starts = (np.arange(scaled_length)[:, None] + 0.5) * step - width / 2
    indices = np.floor(starts).astype(np.int64) + np.arange(math.ceil(width) + 1)
    overlaps = np.minimum(indices + 1, starts + width) - np.maximum(indices, starts)
    weights = (overlaps.clip(min=0) / width).astype(np.float32)
    return Filter(
        torch.tensor(indices.clip(0, length - 1), device=device), torch.tensor(weights, device=device)
    )


@lru_cache(maxsize=32)
def _gaussian_filter(length: int, sigma: float, device: torch.device) -> Filter:
    radius = round(4 * sigma)
    kernel = cv2.getGaussianKernel(2 * radius + 1, sigma, cv2.CV_32F)
    indices = sliding_window_view(np.pad(np.arange(length), radius, "reflect"), len(kernel)).copy()
    weights = np.tile(kernel.T, (length, 1))
    return Filter(torch.tensor(indices, device=device), torch.tensor(weights, device=device))
