"""This module guards the folder in which a training run keeps its checkpoints."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dicom_node.errors import UserError
from models.card import file_sha256
from training.data.manifest import Sample


def hashes_of(samples: Sequence[Sample]) -> list[str]:
    """Return the fingerprint of each sample's picture."""
    files = {path: file_sha256(path) for path in {sample.image for sample in samples}}
    return [
        hashlib.sha256(f"{files[each.image]} {each.frame or 1}".encode()).hexdigest()[:12] for each in samples
    ]


def claim(folder: Path, settings: object, samples: Sequence[Sample], hashes: Sequence[str]) -> None:
    """Mark a folder as this run's, and refuse one that holds a run with other data or settings.

    The checkpoints of such a run may have seen this one's test images.
    """
    labels = [
        (replace(each, image=Path(), region=None), each.region and file_sha256(each.region))
        for each in samples
    ]
    identity = hashlib.sha256(repr([settings, labels, hashes]).encode()).hexdigest()
    marker = folder / "run.sha256"
    if marker.exists() and marker.read_text() != identity:
        raise UserError(
            f"{folder} holds a run with other data or settings. Remove it, or choose another --out."
        )
    folder.mkdir(parents=True, exist_ok=True)
    marker.write_text(identity)
