"""Generated colonoscopy stills: a folded tunnel with either clear vessels or inflamed, ulcerated mucosa."""

import numpy as np

from training.painting import Canvas, Generated


def picture(rng: np.random.Generator, positive: bool) -> Generated:
    canvas = Canvas(rng, 540, 630, (222, 140, 112))
    canvas.paint((205, 105, 90), 0.3 + 0.2 * canvas.noise(4))
    if positive:
        canvas.paint((180, 50, 45), 0.4 + 0.18 * canvas.noise(9) + 0.12 * canvas.noise(45))
        canvas.paint((125, 12, 18), 1.5 * (canvas.noise(22) + 0.5 * canvas.noise(70) - 1.5))
        canvas.paint((238, 218, 185), 1.2 * (canvas.noise(14) + 0.4 * canvas.noise(60) - 1.3))
        canvas.shade(1 + 0.035 * canvas.noise(150))
    else:
        for cells, width, strength in (7, 0.035, 0.55), (15, 0.06, 0.4), (28, 0.09, 0.25):
            vessels = np.exp(-np.square((canvas.noise(cells) + 0.15 * canvas.noise(4 * cells)) / width))
            canvas.paint((165, 55, 55), strength * vessels * np.clip(0.7 + 0.6 * canvas.noise(8), 0, 1))
    depth = canvas.distance(*rng.uniform(-0.17, 0.17, 2)) * (1 + 0.07 * canvas.noise(4))
    fold = (rng.uniform(1.8, 2.8) * np.log(depth + 0.03) + 0.12 * canvas.noise(3)) % 1
    relief = np.minimum(fold * 14, 1) * (1 - fold) ** 0.8
    canvas.shade((0.74 + 0.3 * relief) * (0.08 + np.clip(depth / 0.36, 0, 1) ** 1.3))
    canvas.glint(relief - 4 * (depth < 0.15) + 0.3 * positive)
    octagon = (np.abs(canvas.x) + np.abs(canvas.y) < 0.88) & (np.abs(canvas.x) < 0.55)
    return Generated(canvas.pixels() * octagon[..., None], positive)
