"""This module has the canvas for generated pictures.

They exercise the software, and resemble tissue only roughly.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from models.findings import Mask, Pixels

Plane = NDArray[np.floating]


@dataclass(frozen=True)
class Generated:
    """A generated picture comes with the truth about it."""

    pixels: Pixels
    labels: dict[str, Any]
    """The labels are columns of the manifest."""
    lesions: list[tuple[str, Mask]] | None = None
    cervix: Mask | None = None


class Canvas:
    """A canvas is an RGB picture that is built up from layers of colour, shading and noise."""

    def __init__(self, rng: np.random.Generator, rows: int, columns: int, colour: ArrayLike) -> None:
        self.rng = rng
        self.shape = (rows, columns)
        self.rgb: Plane = np.full((rows, columns, 3), np.asarray(colour) + rng.normal(0, 5, 3), np.float32)
        y, x = np.mgrid[:rows, :columns].astype(np.float32)
        # Both coordinates are in picture heights, from the centre.
        self.x = (x - columns / 2) / rows
        self.y = y / rows - 0.5

    def noise(self, cells: float) -> Plane:
        """Return smooth noise of about unit spread, with `cells` bumps from top to bottom."""
        rows, columns = self.shape
        grid = self.rng.standard_normal((round(cells) + 1, round(cells * columns / rows) + 1), np.float32)
        return np.asarray(cv2.resize(grid, (columns, rows), interpolation=cv2.INTER_CUBIC), np.float32)

    def distance(self, x: float, y: float, stretch: float = 1) -> Plane:
        """Return each pixel's distance from a point, in picture heights."""
        return np.asarray(np.hypot((self.x - x) / stretch, self.y - y), np.float32)

    def paint(self, colour: tuple[int, int, int], opacity: Plane) -> None:
        """Blend a colour into the picture, by each pixel's opacity."""
        self.rgb += np.clip(opacity, 0, 1)[..., None] * (np.array(colour, np.float32) - self.rgb)

    def shade(self, light: Plane) -> None:
        self.rgb *= light[..., None]

    def glint(self, where: Plane) -> None:
        """Add reflections of the lamp on wet tissue."""
        self.paint((255, 255, 255), (self.noise(90) + 0.9 * self.noise(7) + where - 3.7) * 3)

    def pixels(self) -> Pixels:
        """Return the finished picture, with a camera's grain."""
        grain = 1.5 * self.rng.standard_normal(self.rgb.shape, np.float32)
        return np.clip(self.rgb + grain, 0, 255).astype(np.uint8)
