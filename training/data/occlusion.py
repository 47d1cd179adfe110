"""This module draws instruments and insets over colonoscopy stills, which a model learns to disregard."""

import cv2
import numpy as np
import torch

from models.findings import Mask, Pixels
from models.uc.pipeline import NEUTRAL_MUCOSA

# The colours are steel, and the blue, white, black and green sheaths of forceps, snares and needles.
SHEATHS = [(150, 135, 130), (60, 80, 170), (225, 220, 225), (35, 30, 30), (90, 160, 120)]


def occluded(layers: Pixels) -> Pixels:
    """Add an instrument, an inset, both or neither to a view, whose last axis holds RGB and then tissue."""
    rng = np.random.default_rng(int(torch.randint(2**31, ())))  # Torch's seed is the run's.
    layers = layers.copy()
    for draw in with_instrument, with_inset:
        if rng.random() < 0.4:
            layers[..., :3], covered = draw(np.ascontiguousarray(layers[..., :3]), rng)
            # Serving fills in what is not reddish, which is every inset but only some instruments.
            if draw is with_inset or rng.random() < 0.6:
                layers[covered, :4] = *NEUTRAL_MUCOSA, 0
    return layers


def with_instrument(pixels: Pixels, rng: np.random.Generator) -> tuple[Pixels, Mask]:
    """Draw a shaft that enters from an edge and ends in jaws. Also return where it lies."""
    rows, columns = pixels.shape[:2]
    y, x = np.mgrid[-0.5 : 0.5 : rows * 1j, -0.5 : 0.5 : columns * 1j]
    angle = rng.uniform(0, 2 * np.pi)
    along = x * np.cos(angle) + y * np.sin(angle) - rng.uniform(-0.05, 0.25)
    across = y * np.cos(angle) - x * np.sin(angle) - rng.uniform(-0.15, 0.15)
    half_width = rng.uniform(0.03, 0.07) + 0.1 * along.clip(min=0)  # It is nearer the lens at the edge.
    shaft = (along > 0) & (np.abs(across) < half_width)
    jaws = (along > -0.12) & (along <= 0) & (np.abs(np.abs(across) + rng.uniform(0, 0.9) * along) < 0.025)
    roundness = np.sqrt(1 - np.square(across / half_width).clip(max=0.8))
    coils = 1 + rng.uniform(0, 0.3) * np.sin(rng.uniform(80, 200) * along)
    glint = 110 * np.exp(-np.square((across / half_width - 0.3) / 0.15))
    colour = np.where(shaft[..., None], SHEATHS[rng.integers(len(SHEATHS))], SHEATHS[0])
    lit = colour * (roundness * coils)[..., None] + glint[..., None]
    reflection = rng.uniform(0.05, 0.35)
    instrument = (1 - reflection) * lit + reflection * cv2.blur(pixels, (15, 15))
    covered = shaft | jaws
    return np.where(covered[..., None], instrument.clip(0, 255), pixels).astype(np.uint8), covered


def with_inset(pixels: Pixels, rng: np.random.Generator) -> tuple[Pixels, Mask]:
    """Black out the lower left corner, where many recorders show the scope's position."""
    rows, columns = pixels.shape[:2]
    covered = np.zeros((rows, columns), bool)
    covered[int(rng.uniform(0.6, 0.8) * rows) :, : int(rng.uniform(0.06, 0.4) * columns)] = True
    return np.where(covered[..., None], 0, pixels).astype(np.uint8), covered
