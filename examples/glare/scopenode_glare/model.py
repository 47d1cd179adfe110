"""The glare model takes each pixel for glare whose darkest channel reaches a learnt threshold."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from safetensors.numpy import load_file

from models.card import WEIGHTS_FILE, Bundle
from models.findings import Box, Clinical, Finding, Mask, Outcome, Picture, Pixels, Region, Summary
from models.model import PerPictureModel
from models.runtime import Runtime
from scopenode_glare.spec import MAX_GLARE_SHARE

WHOLE_PICTURE = Box(0, 0, 1, 1)


def find_glare(pixels: Pixels, threshold: int) -> Mask:
    return np.asarray(pixels.min(axis=2) >= threshold)


class GlareModel(PerPictureModel):
    def __init__(self, bundle: Bundle, threshold: int) -> None:
        super().__init__(bundle)
        self.threshold = threshold

    @classmethod
    def load(cls, bundle: Bundle, runtime: Runtime) -> Self:
        return cls(bundle, load_file(bundle.folder / WEIGHTS_FILE)["threshold"].item())

    def assess_picture(self, picture: Picture) -> Outcome:
        glare = find_glare(picture.pixels, self.threshold)
        share = float(glare.mean())
        is_overexposed = share > MAX_GLARE_SHARE
        region = Region.from_scores("glare", WHOLE_PICTURE, glare.astype(np.float32))
        return Finding(
            statement="Overexposed" if is_overexposed else "Not overexposed",
            positive=is_overexposed,
            field_of_view=WHOLE_PICTURE,
            measurements={"glare_share": share},
            region=region if is_overexposed else None,
        )

    def conclude(self, outcomes: Sequence[Outcome], clinical: Clinical) -> Summary:
        calls = [bool(each.positive) for each in outcomes if isinstance(each, Finding)]
        statement = f"Overexposed images: {sum(calls)} of {len(calls)}. This says nothing about disease."
        return Summary(statement, list(outcomes))
