"""A verification is what a clinician decided, entered and drew when signing a report."""

from datetime import datetime
from typing import Annotated, Literal

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, ConfigDict, Field

from models.findings import BiopsySite, Box, Finding, Outcome, Region

Decision = Literal["accepted", "amended", "rejected"]
Share = Annotated[float, Field(ge=0, le=1)]
Point = tuple[Share, Share]
"""A point is given as shares of the picture's width and height."""

DRAWN = "drawn"
"""This is the kind of every region and biopsy site that a clinician drew."""
WHOLE_PICTURE = Box(0, 0, 1, 1)
RASTER_SIZE = 1024
SITE_RADIUS = 0.04


class Stroke(BaseModel):
    """A stroke is a closed line, which adds its inside to an outline or takes it away."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    points: list[Point] = Field(min_length=3, max_length=5000)
    erases: bool = False


class Drawing(BaseModel):
    """A drawing replaces the model's outline or biopsy sites in one image. What is null stays the model's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    position: int
    """This is the image's place in capture order, from 1."""
    outline: list[Stroke] | None = Field(None, max_length=200)
    sites: list[Point] | None = Field(None, max_length=12)

    def region(self) -> Region | None:
        """Return the area that the strokes leave, or None if that is empty."""
        mask = Image.new("L", (RASTER_SIZE, RASTER_SIZE))
        for stroke in self.outline or ():
            corners = [(x * RASTER_SIZE, y * RASTER_SIZE) for x, y in stroke.points]
            ImageDraw.Draw(mask).polygon(corners, 0 if stroke.erases else 1)
        if not mask.getbbox():
            return None
        return Region.from_scores(DRAWN, WHOLE_PICTURE, np.asarray(mask, np.float32))

    def biopsy_sites(self) -> tuple[BiopsySite, ...]:
        return tuple(_drawn_site(x, y, rank) for rank, (x, y) in enumerate(self.sites or (), 1))


class Verification(BaseModel):
    """A verification holds the clinician's part of a signed report."""

    model_config = ConfigDict(frozen=True)

    decision: Decision
    name: str
    """The report is signed with this name."""
    signed_at: datetime
    shown_version: int
    """The clinician was looking at this version of the report."""
    entries: dict[str, int | str] = {}
    """These are the values of the pipeline's report form."""
    comment: str = ""
    drawings: list[Drawing] = []

    def drawing_of(self, position: int) -> Drawing | None:
        return next((each for each in self.drawings if each.position == position), None)

    def endorsed(self, position: int, outcome: Outcome) -> Finding | None:
        """Return what the signed report shows on one image: the model's finding, as the clinician left it."""
        finding = outcome if isinstance(outcome, Finding) and self.decision != "rejected" else None
        drawing = self.drawing_of(position)
        if drawing is None:
            return finding.with_changes(statement=f"Model: {finding.statement}") if finding else None
        region = finding.region if finding else None
        sites = finding.sites if finding else ()
        if drawing.outline is not None:
            region = drawing.region()
        if drawing.sites is not None:
            sites = drawing.biopsy_sites()
        is_marked = bool(region or sites)
        if not (is_marked or finding):
            return None
        return Finding(
            statement="Marked by the clinician" if is_marked else "The clinician removed the model's marks",
            positive=is_marked,
            field_of_view=WHOLE_PICTURE,
            traits=finding.traits if finding else {},
            region=region,
            sites=sites,
        )


def _drawn_site(x: float, y: float, rank: int) -> BiopsySite:
    return BiopsySite(
        kind=DRAWN,
        box=Box(x, y, x, y),
        x=x,
        y=y,
        radius=SITE_RADIUS,
        confidence=1,
        os=None,
        clock=None,
        rank=rank,
    )
