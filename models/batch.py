"""This module holds a batch's tensors on the device, from its pixels to the copy of its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from models.nets.encoder import Encoder, coarsen, fuse
from models.preprocessing import pictures_of, tissue_of
from models.runtime import Runtime
from models.view import MaskedPicture, View

Outputs = dict[str, NDArray[np.float32]]
"""These are one picture's values by name, once they have come back from the device."""


class Inputs(NamedTuple):
    """The inputs are a batch's pictures and tissue masks, at the size of some encoder."""

    views: list[View]
    pictures: Tensor
    tissue: Tensor


@dataclass(frozen=True)
class Features:
    """The features are an encoder's feature maps, with the tissue masks that go with them."""

    maps: list[Tensor]
    tissue: Tensor

    @cached_property
    def fused(self) -> Tensor:
        return fuse(self.maps)

    @cached_property
    def tissue_share(self) -> Tensor:
        """Return the share of tissue in each patch of the fused map."""
        return coarsen(self.tissue, like=self.maps[-1])


class Batch:
    """A batch computes the views and features of its pictures once, however many networks read them.

    Networks leave their outputs with `keep`, and `fetch` copies them back together, since each copy makes
    the CPU wait for a GPU.
    """

    def __init__(self, pictures: Sequence[MaskedPicture], runtime: Runtime) -> None:
        self.pictures = pictures
        self.runtime = runtime
        self._inputs: dict[object, Inputs] = {}
        self._frozen_features: dict[object, Features] = {}
        self._kept: list[tuple[str, Sequence[int], Tensor]] = []

    def inputs(self, encoder: Encoder) -> Inputs:
        """Return every picture, cut and scaled for an encoder."""
        architecture = encoder.architecture
        key = architecture.input_size, architecture.keep_aspect
        if key not in self._inputs:
            views = [picture.view(architecture) for picture in self.pictures]
            self._inputs[key] = Inputs(
                views, pictures_of(views, self.runtime), tissue_of(views, self.runtime)
            )
        return self._inputs[key]

    def encode(self, encoder: Encoder, rows: Sequence[int] | None = None) -> Features:
        """Return the features of the pictures at `rows`, which ascend, or of all."""
        _, pictures, tissue = self.inputs(encoder)
        is_whole = rows is None or len(rows) == len(self.pictures)
        chosen = slice(None) if is_whole else self.runtime.tensor(np.array(rows))
        network = encoder.architecture
        if not network.frozen:
            return Features(encoder(pictures[chosen]), tissue[chosen])
        key = (
            network.encoder,
            network.blocks,
            network.input_size,
            network.keep_aspect,
            network.colour_features,
        )
        if key not in self._frozen_features:
            self._frozen_features[key] = Features(encoder(pictures), tissue)
        features = self._frozen_features[key]
        return features if is_whole else Features([each[chosen] for each in features.maps], tissue[chosen])

    def keep(self, rows: Sequence[int] | None = None, **outputs: Tensor) -> None:
        """Note some outputs, each with one entry for each picture at `rows`, or for all."""
        rows = range(len(self.pictures)) if rows is None else rows
        self._kept += [(name, rows, values.float()) for name, values in outputs.items()]

    def fetch(self) -> list[Outputs]:
        """Return each picture's outputs, in one copy from the device."""
        fetched: list[Outputs] = [{} for _ in self.pictures]
        arrays = self.runtime.arrays([values for _, _, values in self._kept])
        for (name, rows, _), array in zip(self._kept, arrays, strict=True):
            for row, values in zip(rows, array, strict=True):
                fetched[row][name] = values
        return fetched
