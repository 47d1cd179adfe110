"""These types are what models take and give. Positions are fractions of the picture, and so fit any size."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict
lazy import cv2

Pixels = NDArray[np.uint8]
"""The axes are rows, columns and RGB."""
Mask = NDArray[np.bool_]

# A pipeline's spec lists the names that it uses for each of these four.
Measure = str
Trait = str
RegionKind = str
BiopsySiteKind = str

Activity = Literal["active", "none", "indeterminate"]
Extent = Literal["E1", "E2", "E3"]

Location = Literal["right colon", "left colon", "rectum"]
EXTENT_UP_TO: dict[Location, Extent] = {"right colon": "E3", "left colon": "E2", "rectum": "E1"}
"""The most proximal inflamed segment gives this Montreal extent."""
Stain = Literal["saline", "acetic", "iodine", "green filter"]
Hpv = Literal["negative", "positive"]
Cytology = Literal["NILM", "ASC-US", "LSIL", "ASC-H", "HSIL", "SCC", "AGC", "AIS"]
Zone = Literal["1", "2", "3"]

SALINE_OR_ACETIC = "saline or acetic"
"""A white-light picture gets this stain if it may precede the acetic acid."""
BY_DESCRIPTION = "code or description"
BY_COLOUR = "colour"
BY_ORDER = "colour and capture order"
BY_REVIEW = "a reviewer"

NO_MODEL = "no model installed"
NOTHING_ASSESSED = "Not assessed: no image of this study could be assessed. This does not exclude disease."

WORKING_SIZE = 480
"""Decoders may reduce a picture's shorter side down to this, unless a model needs more."""


@dataclass(frozen=True)
class Picture:
    """A picture is one decoded still or video frame."""

    pixels: Pixels
    caption: str = ""
    """The caption is what the device or the examiner wrote about it, with the most specific line first."""
    generated: bool = False
    stain: Stain | None = None
    """The stain is given if it is settled. Otherwise the caption or the colours tell it."""


class Clinical(BaseModel):
    """A model may use these clinical data. None means unknown, never normal."""

    model_config = ConfigDict(frozen=True)

    age: int | None = None
    hpv: Hpv | None = None
    cytology: Cytology | None = None
    zone: Zone | None = None

    def described(self) -> dict[str, str | None]:
        """Return each value under the name that a report gives it."""
        age = None if self.age is None else str(self.age)
        return {"age": age, "HPV": self.hpv, "cytology": self.cytology, "transformation zone": self.zone}


class Box(NamedTuple):
    """A box is a rectangle in a picture."""

    left: float
    top: float
    right: float
    bottom: float

    def in_pixels(self, rows: int, columns: int) -> tuple[int, int, int, int]:
        """Return left, top, right and bottom in pixels, with an area of at least one."""
        left = min(round(self.left * columns), columns - 1)
        top = min(round(self.top * rows), rows - 1)
        right = max(round(self.right * columns), left + 1)
        bottom = max(round(self.bottom * rows), top + 1)
        return left, top, right, bottom


class Region(BaseModel):
    """A region is an outlined area. It keeps the model's scores, so that its edge is smooth at any size."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    kind: RegionKind
    box: Box
    scores_png: bytes

    @classmethod
    def from_scores(cls, kind: RegionKind, box: Box, scores: NDArray[np.float32]) -> Self:
        """Make the region in which `scores`, which cover `box` and run from 0 to 1, reach one half."""
        png = BytesIO()
        Image.fromarray((scores * 255).round().astype(np.uint8)).save(png, "PNG", compress_level=1)
        return cls(kind=kind, box=box, scores_png=png.getvalue())

    def mask(self, rows: int, columns: int) -> Mask:
        """Return the region as a mask of the whole picture, at the given size."""
        left, top, right, bottom = self.box.in_pixels(rows, columns)
        scores = cv2.resize(np.asarray(Image.open(BytesIO(self.scores_png))), (right - left, bottom - top))
        mask = np.zeros((rows, columns), bool)
        np.greater_equal(scores, 128, out=mask[top:bottom, left:right])
        return mask


class BiopsySite(BaseModel):
    """A biopsy site is a place that a detector suggests for a biopsy."""

    model_config = ConfigDict(frozen=True)

    kind: BiopsySiteKind
    box: Box
    x: float
    y: float
    radius: float
    """The radius is a share of the picture's height."""
    confidence: float
    os: tuple[float, float] | None
    clock: int | None
    """The hour is seen from `os`, with the image's top as 12. Both are None unless the os is clear."""
    ppv: float | None = None
    """This share of such sites was right, on the bundle's held-out images."""
    rank: int = 0
    """The study's sites are ranked from 1."""

    @property
    def place(self) -> str:
        return f"at {self.clock} o'clock" if self.clock else "as marked (no hour, as the os is unclear)"


