"""This module downloads public backbones. Nothing else in ScopeNode downloads anything."""

import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from models.backbone_files import is_intact
from models.card import Backbone, BundleError, file_sha256


def install(backbone: Backbone) -> None:
    """Put the backbone in the user's cache, unless it lies there intact."""
    if is_intact(backbone):
        return
    repository = f"timm/{backbone.name}"
    backbone.path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=backbone.path.parent) as folder:
        try:
            file = Path(
                hf_hub_download(repository, "model.safetensors", revision=backbone.revision, local_dir=folder)
            )
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            raise BundleError(
                f"Cannot download {repository} from huggingface.co ({type(error).__name__}). "
                f"Check the network, or run this command elsewhere and copy its file to {backbone.path}."
            ) from error
        if file_sha256(file) != backbone.sha256:
            raise BundleError(f"The download of {repository} has the wrong checksum. Run this command again.")
        file.replace(backbone.path)
