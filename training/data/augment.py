"""This module makes the random changes that another hand, scope, light source or recorder could have made.

Random numbers are drawn on the CPU, so that a seed means the same on every device. Pixels are changed on
their own device, a batch at a time.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import gaussian_blur

from models.findings import Pixels
from training.recipe import Augmentation

# Brightness, contrast, saturation, hue (in turns), gamma and white balance change by at most this much.
COLOUR_RANGES = {"colour": (0.15, 0.15, 0.15, 0.015, 0, 0), "device": (0.3, 0.25, 0.45, 0.025, 0.3, 0.1)}


def augment(layers: Tensor, level: Augmentation, upright: bool) -> tuple[Tensor, Tensor]:
    """Return augmented pictures and masks, from bytes whose last axis holds RGB and then the masks.

    `upright` allows mirroring, but no turning.
    """
    if level != "none":
        layers = _move(layers, level, upright)
    layers = layers.movedim(-1, 1).contiguous()
    pictures = layers[:, :3].float().div_(255)
    planes = layers[:, 3:].float()
    # Sixteen bits are too few for colours, and for the coordinates of a zoom.
    with torch.autocast(layers.device.type, enabled=False):
        if level == "device":
            pictures, planes = _zoom(pictures, planes)
        if level in COLOUR_RANGES:
            *limits, balance = COLOUR_RANGES[level]
            changes = [_uniform(len(pictures), limit) for limit in limits]
            pictures = recolour(pictures, *changes, _uniform(len(pictures), balance, channels=3))
        if level == "device":
            pictures = _degrade(pictures)
    return pictures, planes


def recolour(pictures: Tensor, *changes: Tensor) -> Tensor:
    """Change brightness, contrast, saturation, hue, gamma and channel gains. Zero changes nothing.

    The changes are on the CPU, wherever the pictures are.
    """
    brightness, contrast, saturation, hue, gamma, gains = changes
    if gamma.any():
        pictures = pictures ** _beside(pictures, gamma.exp())
    # The rest is linear, so it is worked out on the three primaries, and applied as one matrix.
    primaries = torch.eye(3)[None, :, :, None] * (1 + brightness) * (1 + gains)
    grey = primaries.mean(dim=1, keepdim=True)
    chroma = primaries - grey
    angle = 2 * math.pi * hue
    turned = chroma * angle.cos() + (chroma.roll(1, 1) - chroma.roll(-1, 1)) * angle.sin() / math.sqrt(3)
    matrix = (1 + contrast) * (grey + (1 + saturation) * turned)
    grey, contrast, matrix = (_beside(pictures, each) for each in (grey, contrast, matrix))
    level = (grey * pictures.mean(dim=(2, 3))[:, None, :, None]).sum(dim=2)
    recoloured = torch.baddbmm(-contrast[..., 0] * level, matrix[..., 0], pictures.flatten(2))
    return recoloured.clamp_(0, 1).view(pictures.shape)


def _uniform(count: int, limit: float, channels: int = 1) -> Tensor:
    return limit * (2 * torch.rand(count, channels, 1, 1) - 1)


def _beside(pictures: Tensor, values: Tensor) -> Tensor:
    """Copy a few numbers to the pictures' device. A blocking copy would wait for all of a GPU's work."""
    return values.to(pictures.device, non_blocking=True)


def _move(layers: Tensor, level: Augmentation, upright: bool) -> Tensor:
    """Turn, mirror and shift by whole pixels, by reading each picture from another corner and direction.

    Interpolation would blur the fine texture that shows disease.
    """
    count, rows, columns, _ = layers.shape
    # For each number of quarter turns, these are the first pixel, the step down and the step across.
    orientations = [
        (0, columns, 1),
        (columns - 1, -1, columns),
        (rows * columns - 1, -columns, -1),
        ((rows - 1) * columns, 1, -columns),
    ]
    moves = []
    for index, (turn, mirror, down, right) in enumerate(torch.rand(count, 4).tolist()):
        turns = int(4 * turn) if rows == columns else 2 * int(2 * turn)
        first, step_down, step_across = orientations[0 if upright else turns]
        shifts = 0, 0
        if level != "rotation":
            shifts = round((down - 0.5) * rows / 8), round((right - 0.5) * columns / 8)
            if mirror < 0.5:
                first += (columns - 1) * step_across
                step_across = -step_across
        moves.append([index * rows * columns + first, step_down, step_across, *shifts])

    table = _beside(layers, torch.tensor(moves, dtype=torch.int32))  # Wider indices outweigh the pixels.
    firsts, steps_down, steps_across, *all_shifts = table.split(1, dim=1)
    source_rows, source_columns = (
        (torch.arange(size, dtype=table.dtype, device=table.device) - shift).clamp(0, size - 1)
        for size, shift in zip((rows, columns), all_shifts, strict=True)
    )
    sources = (firsts + steps_down * source_rows)[:, :, None] + (steps_across * source_columns)[:, None]
    return layers.flatten(0, 2).index_select(0, sources.flatten()).view(layers.shape)


def _zoom(pictures: Tensor, planes: Tensor) -> tuple[Tensor, Tensor]:
    scale = 0.9 + _uniform(len(pictures), 0.1)[:, 0]
    shift = (1 - scale) * _uniform(len(pictures), 1, channels=2)[..., 0]
    transform = _beside(pictures, torch.cat([scale * torch.eye(2), shift], dim=2))
    grid = functional.affine_grid(transform, list(pictures.shape), align_corners=False)
    return (
        functional.grid_sample(pictures, grid, "bicubic", "border", align_corners=False).clamp(0, 1),
        functional.grid_sample(planes, grid, "nearest", "border", align_corners=False),
    )


def _degrade(pictures: Tensor) -> Tensor:
    """Blur some pictures, and compress all as JPEG. The codec runs on the CPU's threads."""
    blurs, qualities = torch.rand(len(pictures), 2).T.tolist()
    for picture, blur in zip(pictures, blurs, strict=True):
        if blur < 0.4:
            picture.copy_(gaussian_blur(picture, [5, 5], [0.3 + 1.5 * blur] * 2))
    plain = (255 * pictures).round().byte().movedim(1, -1).contiguous().cpu().numpy()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        compressed = np.stack(list(pool.map(_compressed, plain, qualities)))
    return torch.from_numpy(compressed).to(pictures.device).movedim(-1, 1).contiguous() / 255


def _compressed(pixels: Pixels, quality: float) -> Pixels:
    """Encode and decode a picture. Unlike Pillow, OpenCV releases the GIL for both."""
    options = [cv2.IMWRITE_JPEG_QUALITY, int(60 + 40 * quality)]
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)
    decoded = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    return np.asarray(cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB))
