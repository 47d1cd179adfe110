"""What pipelines take and give. Positions are fractions of the picture, so they hold at any size."""

from dataclasses import dataclass, field
from io import BytesIO
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict

Pixels = NDArray[np.uint8]
"""Rows x columns x RGB."""
Mask = NDArray[np.bool_]

Measure = Literal["uc_probability", "acetowhite_share"]
RegionKind = Literal["uc_evidence", "acetowhite"]

WORKING_SIZE = 480
"""No model needs a shorter side than this, so decoders may reduce a picture down to it."""


@dataclass(frozen=True)
class Picture:
    pixels: Pixels
    caption: str = ""
    """What the device or the examiner wrote about it, with the most specific line first."""


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def in_pixels(self, rows: int, columns: int) -> tuple[int, int, int, int]:
        """Left, top, right and bottom, at least one pixel apart."""
        left, top = min(round(self.left * columns), columns - 1), min(round(self.top * rows), rows - 1)
        return left, top, max(round(self.right * columns), left + 1), max(round(self.bottom * rows), top + 1)


class Region(BaseModel):
    """An outlined area, kept as the model's score map so that its edge is smooth at any size."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    kind: RegionKind
    box: Box
    scores_png: bytes

    @classmethod
    def from_scores(cls, kind: RegionKind, box: Box, scores: NDArray[np.float32]) -> Self:
        """`scores` covers `box` and runs from 0 to 1; the region is where it reaches one half."""
        png = BytesIO()
        Image.fromarray((scores * 255).round().astype(np.uint8)).save(png, "PNG", compress_level=1)
        return cls(kind=kind, box=box, scores_png=png.getvalue())

    def within(self, view: Box) -> Self:
        """The same region on the picture cut down to `view`, which must hold its box."""
        origin, size = np.tile(view[:2], 2), np.tile(np.subtract(view[2:], view[:2]), 2)
        return self.model_copy(update={"box": Box(*((self.box - origin) / size))})

    def mask(self, rows: int, columns: int) -> Mask:
        left, top, right, bottom = self.box.in_pixels(rows, columns)
        scores = Image.open(BytesIO(self.scores_png))
        mask = np.zeros((rows, columns), bool)
        mask[top:bottom, left:right] = (
            np.asarray(scores.resize((right - left, bottom - top), Image.Resampling.BILINEAR)) >= 128
        )
        return mask


class Finding(BaseModel):
    """A model's answer for one picture."""

    model_config = ConfigDict(frozen=True)

    statement: str
    positive: bool
    field_of_view: Box
    measure: Measure
    value: float
    region: Region | None = None


class NotAssessed(BaseModel):
    model_config = ConfigDict(frozen=True)

    reason: str


Outcome = Finding | NotAssessed


@dataclass(frozen=True)
class Summary:
    """A pipeline's answer for a whole study."""

    statement: str
    not_assessed: dict[str, str] = field(default_factory=dict)
    """Each question that was left open, and why."""
