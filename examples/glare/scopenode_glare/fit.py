"""`python -m scopenode_glare.fit` learns the threshold from generated pictures, and writes the bundle."""

from collections.abc import Sequence

import cv2
import numpy as np
from safetensors.numpy import save_file

from models.card import CARD_FILE, WEIGHTS_FILE, Card, Figure, TrainingData, file_sha256
from models.findings import Mask, Pixels
from scopenode_glare.model import find_glare
from scopenode_glare.spec import SPEC

PICTURES = 30
MUCOSA = (190, 110, 95)


def generate(seed: int, radius: int) -> tuple[Pixels, Mask]:
    """Draw mucosa with one reflection, and return the picture and the reflection's mask."""
    rng = np.random.default_rng(seed)
    disc = np.zeros((240, 320), np.float32)
    cv2.circle(disc, rng.integers(80, 160, 2).tolist(), radius, [1], cv2.FILLED)
    whiteness = cv2.GaussianBlur(disc, (0, 0), 4)[..., None]
    pixels = whiteness * 255 + (1 - whiteness) * MUCOSA + rng.normal(0, 12, (*disc.shape, 3))
    return pixels.clip(0, 255).astype(np.uint8), disc > 0


def dice_scores(pictures: Sequence[tuple[Pixels, Mask]], threshold: int) -> list[float]:
    scores = []
    for pixels, truth in pictures:
        found = find_glare(pixels, threshold)
        scores.append(2 * (found & truth).sum() / (found.sum() + truth.sum()))
    return scores


def main() -> None:
    training = [generate(seed, 10 + seed) for seed in range(PICTURES)]
    held_out = [generate(PICTURES + seed, 10 + seed) for seed in range(PICTURES)]
    threshold = max(range(100, 250, 10), key=lambda each: sum(dice_scores(training, each)))
    scores = dice_scores(held_out, threshold)
    mean = float(np.mean(scores))
    margin = 1.96 * float(np.std(scores, ddof=1)) / len(scores) ** 0.5

    folder = SPEC.reference_bundle
    folder.mkdir(exist_ok=True)
    save_file({"threshold": np.array([threshold])}, folder / WEIGHTS_FILE)
    card = Card(
        name="glare-reference",
        version="1",
        pipeline="glare",
        outputs={"Glare": "where reflections hide the mucosa."},
        limits=("This is an example for programmers.",),
        method=f"Measured on {PICTURES} held-out generated pictures, with a normal 95% interval.",
        figures=(Figure(output="Glare", name="Dice", value=mean, low=mean - margin, high=mean + margin),),
        preprocessing="None.",
        thresholds={"threshold": threshold},
        weights_sha256=file_sha256(folder / WEIGHTS_FILE),
        training_data=TrainingData(
            real_images=0, generated_images=PICTURES, patients=0, sources=(), fingerprints=()
        ),
    )
    (folder / CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n")


if __name__ == "__main__":
    main()
