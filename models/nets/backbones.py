"""The two usual frozen backbones, run straight from their public weights.

They give timm's features, as a test checks. They spare a worker the seconds that importing timm takes,
work in place, and keep the sums between blocks in fp32 whatever the precision of the products.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import isqrt
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from models.nets.products import Product
from models.runtime import DEVICE

EPSILON = 1e-6


class FrozenBackbone(ABC):
    widths: ClassVar[Sequence[int]]

    def __init__(self, path: Path, precision: torch.dtype) -> None:
        self.precision = precision
        self._file: Any = safe_open(path, "pt")
        self._weights: dict[str, Tensor] = {}
        self._products: dict[str, Product] = {}

    @abstractmethod
    def __call__(self, pictures: Tensor, blocks: Sequence[int]) -> list[Tensor]: ...

    def weight(self, name: str, precision: torch.dtype = torch.float32) -> Tensor:
        """Read at first use, so that blocks beyond the last one asked for take no memory."""
        if name not in self._weights:
            weight = self._file.get_tensor(name).to(DEVICE, precision)
            self._weights[name] = (
                weight.to(memory_format=torch.channels_last) if weight.dim() == 4 else weight
            )
        return self._weights[name]

    def layer(self, name: str, precision: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        return self.weight(f"{name}.weight", precision), self.weight(f"{name}.bias", precision)

    def linear(self, name: str, features: Tensor, gelu: bool = False) -> Tensor:
        if self.precision == torch.int16:
            if name not in self._products:
                layer = (self._file.get_tensor(f"{name}.{part}") for part in ("weight", "bias"))
                self._products[name] = Product(*layer)
            return self._products[name].forward(features, gelu)
        result = functional.linear(features.to(self.precision), *self.layer(name, self.precision))
        return torch.ops.aten.gelu_(result) if gelu else result

    def norm(self, name: str, features: Tensor) -> Tensor:
        return functional.layer_norm(features, features.shape[-1:], *self.layer(name), EPSILON)

    def convolve(self, name: str, grid: Tensor, stride: int = 1, padding: int = 0, groups: int = 1) -> Tensor:
        """Channels come last in both grids."""
        weight, bias = self.layer(name)
        return functional.conv2d(grid.movedim(-1, 1), weight, bias, stride, padding, 1, groups).movedim(1, -1)

    def perceptron(self, name: str, features: Tensor) -> Tensor:
        return self.linear(f"{name}.fc2", self.linear(f"{name}.fc1", features, gelu=True))


class ConvNextTiny(FrozenBackbone):
    widths = (96, 192, 384, 768)
    depths = (3, 3, 9, 3)

    def __call__(self, pictures: Tensor, blocks: Sequence[int]) -> list[Tensor]:
        grids = [self.norm("stem.1", self.convolve("stem.0", pictures.movedim(1, -1), stride=4))]
        for stage in range(max(blocks) + 1):
            if stage:
                name = f"stages.{stage}.downsample"
                grids.append(self.convolve(f"{name}.1", self.norm(f"{name}.0", grids[-1]), stride=2))
            for block in range(self.depths[stage]):
                name = f"stages.{stage}.blocks.{block}"
                mixed = self.convolve(f"{name}.conv_dw", grids[-1], padding=3, groups=self.widths[stage])
                change = self.perceptron(f"{name}.mlp", self.norm(f"{name}.norm", mixed))
                grids[-1].addcmul_(change, self.weight(f"{name}.gamma"))
        return [grid.movedim(-1, 1) for stage, grid in enumerate(grids) if stage in blocks]


class DinoV2Small(FrozenBackbone):
    widths = (384,) * 12
    heads, patch = 6, 14

    def __call__(self, pictures: Tensor, blocks: Sequence[int]) -> list[Tensor]:
        patches = self.convolve("patch_embed.proj", pictures.movedim(1, -1), stride=self.patch)
        size, rows, columns, _ = patches.shape
        tokens = torch.cat([self.weight("cls_token").expand(size, -1, -1), patches.flatten(1, 2)], dim=1)
        tokens += self.positions(rows, columns)
        grids = []
        for block in range(max(blocks) + 1):
            name = f"blocks.{block}"
            change = self.attend(f"{name}.attn", self.norm(f"{name}.norm1", tokens))
            tokens.addcmul_(change, self.weight(f"{name}.ls1.gamma"))
            change = self.perceptron(f"{name}.mlp", self.norm(f"{name}.norm2", tokens))
            tokens.addcmul_(change, self.weight(f"{name}.ls2.gamma"))
            if block in blocks:
                grids.append(self.norm("norm", tokens[:, 1:]).unflatten(1, (rows, columns)).movedim(-1, 1))
        return grids

    def attend(self, name: str, tokens: Tensor) -> Tensor:
        packed = self.linear(f"{name}.qkv", tokens).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = packed.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values)
        return self.linear(f"{name}.proj", attended.transpose(1, 2).flatten(2))

    def positions(self, rows: int, columns: int) -> Tensor:
        """The class token's, then the square grid that was learnt, scaled to this one."""
        if (name := f"positions {rows} x {columns}") not in self._weights:
            learnt = self.weight("pos_embed")
            square = learnt[:, 1:].unflatten(1, (isqrt(learnt.shape[1]), -1)).movedim(-1, 1)
            scaled = functional.interpolate(square, (rows, columns), mode="bicubic", antialias=True)
            self._weights[name] = torch.cat([learnt[:, :1], scaled.flatten(2).mT], dim=1)
        return self._weights[name]


FROZEN_BACKBONES: dict[str, type[FrozenBackbone]] = {
    "convnext_tiny.fb_in22k": ConvNextTiny,
    "vit_small_patch14_dinov2.lvd142m": DinoV2Small,
}
