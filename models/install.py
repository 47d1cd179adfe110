"""This module downloads public backbones. Nothing else in ScopeNode downloads anything."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

from models.backbone_files import is_intact
from models.card import Backbone, BundleError, backbone_cache, file_sha256
lazy from models.nets.added_backbones import add_backbone

HUB_WEIGHTS = "model.safetensors"
MAX_TIMEOUT_SECONDS = 86400

# A site behind a slow mirror may set a huge number to mean "never", which overflows in the hub's HTTP client.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)


def install(backbone: Backbone) -> None:
    """Put the backbone in the user's cache, unless it lies there intact."""
    if is_intact(backbone):
        return
    if not backbone.revision:
        raise BundleError(f"{backbone.name} came from a file. Install that again, with --as {backbone.name}.")
    repository = backbone.repository or f"timm/{backbone.name}"
    with _scratch() as folder:
        with _downloading(repository, f"run this command elsewhere and copy its file to {backbone.path}"):
            file = Path(
                hf_hub_download(repository, HUB_WEIGHTS, revision=backbone.revision, local_dir=folder)
            )
        if file_sha256(file) != backbone.sha256:
            raise BundleError(f"The download of {repository} has the wrong checksum. Run this command again.")
        file.replace(backbone.path)


def install_from_hub(repository: str) -> Backbone:
    """Download a repository's timm weights, and pin them to their present revision and checksum."""
    with _scratch() as folder:
        with _downloading(repository, f"fetch its {HUB_WEIGHTS} elsewhere and install that with --as"):
            url = hf_hub_url(repository, HUB_WEIGHTS)
            revision = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash or "main"
            config, file = (
                Path(hf_hub_download(repository, name, revision=revision, local_dir=folder))
                for name in ("config.json", HUB_WEIGHTS)
            )
        owner, _, name = repository.partition("/")
        try:
            described = json.loads(config.read_bytes())
            weights = described["pretrained_cfg"]
            tag = re.sub(r"\W", "-", repository)
            backbone = Backbone(
                name=name if owner == "timm" else f"{described['architecture']}.{tag}",
                revision=revision,
                sha256=file_sha256(file),
                licence=weights.get("license") or f"See {repository} on huggingface.co",
                repository=repository,
                normalisation=(weights["mean"], weights["std"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise BundleError(
                f"{repository} holds no timm model. If its weights fit one, install their file with --as."
            ) from error
        return add_backbone(backbone, file)


@contextmanager
def _scratch() -> Iterator[str]:
    """Make a temporary folder in the cache, from which a file can be moved into place."""
    backbone_cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=backbone_cache()) as folder:
        yield folder


@contextmanager
def _downloading(repository: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise BundleError(
            f"Cannot download {repository} from huggingface.co ({type(error).__name__}). "
            f"Check the network, or {remedy}."
        ) from error
