"""This module generates colposcopies with known lesions. Some show only under iodine, or in cytology."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from models.findings import Stain
from training.synthetic.canvas import Canvas, Generated

# Each kind of case has its share, its histology, and the stains under which its lesions show.
KINDS = [
    (0.36, "normal", ()),
    (0.14, "LSIL", ("acetic", "iodine")),
    (0.30, "HSIL", ("acetic", "iodine")),
    (0.10, "HSIL", ("iodine",)),
    (0.10, "LSIL", ()),
]
TISSUE: dict[Stain, tuple[int, int, int]] = {
    "saline": (200, 120, 128),
    "acetic": (200, 125, 135),
    "iodine": (105, 50, 24),
    "green filter": (70, 140, 120),
}
LESION = {
    ("acetic", "LSIL"): (212, 165, 172),
    ("acetic", "HSIL"): (232, 216, 218),
    ("iodine", "LSIL"): (160, 100, 38),
    ("iodine", "HSIL"): (222, 175, 62),
}


@dataclass(frozen=True)
class Lesion:
    """A lesion to draw has a grade, an angle from the os, and the radius and stretch of an ellipse."""

    grade: str
    angle: float
    radius: float
    stretch: float


def examination(rng: np.random.Generator, rows: int) -> Iterator[Generated]:
    """Generate an acetic and an iodine picture of one cervix."""
    _, histology, visible = KINDS[rng.choice(len(KINDS), p=[share for share, _, _ in KINDS])]
    angle = rng.uniform(0, 2 * np.pi)
    lesions = [_lesion(rng, histology, angle)]
    if rng.random() < 0.3:
        lesions.append(_lesion(rng, str(rng.choice(["LSIL", histology])), angle + np.pi))
    hidden = histology != "normal" and not visible
    clinical = {
        "age": int(rng.integers(20, 66)),
        "hpv": "positive" if hidden or rng.random() < 0.6 else "negative",
        "cytology": "HSIL" if hidden else str(rng.choice(["NILM", "ASC-US", "LSIL"])),
        "zone": str(rng.integers(1, 4)),
        "histology": histology,
    }
    anatomy = int(rng.integers(2**32))
    stains: tuple[Stain, ...] = ("acetic", "iodine")
    for stain in stains:
        shown = photograph(np.random.default_rng(anatomy), rows, stain, lesions if stain in visible else [])
        yield replace(shown, labels=shown.labels | clinical)


def picture(rng: np.random.Generator, positive: bool) -> Generated:
    """Generate a plain case after acetic acid, at the size of a real still."""
    return photograph(
        rng, 600, "acetic", [_lesion(rng, "HSIL", rng.uniform(0, 2 * np.pi))] if positive else []
    )


def photograph(rng: np.random.Generator, rows: int, stain: Stain, lesions: Sequence[Lesion]) -> Generated:
    """Draw a cervix under one stain. Generators in the same state draw the same anatomy."""
    canvas = Canvas(rng, rows, 3 * rows // 2, TISSUE[stain])
    x, y = rng.uniform(-0.06, 0.06, 2)
    radius = canvas.distance(x, y, stretch=1.15) / rng.uniform(0.43, 0.5) * (1 + 0.025 * canvas.noise(4))
    canvas.shade(0.95 + 0.025 * canvas.noise(6) + 0.012 * canvas.noise(40))
    from_os = canvas.distance(x, y, stretch=1.5) * (1 + 0.1 * canvas.noise(12))
    ectopy = (rng.uniform(0.07, 0.12) - from_os) * (22 + 5 * canvas.noise(70))
    canvas.paint((20, 60, 55) if stain == "green filter" else (165, 45, 55), ectopy)
    slit = canvas.distance(x, y, stretch=rng.uniform(2, 4.5)) + 0.004 * canvas.noise(20)

    masks = []
    for lesion in lesions:
        middle = x + 0.21 * np.cos(lesion.angle), y + 0.19 * np.sin(lesion.angle)
        inside = lesion.radius - canvas.distance(*middle, lesion.stretch) + 0.012 * canvas.noise(9)
        canvas.paint(
            LESION[stain, lesion.grade], np.clip(inside * 90 + 0.5, 0, 1) * (0.85 + 0.06 * canvas.noise(80))
        )
        masks.append((lesion.grade, inside > 0))

    canvas.paint((55, 10, 18), (0.026 - slit) * 80)
    walls = np.clip(0.35 + 2 * (radius - 1), 0, 0.7) * np.clip(2.2 - radius, 0.35, 1)
    rugae = 1 + 0.1 * np.sin(24 * radius + 2 * canvas.noise(5))
    canvas.shade(np.where(radius < 1, 1.1 - 0.4 * radius**3, walls * rugae))
    canvas.glint(0.6 - radius)
    return Generated(canvas.pixels(), {"stain": stain}, masks, cervix=radius < 1)


def _lesion(rng: np.random.Generator, grade: str, angle: float) -> Lesion:
    return Lesion(grade, angle, rng.uniform(0.1, 0.15), rng.uniform(0.9, 1.4))
