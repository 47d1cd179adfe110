"""RoIAlign for a CPU. torchvision's reads one channel at a time, and takes several times as long."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class BoxSampler(nn.Module):
    """Gives what `pooler`, a MultiScaleRoIAlign, gives for the boxes of one picture."""

    def __init__(self, pooler: Any) -> None:
        super().__init__()
        self.names, self.bins, self.samples = (
            pooler.featmap_names,
            pooler.output_size[0],
            pooler.sampling_ratio,
        )
        self.usual_side, self.usual_level = pooler.canonical_scale, pooler.canonical_level

    def forward(
        self, pyramid: Mapping[str, Tensor], boxes_of: Sequence[Tensor], shapes: Sequence[tuple[int, int]]
    ) -> Tensor:
        [boxes], [(height, _)] = boxes_of, shapes
        grids = [grid[0].movedim(0, -1) for name, grid in pyramid.items() if name in self.names]
        rows, columns = torch.tensor([grid.shape[:2] for grid in grids]).T
        levels = (height / rows).log2().round()
        side = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1).sqrt()
        level = (
            (self.usual_level + (side / self.usual_side).log2() + 1e-6).floor().clamp(levels[0], levels[-1])
        )
        place = (level - levels[0]).long()

        left, top, right, bottom = boxes.T / 2**level
        down, down_weights = self._neighbours(top, bottom, rows[place])
        across, across_weights = self._neighbours(left, right, columns[place])
        first = (rows * columns).cumsum(0) - rows * columns
        starts = first[place, None, None] + down * columns[place, None, None]
        cells = starts[:, :, None, :, None] + across[:, None, :, None, :]
        weights = down_weights[:, :, None, :, None] * across_weights[:, None, :, None, :]
        pooled = functional.embedding_bag(
            cells.flatten(3).flatten(0, 2),
            torch.cat([grid.flatten(0, 1) for grid in grids]),
            mode="sum",
            per_sample_weights=weights.flatten(3).flatten(0, 2),
        )
        return pooled.view(*cells.shape[:3], pooled.shape[1]).movedim(-1, 1)

    def _neighbours(self, start: Tensor, end: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """Along one axis, by box and bin: the cells on either side of each sample, and their weights."""
        count, last = self.bins * self.samples, size[:, None] - 1
        points = start[:, None] + (end - start).clamp(min=1)[:, None] * (torch.arange(count) + 0.5) / count
        share = (points <= last + 1) / self.samples
        points = points.minimum(last)
        before, beyond = points.long(), points.frac()
        cells = torch.stack([before, (before + 1).minimum(last)], dim=-1)
        weights = torch.stack([share * (1 - beyond), share * beyond], dim=-1)
        shape = len(start), self.bins, 2 * self.samples
        return cells.view(shape), weights.view(shape)
