"""This module sets the screen's limits from the training pictures, and from pictures of other anatomy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression

from dicom_node.errors import UserError
from models.findings import NotAssessed
from models.pipeline import Pipeline
from models.runtime import Runtime
from models.screen import PROTOTYPES, Screen
from training.data.manifest import Sample
from training.data.pictures import picture_of
from training.fit.prepared_images import PreparedImage, PreparedImages
from training.recipe import NetworkRecipe

MAX_PICTURES = 600
# These leave room beyond the oddest training pictures, for scopes that the model has not seen.
SHARPNESS_MARGIN = 0.7
OTHER_ANATOMY_ODDS = 4


class ScreenTask:
    """A screen task prepares up to 600 pictures of each kind, and fits a screen on any part of them."""

    def __init__(
        self,
        pipeline: type[Pipeline],
        samples: Sequence[Sample],
        others: Sequence[Sample],
        recipe: NetworkRecipe,
        upright: bool,
        scratch: Path,
        runtime: Runtime,
    ) -> None:
        self.recipe = recipe
        self.reasons = set[str]()
        self.own = _some(samples)
        self.others = _some(others)

        def prepare(sample: Sample) -> PreparedImage | None:
            found = pipeline.find(picture_of(sample))
            if isinstance(found, NotAssessed):
                self.reasons.add(found.reason)
                return None
            return found.view(recipe), None

        self.images = PreparedImages(
            [*self.own.values(), *self.others.values()], prepare, recipe, upright, scratch, runtime
        )

    def fit(self, rows: Sequence[int], seed: int) -> Screen:
        """Fit a screen that passes pictures like those at `rows`, and declines the other anatomy."""
        screen = Screen(self.recipe.architecture)
        screen.encoder.to(self.images.runtime.device)
        allowed = set(rows)
        own = self.images.usable(place for place, row in enumerate(self.own) if row in allowed)
        if len(own) < PROTOTYPES:
            raise UserError(
                f"Too few images are usable: {'; '.join(sorted(self.reasons))}. Check the pipeline's name."
            )
        features = self.images.pooled(screen.encoder, own).flatten(0, 1)
        scale = features.std(dim=0).clamp(min=1e-6)
        screen.scale.copy_(scale)
        centres = KMeans(PROTOTYPES, random_state=seed).fit(features / scale).cluster_centers_
        screen.prototypes.copy_(torch.tensor(centres) * scale)
        screen.max_distance.fill_(self.recipe.tolerance * screen.distance(features).quantile(0.99))
        screen.min_sharpness.fill_(
            SHARPNESS_MARGIN * np.quantile([self.images.sharpness[place] for place in own], 0.02)
        )

        weight = torch.zeros(1, len(scale))
        bias = torch.tensor([-1.0])
        if others := self.images.usable(range(len(self.own), len(self.own) + len(self.others))):
            foreign = self.images.pooled(screen.encoder, others).flatten(0, 1)
            mean = features.mean(dim=0)
            regression = LogisticRegression(alpha=100, class_weight="balanced", max_iter=500)
            regression.fit(
                (torch.cat([features, foreign]) - mean) / scale, [0] * len(features) + [1] * len(foreign)
            )
            weight = torch.tensor(regression.coef_).float() / scale
            bias = torch.tensor(regression.intercept_ - np.log(OTHER_ANATOMY_ODDS)) - weight @ mean
        screen.other_anatomy.load_state_dict({"weight": weight, "bias": bias})
        return screen


def _some(samples: Sequence[Sample]) -> dict[int, Sample]:
    rows = np.random.default_rng(0).permutation(len(samples))[:MAX_PICTURES]
    return {row: samples[row] for row in sorted(rows.tolist())}
