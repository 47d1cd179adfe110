"""The frozen public network that light heads read."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import timm
import torch
from safetensors.torch import load_file
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from models.card import Architecture, BundleError, check_installed, file_sha256
from models.findings import Pixels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Encoder(nn.Module):
    """Square pictures to a grid of patch features, from several depths of a vision transformer."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        backbone = architecture.backbone
        check_installed(backbone)
        if file_sha256(backbone.path) != backbone.sha256:
            raise BundleError(f"The backbone {backbone.name} is damaged. Run `scopenode models install`.")
        with torch.device("meta"):  # Skips a random initialisation that is overwritten at once.
            self.network = cast(VisionTransformer, timm.create_model(backbone.name, num_classes=0))
        self.network.load_state_dict(load_file(backbone.path), assign=True)
        self.network.set_input_size((architecture.input_size, architecture.input_size))
        self.input_size, self.blocks = architecture.input_size, list(architecture.blocks)
        self.width = self.network.embed_dim * len(self.blocks)
        config = timm.get_pretrained_cfg(backbone.name).to_dict()  # type: ignore[union-attr]
        self.mean = nn.Buffer(255 * torch.tensor(config["mean"]).view(3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(config["std"]).view(3, 1, 1))
        self.eval().requires_grad_(False).to(DEVICE)

    def forward(self, pictures: Sequence[Pixels]) -> Tensor:
        """Returns pictures x features x rows x columns."""
        batch = torch.from_numpy(np.stack(pictures)).to(DEVICE).permute(0, 3, 1, 2)
        grids = self.network.forward_intermediates(
            (batch - self.mean) / self.std, self.blocks, norm=True, stop_early=True, intermediates_only=True
        )
        return torch.cat(cast(list[Tensor], grids), dim=1)
