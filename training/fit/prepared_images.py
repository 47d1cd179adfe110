"""This module prepares each training image once, as serving would, and makes batches of them."""

import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from models.findings import Pixels
from models.nets.encoder import Encoder, coarsen, fuse, tissue_mean
from models.preprocessing import pictures_of, sharpness_of
from models.runtime import Runtime
from models.view import View
from training.data.augment import augment
from training.data.manifest import Sample
from training.data.occlusion import occluded
from training.fit.task import chunks
from training.recipe import Augmentation, NetworkRecipe

PIXELS_AT_ONCE = 100_000
"""Small pictures are encoded together until they make a batch that is worth its overhead."""

PreparedImage = tuple[View, Pixels | None]
"""A prepared image is a view, and the plane of numbered lesions that goes with it."""


class PreparedImages:
    """Prepared images lie in a scratch file, so that a data set need not fit in memory.

    A row is an index into the samples.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        prepare: Callable[[Sample], PreparedImage | None],
        recipe: NetworkRecipe,
        upright: bool,
        scratch: Path,
        runtime: Runtime,
    ) -> None:
        self.runtime = runtime
        self.recipe = recipe
        self.upright = upright
        self.sharpness: dict[int, float] = {}
        self._encoded: dict[tuple[int, int], tuple[list[Tensor], Tensor]] = {}
        self._pooled: dict[int, Tensor] = {}
        with tempfile.TemporaryFile(dir=scratch) as file:
            self._layers = np.memmap(file, np.uint8, "w+", shape=(len(samples), *recipe.input_size, 5))
        for row, sample in enumerate(tqdm(samples, "Preparing images", disable=None, leave=False)):
            if prepared := prepare(sample):
                view, lesions = prepared
                picture = pictures_of([view], runtime)
                pixels = (255 * picture[0].permute(1, 2, 0)).round().byte().cpu().numpy()
                self._layers[row] = np.dstack(
                    [pixels, view.tissue, 0 * view.tissue if lesions is None else lesions]
                )
                self.sharpness[row] = float(sharpness_of([view], picture, runtime))

    def usable(self, rows: Iterable[int]) -> list[int]:
        """Return the rows whose images could be prepared."""
        return [row for row in rows if row in self.sharpness]

    def pictures(self, rows: Sequence[int], level: Augmentation) -> tuple[Tensor, Tensor]:
        """Return augmented pictures, and two planes for each: tissue and numbered lesions."""
        layers = [self._layers[row] for row in rows]
        if self.recipe.occlusion and level != "none":
            layers = [occluded(each) for each in layers]
        # They are stacked on the device, so that the CPU copies their bytes only once.
        return augment(torch.stack([self.runtime.tensor(each) for each in layers]), level, self.upright)

    def feature_maps(
        self, encoder: Encoder, rows: Sequence[int], level: Augmentation
    ) -> tuple[list[Tensor], Tensor]:
        """Return the feature maps of augmented pictures, and two planes for each: tissue and lesion.

        A frozen encoder reads each augmented copy only once.
        """
        if not self.recipe.frozen:
            pictures, planes = self.pictures(rows, level)
            return encoder(pictures), planes.clamp(max=1)
        copies = torch.randint(1 if level == "none" else self.recipe.copies, [len(rows)]).tolist()
        entries = [self._copy(encoder, row, copy) for row, copy in zip(rows, copies, strict=True)]
        maps_by_image, planes_by_image = zip(*entries, strict=True)

        def batch(halves: Sequence[Tensor]) -> Tensor:
            return self.runtime.tensor(torch.cat(list(halves)).numpy()).float()

        return [batch(block) for block in zip(*maps_by_image, strict=True)], batch(planes_by_image)

    def pooled(self, encoder: Encoder, rows: Sequence[int]) -> Tensor:
        """Return a frozen encoder's mean features, as rows x copies x features.

        The first copy is unaltered.
        """
        copies = self.recipe.copies
        new = [row for row in rows if row not in self._pooled]
        batches = list(chunks(new, max(PIXELS_AT_ONCE // (copies * math.prod(self.recipe.input_size)), 1)))
        for batch in tqdm(batches, "Encoding", disable=None, leave=False):
            feature_maps, planes = self._encode(encoder, product(batch, range(copies)))
            self._pooled.update(
                zip(batch, tissue_mean(fuse(feature_maps), planes[:, :1]).cpu().split(copies), strict=True)
            )
        return torch.stack([self._pooled[row] for row in rows])

    def _copy(self, encoder: Encoder, row: int, copy: int) -> tuple[list[Tensor], Tensor]:
        if (row, copy) not in self._encoded:
            feature_maps, planes = self._encode(encoder, [(row, copy)])
            self._encoded[row, copy] = (
                [feature_map.half().cpu() for feature_map in feature_maps],
                coarsen(planes, feature_maps[0]).half().cpu(),
            )
        return self._encoded[row, copy]

    def _encode(self, encoder: Encoder, copies: Iterable[tuple[int, int]]) -> tuple[list[Tensor], Tensor]:
        """Encode augmented copies.

        Each depends on its row and number alone, so a resumed run sees the same.
        """
        altered = []
        with (
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            torch.autocast(self.runtime.device.type, enabled=False),
        ):
            for row, copy in copies:
                torch.default_generator.manual_seed(1000 * row + copy)
                altered.append(self.pictures([row], self.recipe.augmentation if copy else "none"))
            pictures, planes = map(torch.cat, zip(*altered, strict=True))
            return encoder(pictures), planes.clamp(max=1)
