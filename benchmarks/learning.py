"""This module times training against a plain eager loop, on the same files, network and batch size."""

import time
from itertools import islice
from typing import NamedTuple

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


class Length(NamedTuple):
    """A length says how many images a run draws from, and how many steps warm it up and are timed."""

    images: int
    warm_up: int
    plain_steps: int
    our_steps: int


LENGTHS = {"cpu": Length(12, 1, 2, 3), "cuda": Length(192, 30, 300, 300)}
REFERENCE_PASSES = 28
"""One fit of the reference segmenter sees each of its images this often."""


def training(rig):
    runtime = Runtime.create()
    length = LENGTHS["cpu" if rig.small else runtime.device.type]
    for kind, name, network in (
        ("uc", "paper", "classifier"),
        ("colposcopy", "small-data", "acetic_segmenter"),
    ):
        recipe = Recipe.read(kind, name).networks[network]
        steps = length.warm_up + length.our_steps
        if recipe.frozen:
            steps = length.images * REFERENCE_PASSES // recipe.batch_size
        changes = {"steps": 3, "batch_size": 2} if rig.small else {"steps": steps}
        recipe = recipe.model_copy(update=changes | {"validations": 1})
        (folder := rig.folder() / "class").mkdir()
        for number in range(length.images):
            Image.fromarray(inputs.still(kind, number % 6)).save(folder / f"{number}.jpg", quality=95)
        plain = _plain_rate(recipe, folder, runtime, length)
        ours = _our_rate(kind, recipe, folder, runtime, length)
        yield (
            f"Training, {kind} recipe `{name}`, on {runtime.device.type.upper()}",
            "2x",
            f"{ours / plain:.1f}x: {ours:.1f} images/s against {plain:.1f}",
        )


def _plain_rate(recipe, folder, runtime, length):
    """Return the images a second after warming up. Loader processes read ahead, on all cores but one."""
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
    steps = length.warm_up + length.plain_steps
    # The loader is still reading ahead at the last step, as it is in a long run.
    sampler = RandomSampler(images, replacement=True, num_samples=(steps + 100) * recipe.batch_size)
    loader = DataLoader(
        images,
        recipe.batch_size,
        sampler=sampler,
        num_workers=max(runtime.threads - 1, 1),
        pin_memory=runtime.device.type == "cuda",
    )
    ends = []
    for pictures, labels in islice(loader, steps):
        optimizer.zero_grad()
        logits = network(pictures.to(runtime.device))[:, 0]
        loss = functional.binary_cross_entropy_with_logits(logits, labels.to(runtime.device).float())
        loss.backward()
        optimizer.step()
        loss.item()
        ends.append(time.perf_counter())
    return length.plain_steps * recipe.batch_size / (ends[-1] - ends[length.warm_up - 1])


def _our_rate(kind, recipe, folder, runtime, length):
    """Return the images a second.

    A frozen encoder reads each image only a few times, so its whole run counts.
    """
    encoder = Encoder(recipe.architecture)
    encoder.fine_tunes_in_bfloat16 = runtime.is_cpu_bfloat16 and not recipe.frozen
    network = torch.nn.ModuleList([encoder, head := torch.nn.Conv2d(encoder.width, 1, 1)]).to(runtime.device)
    samples = [Sample(path, path.stem) for path in folder.iterdir()]
    warm_up = 0 if recipe.frozen else length.warm_up
    times = [time.perf_counter()]

    def prepare(sample):
        return pipeline_type(kind).find(picture_of(sample)).view(recipe), None

    def note_time():
        head.bias.item()  # This waits for a GPU to finish the steps so far.
        times.append(time.perf_counter())
        return 0

    def losses(step):
        if warm_up and step == warm_up + 1:
            note_time()
        feature_maps, _ = images.feature_maps(
            encoder, torch.randint(length.images, [recipe.batch_size]).tolist(), recipe.augmentation
        )
        logits = head(fuse(feature_maps)).mean(dim=(1, 2, 3))
        return {"loss": functional.binary_cross_entropy_with_logits(logits, torch.zeros_like(logits))}

    images = PreparedImages(samples, prepare, recipe, upright=True, scratch=folder.parent, runtime=runtime)
    optimise(network, losses, note_time, recipe, length.images, 0, folder.parent, runtime)
    return (recipe.steps - warm_up) * recipe.batch_size / (times[-1] - times[-2])
