"""This module adds timm backbones of a site's own choice to the user's cache."""

import re
from pathlib import Path

import timm
import torch
from safetensors import SafetensorError

from models.card import BACKBONES, Backbone, BundleError, backbone_cache, copy_checked, file_sha256
from models.nets.backbones import create_network

TRIAL_SIZE = 224, 224


def add_file(file: Path, name: str) -> Backbone:
    """Add a safetensors file under a name that joins a timm architecture and a tag."""
    if not re.fullmatch(r"\w+\.[\w-]{1,60}", name, re.ASCII):
        raise BundleError("Name a backbone by its timm architecture and a tag, such as resnet50.our-scopes.")
    if file.suffix != ".safetensors" or not file.is_file():  # timm would unpickle any other kind.
        raise BundleError(f"{file} is no .safetensors file.")
    licence = "That of the file from which the site installed it"
    return add_backbone(Backbone(name=name, revision="", sha256=file_sha256(file), licence=licence), file)


def add_backbone(backbone: Backbone, file: Path) -> Backbone:
    """Check that a file fills the backbone's network, and keep both. A name never changes its weights."""
    known = BACKBONES.get(backbone.name)
    if known and known.sha256 != backbone.sha256:
        raise BundleError(f"{backbone.name} already names other weights. Install the file under another tag.")
    _check_fit(backbone.name, file)
    backbone_cache().mkdir(parents=True, exist_ok=True)
    copy_checked(file, backbone.path, backbone.sha256)
    if not known:
        BACKBONES.add(backbone)
    return known or backbone


def _check_fit(name: str, file: Path) -> None:
    """Load the file twice: timm skips some weights that a file lacks, and those then differ."""
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise BundleError(f"timm has no architecture {architecture}. `timm.list_models()` lists them.")
    try:
        first, second = (
            create_network(name, TRIAL_SIZE, pretrained=True, pretrained_cfg_overlay={"file": str(file)})
            for _ in range(2)
        )
    except (KeyError, RuntimeError, ValueError, SafetensorError) as error:
        raise BundleError(f"{file.name} does not hold the weights of a {architecture}.") from error
    if not all(map(torch.equal, first.parameters(), second.parameters(), strict=True)):
        raise BundleError(f"{file.name} does not hold the weights of a {architecture}.")
    if not hasattr(first, "forward_intermediates"):
        raise BundleError(f"timm gives no feature maps of a {architecture}. Choose another backbone.")
