"""Random changes that another hand, scope, light source or recorder could have made."""

import math
from io import BytesIO

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import gaussian_blur, pil_to_tensor, to_pil_image

from training.recipe import Augmentation

# The most that brightness, contrast, saturation, hue (in turns), gamma and white balance change.
COLOUR_RANGES = {"colour": (0.15, 0.15, 0.15, 0.015, 0, 0), "device": (0.3, 0.25, 0.45, 0.025, 0.3, 0.1)}


def augment(pictures: Tensor, planes: Tensor, level: Augmentation, upright: bool) -> tuple[Tensor, Tensor]:
    """Alter a batch. `planes` are masks, which move with their pictures. `upright` allows only mirroring."""
    if level == "none":
        return pictures, planes
    moved = torch.stack([_move(layers, level, upright) for layers in torch.cat([pictures, planes], dim=1)])
    pictures, planes = moved[:, :3], moved[:, 3:]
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
    """Each change is relative: zero leaves the pictures as they are."""
    brightness, contrast, saturation, hue, gamma, gains = changes
    pictures = pictures ** gamma.exp() * (1 + brightness) * (1 + gains)
    grey = pictures.mean(dim=1, keepdim=True)
    chroma, angle = pictures - grey, 2 * math.pi * hue
    turned = chroma * angle.cos() + (chroma.roll(1, 1) - chroma.roll(-1, 1)) * angle.sin() / math.sqrt(3)
    level = grey.mean(dim=(2, 3), keepdim=True)
    return (level + (1 + contrast) * (grey - level + (1 + saturation) * turned)).clamp(0, 1)


def _uniform(like: Tensor, limit: float, channels: int = 1) -> Tensor:
    return (limit * (2 * torch.rand(len(like), channels, 1, 1) - 1)).to(like.device)


def _move(layers: Tensor, level: Augmentation, upright: bool) -> Tensor:
    """By whole pixels, since interpolation would blur the fine texture that shows disease."""
    turns, mirror, down, right = torch.rand(4).tolist()
    rows, columns = layers.shape[1:]
    if not upright:
        layers = layers.rot90(int(4 * turns) if rows == columns else 2 * int(2 * turns), (1, 2))
    if level == "rotation":
        return layers
    down, right = round((down - 0.5) * rows / 8), round((right - 0.5) * columns / 8)
    return functional.pad(
        layers.flip(2) if mirror < 0.5 else layers, (right, -right, down, -down), "replicate"
    )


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
    to_pil_image((255 * picture).round().byte().cpu()).save(
        jpeg := BytesIO(), "JPEG", quality=int(60 + 40 * quality)
    )
    compressed: Tensor = pil_to_tensor(Image.open(jpeg))
    return compressed.to(picture.device) / 255
