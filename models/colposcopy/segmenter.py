"""This module has the networks that score each pixel as lesion or not."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.card import Architecture
from models.nets.encoder import Encoder, fuse
from models.nets.inference import ConvertibleNetwork, for_inference
from models.runtime import Runtime

NO_MIN_PEAK = -100.0


class Segmenter(ConvertibleNetwork):
    """A segmenter outlines lesions.

    It is Yuan et al.'s U-Net or, on a frozen encoder, a head that is small enough for a hundred cases.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.encoder = Encoder(architecture)
        widths = self.encoder.widths
        width = architecture.width
        self.decoder: nn.Module = (
            PatchDecoder(widths, width, architecture.colour_features)
            if architecture.frozen
            else UNetDecoder(widths, width)
        )
        self.threshold = nn.Buffer(torch.tensor(0.5))
        # A picture is outlined only if its highest logit reaches this.
        self.min_peak = nn.Buffer(torch.tensor(NO_MIN_PEAK))

    def convert_for_inference(self, runtime: Runtime) -> None:
        if isinstance(self.decoder, UNetDecoder):
            self.decoder.stages = nn.ModuleList(
                for_inference(stage, runtime.device, runtime.precision) for stage in self.decoder.stages
            )

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        """Return logits at the finest resolution that the decoder has."""
        logits: Tensor = self.decoder(feature_maps)
        return logits


class UNetDecoder(nn.Module):
    """A U-Net decoder upsamples from the coarsest feature map to the finest.

    At each level it joins the encoder's feature map, and halves its width.
    """

    def __init__(self, widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        below = widths[-1]
        for level, skip in enumerate(reversed(widths[:-1])):
            inner = max(width >> level, 16)
            self.stages.append(nn.Sequential(_convolution(below + skip, inner), _convolution(inner, inner)))
            below = inner
        self.score = nn.Conv2d(below, 1, 1)

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        features = feature_maps[-1]
        for stage, skip in zip(self.stages, reversed(feature_maps[:-1]), strict=True):
            features = stage(
                torch.cat([functional.interpolate(features, skip.shape[-2:], mode="bilinear"), skip], 1)
            )
        logits: Tensor = self.score(features)
        return logits


class PatchDecoder(nn.Module):
    """A patch decoder scores each patch from its features, its neighbours' and the whole picture's."""

    def __init__(self, widths: Sequence[int], width: int, colour_features: bool) -> None:
        super().__init__()
        inputs = sum(widths[:-1] if colour_features else widths)
        # The dozen colour features take a path of their own, or they would be lost among a thousand others.
        self.colour = None
        if colour_features:
            self.colour = nn.Sequential(
                nn.BatchNorm2d(widths[-1], affine=False),
                nn.Conv2d(widths[-1], width, 1),
                nn.GELU(),
                nn.Conv2d(width, width, 1),
            )
        self.patch = nn.Sequential(
            nn.BatchNorm2d(inputs, affine=False), nn.Dropout2d(0.5), nn.Conv2d(inputs, width, 1), nn.GELU()
        )
        self.picture = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width, 1))
        self.neighbourhood = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1), nn.GELU(), nn.Conv2d(width, 1, 3, padding=2, dilation=2)
        )

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        patches = (
            self.patch(fuse(feature_maps[:-1])) + self.colour(feature_maps[-1])
            if self.colour
            else self.patch(fuse(feature_maps))
        )
        logits: Tensor = self.neighbourhood(patches + self.picture(patches))
        return logits


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )
