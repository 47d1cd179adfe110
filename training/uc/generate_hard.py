"""This module generates colonoscopies that are more like the disease, on which to compare methods.

Colitis starts in the rectum and extends upwards without gaps. The healthy lining varies with the patient and
the segment, partly in ways that mimic colitis, and neighbouring stills look alike.
"""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from training.synthetic.canvas import Generated
from training.uc.generate import MAYO_FROM, SEGMENTS, still

STILLS = (9, 9, 5)
"""The right colon, left colon and rectum have one still, and on average so many more."""
EXTENTS = (0.3, 0.25, 0.27, 0.18)
"""These shares of patients are in remission, or have the Montreal extent E1, E2 or E3."""
HEALTHY_ACTIVITY = -0.4

# Each trait has a range, and a shift in the right colon, left colon and rectum, in standard deviations.
TRAITS = {
    "nearness": (0.65, 1.25, (0, 0, 0)),
    "vessels": (0.3, 1.45, (0, 0, 0)),
    "mottling": (0, 0.066, (-0.5, 0, 0.5)),
    "granularity": (0, 0.018, (0.5, 0, -0.5)),
    "stool": (0, 1.8, (0.7, 0, -0.7)),
    "mucus": (0, 1.6, (0.5, 0, -0.5)),
    "lumen x": (-0.17, 0.17, (0, 0, 0)),
    "lumen y": (-0.17, 0.17, (0, 0, 0)),
    "roll": (0, 2 * np.pi, (0, 0, 0)),
    "folds": (0.7, 1.3, (0, 0, 0)),
    "light": (0.8, 1.12, (0, 0, 0)),
}
TINT = 9
"""Each colour channel varies with this spread, in grey levels."""
PATIENT_SHARE = 0.25
"""This share of a trait's variance lies between patients. The rest drifts along the examination."""
CARRY_OVER = 0.7
"""A still passes this share of its drift on to the next."""


def examination(rng: np.random.Generator, rows: int) -> Iterator[Generated]:
    """Generate about 26 stills, as the scope is withdrawn."""
    counts = 1 + rng.poisson(STILLS)
    segments = np.repeat(range(len(SEGMENTS)), counts)
    activities = _activities(rng, counts.tolist())
    deviations = _deviations(rng, len(segments), len(TRAITS))
    tints = TINT * _deviations(rng, len(segments), 3)
    for segment, activity, deviation, tint in zip(segments, activities, deviations, tints, strict=True):
        appearance = {
            name: low + (high - low) * NormalDist().cdf(own + shifts[segment])
            for own, (name, (low, high, shifts)) in zip(deviation, TRAITS.items(), strict=True)
        }
        place = list(SEGMENTS)[segment]
        mayo = int(np.searchsorted(MAYO_FROM, activity))
        pixels = still(rng, rows, place, activity + rng.normal(0, 0.15), tint, appearance)
        yield Generated(pixels, {"uc": mayo > 0, "mayo": mayo, "location": place})


def _activities(rng: np.random.Generator, counts: list[int]) -> list[float]:
    """Return each still's activity. Colitis is mild at its upper border, and worst in the rectum."""
    healthy = min(rng.normal(HEALTHY_ACTIVITY, 0.3), MAYO_FROM[0])
    extent = rng.choice(len(EXTENTS), p=EXTENTS)
    if not extent:
        return [healthy] * sum(counts)
    border_segment = len(counts) - extent
    inflamed = sum(counts[border_segment:]) - int(rng.integers(counts[border_segment]))
    worst = rng.uniform(0.8, 2.1)
    upwards = np.linspace(worst, (worst + MAYO_FROM[0]) / 2, inflamed)
    return [healthy] * (sum(counts) - inflamed) + list(upwards[::-1])


def _deviations(rng: np.random.Generator, stills: int, traits: int) -> np.ndarray:
    """Return standard normal values, as stills x traits, which are alike in a patient and in neighbours."""
    drift = rng.normal(size=(stills, traits))
    for index in range(1, stills):
        drift[index] = CARRY_OVER * drift[index - 1] + np.sqrt(1 - CARRY_OVER**2) * drift[index]
    return np.asarray(np.sqrt(PATIENT_SHARE) * rng.normal(size=traits) + np.sqrt(1 - PATIENT_SHARE) * drift)
