"""A small convolutional head on patch features, scored by Dice against the annotated regions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.backbone import DEVICE
from models.card import Figure
from models.colposcopy.pipeline import AcetowhiteHead, ColposcopyPipeline
from models.findings import Finding, Mask, Outcome
from models.view import View, crop
from training import metrics
from training.manifest import Sample
from training.task import Example, Task

EPOCHS = 8
BATCH_SIZE = 16
LEARNING_RATE = 2e-3
BLOB_RADII = np.arange(0.1, 0.75, 0.025)


class ColposcopyTask(Task):
    name = "colposcopy"
    pipeline = ColposcopyPipeline
    label = "region"

    def keep(self, features: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor]:
        return features.half(), tissue

    def target(self, view: View, positive: bool | None, mask: Mask | None, grid: int) -> Tensor:
        return torch.from_numpy(crop(255 * np.asarray(mask, np.uint8), view.box, grid) / np.float32(255))[
            None
        ]

    def fit(self, examples: Sequence[Example], seed: int) -> nn.Module:
        torch.manual_seed(seed)
        head = AcetowhiteHead(len(examples[0].features)).to(DEVICE)
        batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(examples)).split(BATCH_SIZE)]
        optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=len(batches))
        for batch in batches:
            logits = head(torch.stack([examples[i].features for i in batch]).to(DEVICE, torch.float32))
            targets = torch.stack([examples[i].target for i in batch]).to(DEVICE)
            scores = logits.sigmoid()
            dice = (2 * (scores * targets).sum() + 1) / (scores.sum() + targets.sum() + 1)
            optimizer.zero_grad()
            (functional.binary_cross_entropy_with_logits(logits, targets) + 1 - dice).backward()
            optimizer.step()
            schedule.step()
        return head

    def figures(self, samples: Sequence[Sample], outcomes: Sequence[Outcome]) -> list[Figure]:
        """At each image's own size. An image that was not assessed counts as an empty outline."""
        counts, blobs = [], []
        for sample, outcome in zip(samples, outcomes, strict=True):
            truth = np.asarray(sample.read()[1])
            region = outcome.region if isinstance(outcome, Finding) else None
            found = region.mask(*truth.shape) if region else np.zeros_like(truth)
            counts.append(((found & truth).sum(), found.sum(), truth.sum()))
            blobs.append(_blob_counts(truth))
        overlap, found, truth = np.array(counts, float).T
        # The baseline may pick its best radius on the held-out images; the model gets no such help.
        baseline = max(metrics.ratio(rows) for rows in np.array(blobs).swapaxes(0, 1))
        patients = [sample.patient for sample in samples]
        return [
            metrics.figure(
                "Pooled Dice", metrics.ratio, np.c_[2 * overlap, found + truth], patients, baseline
            ),
            metrics.figure("Pixel recall", metrics.ratio, np.c_[overlap, truth], patients),
            metrics.figure("Pixel precision", metrics.ratio, np.c_[overlap, found], patients),
            metrics.figure(
                "Images without a region left empty",
                metrics.ratio,
                np.c_[found + truth == 0, truth == 0],
                patients,
            ),
        ]


def _blob_counts(truth: Mask) -> list[tuple[float, float]]:
    """Dice's numerator and denominator for a fixed central disc, at each radius in picture heights."""
    rows, columns = truth.shape
    y, x = np.ogrid[:rows, :columns]
    distance = np.hypot(y - rows / 2, x - columns / 2) / rows
    inside = distance[truth]
    return [(2 * (inside < radius).sum(), (distance < radius).sum() + inside.size) for radius in BLOB_RADII]


TASK = ColposcopyTask()
