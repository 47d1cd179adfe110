"""This module generates colonoscopies. Location sets the gross appearance, and disease the fine texture."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from models.findings import Location, Pixels
from training.synthetic.canvas import Canvas, Generated

# Each segment has a colour, a number of folds, how triangular those are, and how plain its vessels are.
SEGMENTS: dict[Location, tuple[tuple[int, int, int], float, float, float]] = {
    "right colon": ((216, 156, 104), 3.2, 0.16, 0.7),
    "left colon": ((222, 138, 116), 2.2, 0.0, 1.0),
    "rectum": ((204, 112, 108), 0.9, 0.0, 1.4),
}
# Activity follows a standard normal distribution, a third of which lies above the first of these.
MAYO_FROM = (0.43, 0.97, 1.55)
CARRY_OVER = 0.9
"""An image passes this share of its activity on to the next."""


def examination(rng: np.random.Generator, rows: int) -> Iterator[Generated]:
    """Generate about 26 stills, as the scope is withdrawn. Disease is independent of location."""
    tint = rng.normal(0, 7, 3)
    activity = rng.normal()
    places = [
        place for place, mean in zip(SEGMENTS, (9, 9, 5), strict=True) for _ in range(1 + rng.poisson(mean))
    ]
    for place in places:
        activity = CARRY_OVER * activity + np.sqrt(1 - CARRY_OVER**2) * rng.normal()
        # A still shows its neighbourhood's activity only roughly, so mild cases are ambiguous.
        shown = activity + rng.normal(0, 0.15)
        mayo = int(np.searchsorted(MAYO_FROM, activity))
        yield Generated(
            still(rng, rows, place, shown, tint), {"uc": mayo > 0, "mayo": mayo, "location": place}
        )


def picture(rng: np.random.Generator, positive: bool) -> Generated:
    """Generate a plain case, at the size of a real still."""
    place = list(SEGMENTS)[rng.integers(len(SEGMENTS))]
    return Generated(still(rng, 540, place, 3.5 if positive else -2, rng.normal(0, 4, 3)), {"uc": positive})


def still(
    rng: np.random.Generator,
    rows: int,
    place: Location,
    activity: float,
    tint: Any,
    appearance: Mapping[str, float] | None = None,
) -> Pixels:
    """Draw one still. `MAYO_FROM` says which grade an activity has.

    Without an `appearance`, all that is unrelated to disease is drawn afresh.
    """

    def amount_of(name: str, low: float, high: float) -> float:
        return appearance[name] if appearance else rng.uniform(low, high)

    colour, folds, triangular, vessels = SEGMENTS[place]
    canvas = Canvas(rng, rows, 7 * rows // 6, np.add(colour, tint))
    canvas.paint((205, 105, 90), 0.25 + 0.2 * canvas.noise(4))
    inflamed = 1 / (1 + np.exp(-2.5 * (activity - 0.7)))
    # Distance, each patient's vessels, a mottled lining and residue all make disease harder to tell.
    nearness = amount_of("nearness", 0.7, 1.3)
    plainness = vessels * amount_of("vessels", 0.3, 1.3)
    for cells, width, strength in (6, 0.06, 0.5), (13, 0.1, 0.35):
        network = np.exp(
            -np.square((canvas.noise(nearness * cells) + 0.15 * canvas.noise(4 * cells)) / width)
        )
        canvas.paint((165, 55, 55), plainness * strength * (1 - 0.8 * inflamed) * network)
    canvas.shade(1 + amount_of("mottling", 0, 0.05) * canvas.noise(nearness * 18))
    patches = np.clip(0.7 + 0.7 * canvas.noise(3), 0, 1.5)
    granularity = amount_of("granularity", 0, 0.015) + 0.065 * inflamed * patches
    canvas.shade(1 + granularity * canvas.noise(nearness * 40))
    for speck, cells, amount in [
        ((135, 18, 22), 24, max(activity - 1, 0)),
        ((238, 218, 185), 16, max(activity - 1.3, 0)),
        ((150, 115, 40), 28, amount_of("stool", 0, 1.6)),
        ((225, 200, 110), 20, amount_of("mucus", 0, 1.4)),
    ]:
        canvas.paint(speck, 1.3 * (canvas.noise(nearness * cells) - 3 + 0.8 * amount))

    x, y = np.array([amount_of(name, -0.17, 0.17) for name in ("lumen x", "lumen y")])
    corners = np.cos(3 * np.arctan2(canvas.y - y, canvas.x - x) + amount_of("roll", 0, 2 * np.pi))
    depth = canvas.distance(x, y) * (1 + triangular * corners + 0.06 * canvas.noise(4))
    folds *= amount_of("folds", 0.8, 1.2)
    fold = (folds * np.log(depth + 0.03) + 0.1 * canvas.noise(3) + rng.random()) % 1
    relief = np.minimum(fold * 14, 1) * (1 - fold) ** 0.8
    light = amount_of("light", 0.85, 1.1)
    canvas.shade(light * (0.74 + 0.3 * relief) * (0.08 + np.clip(depth / 0.3, 0, 1) ** 1.3))
    canvas.glint(relief - 4 * (depth < 0.15))
    octagon = (np.abs(canvas.x) + np.abs(canvas.y) < 0.88) & (np.abs(canvas.x) < 0.55)
    return np.asarray(canvas.pixels() * octagon[..., None])
