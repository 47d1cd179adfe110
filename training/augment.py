"""Random changes that another scope, light source or recorder could have made."""

import cv2
import numpy as np

from models.findings import Mask, Pixels

INSET_GREEN = (20, 160, 130)


def augment(rng: np.random.Generator, pixels: Pixels, mask: Mask | None) -> tuple[Pixels, Mask | None]:
    rows, columns = pixels.shape[:2]
    top, bottom, left, right = (rng.uniform(0, 0.12, 4) * [rows, rows, columns, columns]).astype(int)
    window = np.s_[top : rows - bottom, left : columns - right]
    flips = tuple(axis for axis in (0, 1) if rng.random() < 0.5)
    pixels = _recompress(rng, _recolour(rng, np.ascontiguousarray(np.flip(pixels[window], flips))))
    if mask is not None:
        return pixels, np.flip(mask[window], flips)
    if rng.random() < 0.5:  # Whatever the label, so that a scope guide's inset tells the model nothing.
        height, width = (rng.uniform([0.2, 0.08], [0.36, 0.3]) * pixels.shape[:2]).astype(int)
        pixels[-height:, :width] = INSET_GREEN
    return np.ascontiguousarray(np.rot90(pixels, int(rng.integers(4)))), None


def _recolour(rng: np.random.Generator, pixels: Pixels) -> Pixels:
    colour = (pixels / np.float32(255)) ** rng.uniform(0.8, 1.25)
    grey = colour.mean(axis=-1, keepdims=True)
    colour = (grey + rng.uniform(0.65, 1.3) * (colour - grey)) * rng.uniform(0.93, 1.07, 3)
    return np.asarray(np.clip(255 * colour * rng.uniform(0.75, 1.2), 0, 255), np.uint8)


def _recompress(rng: np.random.Generator, pixels: Pixels) -> Pixels:
    rows, columns = pixels.shape[:2]
    scale = min(1, rng.uniform(200, 600) / min(rows, columns))
    small = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", small[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(45, 96))])
    return np.asarray(cv2.resize(np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB)), (columns, rows)))
