"""This module times training against a plain eager loop, on the same files, network and batch size."""

import time

import timm
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks import inputs
from models.nets.encoder import Encoder, fuse
from models.pipeline import pipeline_type
from models.runtime import Runtime
from training.data.manifest import Sample
from training.data.pictures import picture_of
from training.fit.loop import optimise
from training.fit.prepared_images import PreparedImages
from training.recipe import Recipe

IMAGES = 12
REFERENCE_PASSES = 28
"""One fit of the reference segmenter sees each of its images this often."""


def training(rig):
    runtime = Runtime.create()
    for kind, name, network in (
        ("uc", "paper", "classifier"),
        ("colposcopy", "small-data", "acetic_segmenter"),
    ):
        recipe = Recipe.read(kind, name).networks[network]
        steps = IMAGES * REFERENCE_PASSES // recipe.batch_size if recipe.frozen else 4
        changes = {"steps": 3, "batch_size": 2} if rig.small else {"steps": steps}
        recipe = recipe.model_copy(update=changes | {"validations": 1})
        (folder := rig.folder() / "class").mkdir()
        for number in range(IMAGES):
            Image.fromarray(inputs.still(kind, number % 6)).save(folder / f"{number}.jpg", quality=95)
        plain = _plain_rate(recipe, folder, runtime)
        ours = _our_rate(kind, recipe, folder, runtime)
        yield (
            f"Training, {kind} recipe `{name}`, on {runtime.device.type.upper()}",
            "2x",
            f"{ours / plain:.1f}x: {ours:.1f} images/s against {plain:.1f}",
        )


def _plain_rate(recipe, folder, runtime):
    """Return the images a second of two steps, after one to warm up. A loader process reads ahead."""
    options = {"img_size": recipe.input_size} if recipe.encoder.startswith("vit") else {}
    network = timm.create_model(recipe.encoder, num_classes=1, **options).to(runtime.device)
    network.requires_grad_(not recipe.frozen).get_classifier().requires_grad_()
    optimizer = torch.optim.AdamW(network.parameters())
    changes = [
        v2.Resize(recipe.input_size),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.15, 0.15, 0.15, 0.015),
    ]
    images = ImageFolder(
        folder.parent, v2.Compose([*changes, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    )
    sampler = RandomSampler(images, replacement=True, num_samples=100 * recipe.batch_size)
    ends = []
    for pictures, labels in DataLoader(images, recipe.batch_size, sampler=sampler, num_workers=1):
        optimizer.zero_grad()
        logits = network(pictures.to(runtime.device))[:, 0]
        loss = functional.binary_cross_entropy_with_logits(logits, labels.to(runtime.device).float())
        loss.backward()
        optimizer.step()
        loss.item()
        ends.append(time.perf_counter())
        if len(ends) == 3:
            break
    return 2 * recipe.batch_size / (ends[-1] - ends[0])


def _our_rate(kind, recipe, folder, runtime):
    """Return the images a second.

    A frozen encoder reads each image only a few times, so its whole run counts.
    """
    encoder = Encoder(recipe.architecture)
    encoder.fine_tunes_in_bfloat16 = runtime.is_cpu_bfloat16 and not recipe.frozen
    network = torch.nn.ModuleList([encoder, head := torch.nn.Conv2d(encoder.width, 1, 1)]).to(runtime.device)
    samples = [Sample(path, path.stem) for path in folder.iterdir()]
    starts = [time.perf_counter()]

    def prepare(sample):
        return pipeline_type(kind).find(picture_of(sample)).view(recipe), None

    def losses(_):
        starts.append(time.perf_counter())
        feature_maps, _ = images.feature_maps(
            encoder, torch.randint(IMAGES, [recipe.batch_size]).tolist(), recipe.augmentation
        )
        logits = head(fuse(feature_maps)).mean(dim=(1, 2, 3))
        return {"loss": functional.binary_cross_entropy_with_logits(logits, torch.zeros_like(logits))}

    def score():
        starts.append(time.perf_counter())
        return 0

    images = PreparedImages(samples, prepare, recipe, upright=True, scratch=folder.parent, runtime=runtime)
    optimise(network, losses, score, recipe, IMAGES, 0, folder.parent, runtime)
    steps = recipe.steps if recipe.frozen else recipe.steps - 1
    first = starts[0] if recipe.frozen else starts[2]
    return steps * recipe.batch_size / (starts[-1] - first)
