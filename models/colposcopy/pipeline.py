"""Outlines acetowhite areas in colposcopy stills."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from models.colposcopy.stain import looks_iodine_stained, stain_in_caption
from models.findings import Finding, NotAssessed, Picture, Region, Summary
from models.pipeline import Pipeline
from models.view import View, find_view

MIN_SHARE = 0.005
"""Smaller than this share of the view is a speck that the patch grid cannot resolve."""

OPEN_QUESTIONS = ["LSIL or worse", "Iodine-negative areas", "HSIL", "Biopsy sites"]


class AcetowhiteHead(nn.Module):
    """Scores each patch from its features, its neighbours' and the whole picture's."""

    def __init__(self, width: int, hidden: int = 64) -> None:
        super().__init__()
        self.patch = nn.Sequential(
            nn.BatchNorm2d(width, affine=False), nn.Dropout2d(0.3), nn.Conv2d(width, hidden, 1), nn.GELU()
        )
        self.picture = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(hidden, hidden, 1))
        self.neighbourhood = nn.Sequential(
            nn.Conv2d(hidden, hidden, 3, padding=1), nn.GELU(), nn.Conv2d(hidden, 1, 3, padding=2, dilation=2)
        )

    def forward(self, features: Tensor) -> Tensor:
        patches = self.patch(features)
        logits: Tensor = self.neighbourhood(patches + self.picture(patches))
        return logits


class ColposcopyPipeline(Pipeline):
    subject = "acetic-acid images of the cervix"
    head_type = AcetowhiteHead

    @staticmethod
    def prepare(picture: Picture, size: int) -> View | NotAssessed:
        stain = stain_in_caption(picture.caption)
        if stain not in (None, "acetic"):
            return NotAssessed(reason=f"no model installed for {stain} images (by the image's description)")
        view = find_view(picture.pixels, size)
        if isinstance(view, View) and looks_iodine_stained(view.pixels):
            return NotAssessed(reason="no model installed for iodine images (by the image's colour)")
        return view

    def interpret(self, view: View, logits: Tensor, tissue: Tensor) -> Finding:
        region, share = outline(view, logits, self.threshold)
        return Finding(
            statement="Acetowhite area outlined" if region else "No acetowhite area outlined",
            positive=region is not None,
            field_of_view=view.box,
            measure="acetowhite_share",
            value=share,
            region=region,
        )

    def summarise(self, findings: Sequence[Finding]) -> Summary:
        positives = sum(finding.positive for finding in findings)
        statement = f"Acetowhite areas outlined in {positives} of {len(findings)} assessed images."
        if not positives:
            statement = f"The model outlined nothing in {len(findings)} assessed images."
            statement += " This does not exclude disease."
        return Summary(statement, dict.fromkeys(OPEN_QUESTIONS, "no model installed"))


def outline(view: View, logits: Tensor, threshold: float) -> tuple[Region | None, float]:
    """The acetowhite area, if any, and its share of the field of view."""
    scores = (logits - math.log(threshold / (1 - threshold))).sigmoid().numpy()
    region = Region.from_scores("acetowhite", view.box, scores)
    rows, columns = view.tissue.shape
    left, top, right, bottom = view.box.in_pixels(rows, columns)
    share = float(region.mask(rows, columns)[top:bottom, left:right].mean())
    return (region, share) if share >= MIN_SHARE else (None, 0.0)


PIPELINE = ColposcopyPipeline
