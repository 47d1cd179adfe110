"""This module draws pictures with the colours of mucosa that show none, so that a screen learns to decline
them.
"""

import numpy as np

from models.findings import Pixels
from training.synthetic.canvas import Canvas

ROWS = 300
COLUMNS = 400


def tissue_slide(rng: np.random.Generator) -> Pixels:
    """Draw a section in haematoxylin and eosin: stroma, glands, nuclei and gaps."""
    canvas = Canvas(rng, ROWS, COLUMNS, rng.normal((222, 140, 180), (14, 25, 22)))
    zoom = rng.uniform(0.5, 1.6)
    canvas.shade(1 + 0.06 * canvas.noise(70 * zoom) + 0.04 * canvas.noise(12))
    canvas.paint((200, 70, 120), 0.6 * np.exp(-np.square(canvas.noise(22 * zoom) / 0.3)))
    glands = canvas.noise(rng.uniform(4, 14)) - rng.uniform(0.2, 1.2)
    epithelium = np.exp(-np.square(glands / 0.35))
    canvas.paint((150, 80, 160), 0.6 * epithelium)
    nuclei = canvas.noise(65 * zoom) + 1.3 * epithelium - rng.uniform(0.8, 1.9)
    canvas.paint((int(rng.uniform(60, 130)), 35, 115), 3 * nuclei)
    canvas.paint((243, 236, 242), 5 * np.maximum(glands - 0.5, canvas.noise(28 * zoom) - 1.4))
    return canvas.pixels()


def skin(rng: np.random.Generator) -> Pixels:
    """Draw dry, evenly lit skin with a mole and hairs."""
    canvas = Canvas(rng, ROWS, COLUMNS, rng.uniform(0.6, 1.05) * rng.normal((225, 170, 150), 8))
    canvas.shade(1 + 0.02 * canvas.noise(90) + 0.025 * canvas.noise(8))
    mole = rng.uniform(0.05, 0.35) - canvas.distance(0, 0, rng.uniform(0.7, 1.4)) + 0.03 * canvas.noise(9)
    canvas.paint((95, 55, 40), np.clip(14 * mole, 0, 1) * (0.75 + 0.15 * canvas.noise(40)))
    canvas.paint((40, 28, 22), rng.uniform(0, 0.8) * np.exp(-np.square(canvas.noise(3) / 0.015)))
    return canvas.pixels()


def pattern(rng: np.random.Generator) -> Pixels:
    """Draw a pink or red weave, as of a drape, a swab or a test chart."""
    canvas = Canvas(rng, ROWS, COLUMNS, rng.normal((205, 115, 115), (25, 30, 30)))
    for _ in range(2):
        angle = rng.uniform(0, np.pi)
        along = canvas.x * np.cos(angle) + canvas.y * np.sin(angle) + rng.uniform(0, 0.01) * canvas.noise(5)
        canvas.shade(1 + rng.uniform(0.03, 0.2) * np.sign(np.sin(rng.uniform(20, 200) * along)))
    canvas.shade(1 + rng.uniform(0, 0.15) * canvas.noise(rng.uniform(30, 200)))
    return canvas.pixels()


GENERATORS = tissue_slide, skin, tissue_slide, pattern
