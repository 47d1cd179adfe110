"""This module makes the random changes that another hand, scope, light source or recorder could have made."""

import math
from io import BytesIO

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import gaussian_blur, pil_to_tensor, to_pil_image

from training.recipe import Augmentation

# Brightness, contrast, saturation, hue (in turns), gamma and white balance change by at most this much.
COLOUR_RANGES = {"colour": (0.15, 0.15, 0.15, 0.015, 0, 0), "device": (0.3, 0.25, 0.45, 0.025, 0.3, 0.1)}


def augment(layers: Tensor, level: Augmentation, upright: bool) -> tuple[Tensor, Tensor]:
    """Return augmented pictures and masks, from bytes whose last axis holds RGB and then the masks.

    `upright` allows mirroring, but no turning.
    """
    if level != "none":
        layers = torch.stack([_move(each, level, upright) for each in layers])
    layers = layers.movedim(-1, 1).contiguous()
    pictures = layers[:, :3] / 255
    planes = layers[:, 3:].float()
    if level == "device":
        pictures, planes = _zoom(pictures, planes)
    if level in COLOUR_RANGES:
        *limits, balance = COLOUR_RANGES[level]
        changes = [_uniform(pictures, limit) for limit in limits]
        pictures = recolour(pictures, *changes, _uniform(pictures, balance, channels=3))
    if level == "device":
        pictures = torch.stack([_degrade(picture) for picture in pictures])
    return pictures, planes


def recolour(pictures: Tensor, *changes: Tensor) -> Tensor:
    """Change brightness, contrast, saturation, hue, gamma and channel gains. Zero changes nothing."""
    brightness, contrast, saturation, hue, gamma, gains = changes
    if gamma.any():
        pictures = pictures ** gamma.exp()
    # The rest is linear, so it is worked out on the three primaries, and applied as one matrix.
    primaries = torch.eye(3, device=pictures.device)[None, :, :, None] * (1 + brightness) * (1 + gains)
    grey = primaries.mean(dim=1, keepdim=True)
    chroma = primaries - grey
    angle = 2 * math.pi * hue
    turned = chroma * angle.cos() + (chroma.roll(1, 1) - chroma.roll(-1, 1)) * angle.sin() / math.sqrt(3)
    matrix = (1 + contrast) * (grey + (1 + saturation) * turned)
    level = (grey * pictures.mean(dim=(2, 3))[:, None, :, None]).sum(dim=2)
    with torch.autocast(pictures.device.type, enabled=False):
        recoloured = torch.baddbmm(-contrast[..., 0] * level, matrix[..., 0], pictures.flatten(2))
    return recoloured.clamp_(0, 1).view(pictures.shape)


def _uniform(like: Tensor, limit: float, channels: int = 1) -> Tensor:
    return (limit * (2 * torch.rand(len(like), channels, 1, 1) - 1)).to(like.device)


def _move(layers: Tensor, level: Augmentation, upright: bool) -> Tensor:
    """Turn, mirror and shift by whole pixels.

    Interpolation would blur the fine texture that shows disease.
    """
    turns, mirror, down, right = torch.rand(4).tolist()
    rows, columns = layers.shape[:2]
    if not upright:
        layers = layers.rot90(int(4 * turns) if rows == columns else 2 * int(2 * turns))
    if level == "rotation":
        return layers

    def shifted(size: int, share: float) -> Tensor:
        return (torch.arange(size, device=layers.device) - round((share - 0.5) * size / 8)).clamp(0, size - 1)

    across = columns - 1 - shifted(columns, right) if mirror < 0.5 else shifted(columns, right)
    return layers.index_select(0, shifted(rows, down)).index_select(1, across)


def _zoom(pictures: Tensor, planes: Tensor) -> tuple[Tensor, Tensor]:
    scale = 0.9 + _uniform(pictures, 0.1)[:, 0]
    shift = (1 - scale) * _uniform(pictures, 1, channels=2)[..., 0]
    transform = torch.cat([scale * torch.eye(2, device=pictures.device), shift], dim=2)
    grid = functional.affine_grid(transform, list(pictures.shape), align_corners=False)
    return (
        functional.grid_sample(pictures, grid, "bicubic", "border", align_corners=False).clamp(0, 1),
        functional.grid_sample(planes, grid, "nearest", "border", align_corners=False),
    )


def _degrade(picture: Tensor) -> Tensor:
    blur, quality = torch.rand(2).tolist()
    if blur < 0.4:
        picture = gaussian_blur(picture, [5, 5], [0.3 + 1.5 * blur] * 2)
    jpeg = BytesIO()
    to_pil_image((255 * picture).round().byte().cpu()).save(jpeg, "JPEG", quality=int(60 + 40 * quality))
    compressed: Tensor = pil_to_tensor(Image.open(jpeg))
    return compressed.to(picture.device) / 255
