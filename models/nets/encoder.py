"""This module has the encoder, which turns pictures into feature maps, and the ways to pool those."""

from collections.abc import Sequence

import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional

from models.card import Architecture, check_installed
from models.nets import backbones
from models.nets.inference import ConvertibleNetwork, Extract, for_inference
from models.runtime import Runtime

COLOUR_FEATURES = 12
IMAGENET = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD


class Encoder(ConvertibleNetwork):
    """An encoder is a timm network that is either trained with its heads or frozen at public weights."""

    converted: Extract | None = None
    """The converted network is held as a function, so that a frozen one stays out of the saved weights."""
    fine_tunes_in_bfloat16 = False

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        normalisation = (architecture.backbone and architecture.backbone.normalisation) or IMAGENET
        self.normalisation = nn.Buffer(torch.tensor(normalisation).view(2, 3, 1, 1), persistent=False)
        self.frozen_backbone = architecture.backbone if architecture.frozen else None
        if self.frozen_backbone:
            check_installed([self.frozen_backbone])
            widths = backbones.public_block_widths(self.frozen_backbone, architecture.input_size)
        else:
            self.trained = backbones.create_network(
                architecture.encoder, architecture.input_size, **architecture.options
            )
            widths = backbones.block_widths(self.trained)
        self.widths = [widths[block] for block in architecture.blocks]
        if architecture.colour_features:
            self.widths.append(COLOUR_FEATURES)
        self.width = sum(self.widths)

    def start_training(self, runtime: Runtime) -> None:
        """Load the public weights that are to be fine-tuned, if the architecture names any."""
        architecture = self.architecture
        if architecture.backbone and not architecture.frozen:
            weights = backbones.public_weights(architecture.backbone, architecture.input_size)
            self.trained.load_state_dict(weights)
            self.fine_tunes_in_bfloat16 = runtime.is_cpu_bfloat16

    def convert_for_inference(self, runtime: Runtime) -> None:
        if self.frozen_backbone:
            self.converted = self._extractor(runtime.device, runtime.precision)
        else:
            extractor = backbones.FeatureExtractor(self.trained, self.architecture.blocks)
            self.converted = for_inference(extractor, runtime.device, runtime.precision).forward

    def forward(self, pictures: Tensor) -> list[Tensor]:
        """Return a feature map for each chosen block. `pictures` is batch x RGB x rows x columns, 0 to 1."""
        mean, deviation = self.normalisation.to(pictures.device)
        normalised = ((pictures - mean) / deviation).contiguous(memory_format=torch.channels_last)
        extract = self.converted or self._extractor(pictures.device, torch.float32)
        if self.training and self.fine_tunes_in_bfloat16:
            # Nearly all the work of fine-tuning is here, and the heads' coordinates need more than bfloat16.
            with torch.autocast(pictures.device.type, torch.bfloat16):
                feature_maps = [each.float() for each in extract(normalised)]
        else:
            feature_maps = extract(normalised)
        if self.architecture.colour_features:
            return [*feature_maps, colour_features(pictures, like=feature_maps[-1])]
        return feature_maps

    def _extractor(self, device: torch.device, precision: torch.dtype) -> Extract:
        """Return the shared frozen backbone for a device and precision, or else the trained one as it is."""
        blocks = self.architecture.blocks
        if self.frozen_backbone:
            size = self.architecture.input_size
            return backbones.frozen_extractor(self.frozen_backbone, size, blocks, device, precision).forward
        return backbones.FeatureExtractor(self.trained, blocks).forward


def colour_features(pictures: Tensor, like: Tensor) -> Tensor:
    """Give each patch its mean colour, its spread, and how it stands out from the picture's middle."""
    red, green, blue = (functional.avg_pool2d(pictures, 2) + 0.03).log().unbind(1)
    colour = torch.stack([green, green - red, blue - green], dim=1)
    mean = coarsen(colour, like)
    spread = (coarsen(colour.square(), like) - mean.square()).clamp(min=0).sqrt()
    rows, columns = mean.shape[-2:]
    middle = mean[..., rows // 4 : rows - rows // 4, columns // 4 : columns - columns // 4].flatten(2)
    relative = [mean - middle.quantile(share, dim=2)[..., None, None] for share in (0.2, 0.5)]
    return torch.cat([mean, spread, *relative], dim=1)


def fuse(feature_maps: Sequence[Tensor]) -> Tensor:
    """Concatenate feature maps at the resolution of the last, which is the coarsest."""
    return torch.cat([coarsen(each, like=feature_maps[-1]) for each in feature_maps], dim=1)


def coarsen(planes: Tensor, like: Tensor) -> Tensor:
    """Average `planes` down to the rows and columns of `like`."""
    rows, columns = like.shape[-2:]
    if planes.shape[-2:] == (rows, columns):
        return planes
    return functional.adaptive_avg_pool2d(planes, (rows, columns))


def tissue_mean(feature_map: Tensor, tissue: Tensor) -> Tensor:
    """Average a feature map over the tissue, weighting each patch by its share of tissue."""
    share = coarsen(tissue, like=feature_map)
    return (feature_map * share).sum(dim=(-2, -1)) / share.sum(dim=(-2, -1)).clamp(min=1e-6)
