"""Gives each colonoscopy still a probability of active ulcerative colitis."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.findings import Finding, NotAssessed, Picture, Region, Summary
from models.pipeline import Pipeline, tissue_mean
from models.view import View, find_view

# A constant, so that the shape of a border or an inset says as little as possible.
NEUTRAL_MUCOSA = np.array([170, 105, 90], np.uint8)


class UcHead(nn.Conv2d):
    """Linear in the patch features, so that an image's logit is exactly the mean of its patches' logits."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, kernel_size=1)


class UcPipeline(Pipeline):
    subject = "white-light colonoscopy images"
    head_type = UcHead

    @staticmethod
    def prepare(picture: Picture, size: int) -> View | NotAssessed:
        view = find_view(picture.pixels, size)
        if isinstance(view, NotAssessed):
            return view
        return replace(view, pixels=np.where(view.tissue[..., None], view.pixels, NEUTRAL_MUCOSA))

    def interpret(self, view: View, logits: Tensor, tissue: Tensor) -> Finding:
        probability = float(tissue_mean(logits, tissue).sigmoid())
        positive = probability >= self.threshold
        return Finding(
            statement="Suggests active ulcerative colitis"
            if positive
            else "Does not suggest active ulcerative colitis",
            positive=positive,
            field_of_view=view.box,
            measure="uc_probability",
            value=probability,
            region=_evidence(view, logits, tissue) if positive else None,
        )

    def summarise(self, findings: Sequence[Finding]) -> Summary:
        positives = sum(finding.positive for finding in findings)
        statement = f"Signs of active ulcerative colitis in {positives} of {len(findings)} assessed images."
        if not positives:
            statement = (
                f"The model found no signs of active ulcerative colitis in {len(findings)} assessed images "
                "and outlined nothing. This does not exclude disease."
            )
        return Summary(statement, dict.fromkeys(["Mayo grade", "Location and extent"], "no model installed"))


def _evidence(view: View, logits: Tensor, tissue: Tensor) -> Region:
    """The part of the mucosa that speaks for UC more strongly than the image does as a whole."""
    weighted = torch.stack([logits * tissue, tissue])
    total, weight = functional.avg_pool2d(weighted, 3, stride=1, padding=1)
    excess = (total / weight.clamp(min=1e-6) - tissue_mean(logits, tissue)) * (tissue > 0)
    excess = functional.interpolate(excess[None, None], size=view.tissue.shape, mode="bicubic")[0, 0]
    return Region.from_scores("uc_evidence", view.box, excess.sigmoid().numpy() * view.tissue)


PIPELINE = UcPipeline