class Finding(BaseModel):
    """A finding is a model's answer for one picture."""

    model_config = ConfigDict(frozen=True)

    statement: str
    positive: bool | None
    """It is None if the model cannot tell."""
    field_of_view: Box
    measurements: dict[Measure, float] = {}
    """The last one is what the statement rests on."""
    traits: dict[Trait, str] = {}
    region: Region | None = None
    sites: tuple[BiopsySite, ...] = ()
    notes: dict[str, list[float]] = {}
    """Notes carry what the study-level step needs to know of this picture. No report shows them."""

    @property
    def value(self) -> float:
        """Return the measurement that the statement rests on."""
        return next(reversed(self.measurements.values()), 0.0)

    @property
    def severity(self) -> tuple[bool, bool, str, float]:
        """Return a key that sorts a study's findings from the least to the most affected."""
        return bool(self.sites), bool(self.positive), self.traits.get("mayo", ""), self.value

    def with_changes(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class NotAssessed(BaseModel):
    """This outcome says why a picture has no finding. It never means that the picture is normal."""

    model_config = ConfigDict(frozen=True)

    reason: str
    traits: dict[Trait, str] = {}
    notes: dict[str, list[float]] = {}
    """A picture that no network reads may still help the study-level step, by its stain and colours."""

    def with_changes(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


Outcome = Finding | NotAssessed


def declined(outcomes: Sequence[Outcome], reason: str) -> list[Outcome]:
    """Take back every finding. A picture that was not assessed keeps its own reason."""
    return [NotAssessed(reason=reason) if isinstance(each, Finding) else each for each in outcomes]


class Grade(NamedTuple):
    """A grade is the endoscopic activity of a colon, or of one of its segments."""

    activity: Activity
    mayo: int | None = None
    reason: str = ""
    """An indeterminate grade says why it is so."""


class Inflammation(NamedTuple):
    """Inflammation is graded for a whole colonoscopy, and for each segment."""

    grade: Grade
    segments: dict[Location, Grade]
    """Segments run from proximal to distal. There are none unless the bundle knows locations."""
    extent: Extent | None

    @property
    def is_active(self) -> bool | None:
        return {"active": True, "none": False}.get(self.grade.activity)

    @property
    def may_reach_further(self) -> bool:
        """Tell whether a segment above the most proximal inflamed one is indeterminate."""
        activities = [grade.activity for grade in self.segments.values()]
        return "active" in activities and "indeterminate" in activities[: activities.index("active")]


@dataclass(frozen=True)
class Summary:
    """A summary is a model's answer for a whole study."""

    statement: str
    outcomes: list[Outcome]
    """Each picture has its outcome here, in capture order, revised in the light of the others."""
    measurements: dict[Measure, float] = field(default_factory=dict)
    details: list[str] = field(default_factory=list)
    not_assessed: dict[str, str] = field(default_factory=dict)
    """Each question that was left open has its reason here."""
    inflammation: Inflammation | None = None

    def with_changes(self, **changes: Any) -> Self:
        return replace(self, **changes)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def percent(share: float) -> str:
    """Write a share as a percentage, without rounding a small chance to none or a large one to certainty."""
    return "<1%" if 0 < share < 0.01 else ">99%" if share > 0.99 else f"{share:.0%}"
