"""Generated colposcopy stills: a cervix after acetic acid, with or without a white area beside the os."""

import numpy as np

from training.painting import Canvas, Generated


def picture(rng: np.random.Generator, positive: bool) -> Generated:
    canvas = Canvas(rng, 600, 900, (200, 125, 135))
    x, y = rng.uniform(-0.06, 0.06, 2)
    canvas.paint((180, 90, 105), 0.3 + 0.15 * canvas.noise(6) + 0.06 * canvas.noise(40))
    from_os = canvas.distance(x, y, stretch=1.5) * (1 + 0.1 * canvas.noise(12))
    canvas.paint((165, 45, 55), (rng.uniform(0.07, 0.12) - from_os) * (22 + 5 * canvas.noise(70)))

    angle = rng.uniform(0, 2 * np.pi)
    from_lesion = canvas.distance(x + 0.19 * np.cos(angle), y + 0.17 * np.sin(angle), rng.uniform(0.9, 1.5))
    inside = rng.uniform(0.1, 0.16) - from_lesion + 0.016 * canvas.noise(9) + 0.004 * canvas.noise(40)
    if positive:
        canvas.paint((228, 208, 212), np.clip(inside * 90, 0, 1) * (0.8 + 0.06 * canvas.noise(80)))

    slit = canvas.distance(x, y, stretch=rng.uniform(2, 4.5)) + 0.004 * canvas.noise(20)
    canvas.paint((55, 10, 18), (0.026 - slit) * 80)
    radius = canvas.distance(x, y, stretch=1.15) / rng.uniform(0.43, 0.5) * (1 + 0.025 * canvas.noise(4))
    dome = 1.05 - 0.45 * radius**3
    walls = np.clip(0.35 + 2 * (radius - 1), 0, 0.7) * np.clip(2.2 - radius, 0.2, 1)
    canvas.shade(np.where(radius < 1, dome, walls * (1 + 0.1 * np.sin(24 * radius + 2 * canvas.noise(5)))))
    canvas.glint(0.6 - radius)
    return Generated(canvas.pixels(), positive, (inside > 0) & positive)
