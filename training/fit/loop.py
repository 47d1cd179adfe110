"""This module has the optimisation loop, which is seeded and can be resumed after a kill."""

import csv
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler
from tqdm import trange

from dicom_node.errors import UserError
from models.runtime import Runtime
from training import plots
from training.recipe import NetworkRecipe

MAX_GRADIENT_NORM = 10
MAX_UNREAD_STEPS = 25
"""Losses are read after at most so many steps. Reading waits for a GPU, which then idles for want of work."""


def optimise(
    network: nn.Module,
    losses: Callable[[int], Mapping[str, Tensor]],
    score: Callable[[], float],
    recipe: NetworkRecipe,
    examples: int,
    seed: int,
    folder: Path,
    runtime: Runtime,
    also_saved: Mapping[str, nn.Module | torch.optim.Optimizer] | None = None,
    start_round: Callable[[int], None] = lambda steps_done: None,
    fixed_shapes: bool = True,
) -> None:
    """Minimise the sum of `losses(step)`, and leave `network` as it was when `score()` was highest.

    `also_saved` holds whatever else `losses` changes, so that a resumed run gets it back. `start_round` is
    called before the first step and after each checkpoint, which is also where a resumed run starts.
    With `fixed_shapes`, every step has tensors of the same few shapes, so it pays to tune cuDNN for them.
    """
    device = runtime.device
    # With bfloat16 on a CPU, only fine-tuned encoders gain, and they switch to it by themselves.
    mixed_precision = runtime.precision != torch.float32 and not runtime.is_cpu_bfloat16
    optimizer = _optimizer(network, recipe)
    schedule = _schedule(optimizer, recipe)
    scaler = torch.GradScaler(device.type, enabled=runtime.precision == torch.float16)
    parts: dict[str, Any] = {
        "network": network,
        "optimizer": optimizer,
        "schedule": schedule,
        "scaler": scaler,
        **(also_saved or {}),
    }
    progress: dict[str, Any] = {
        "step": 0,
        "best": None,
        "best_score": -math.inf,
        "curves": [],
        "epoch_loss": 0.0,
    }
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, device, weights_only=True)
        progress = saved["progress"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    interval = math.ceil(recipe.steps / recipe.validations)
    sums = defaultdict[str, float](float)
    unread: dict[int, dict[str, Tensor]] = {}
    steps_since_validation = 0
    steps_per_epoch = math.ceil(examples / recipe.batch_size)
    parameters = list(network.parameters())
    title = f"{folder.parent.name} {folder.name}"
    bar = trange(progress["step"] + 1, recipe.steps + 1, desc=title, disable=None, leave=False)
    for step in bar:
        if not steps_since_validation:
            network.eval()
            start_round(step - 1)
            network.train()
        # Each step has its own seed, so that a resumed run draws what an unbroken one would.
        torch.manual_seed(seed * 10_000_019 + step)
        with _cudnn_benchmark(fixed_shapes):
            with torch.autocast(device.type, runtime.precision, enabled=mixed_precision):
                terms = losses(step)
            total = torch.stack([term.float() for term in terms.values()]).sum()
            optimizer.zero_grad()
            scaler.scale(total).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
        scaler.step(optimizer)
        scaler.update()

        steps_since_validation += 1
        unread[step] = {name: term.detach() for name, term in terms.items()}
        ends_epoch = recipe.schedule == "plateau" and step % steps_per_epoch == 0
        validates = step % interval == 0 or step == recipe.steps
        if ends_epoch or validates or len(unread) == MAX_UNREAD_STEPS:
            for name, value in _read(unread, runtime):
                sums[name] += value
                progress["epoch_loss"] += value
            unread.clear()
        if not isinstance(schedule, lr_scheduler.ReduceLROnPlateau):
            schedule.step()
        elif ends_epoch:
            schedule.step(progress["epoch_loss"])
            progress["epoch_loss"] = 0.0

        if validates:
            network.eval()
            with torch.no_grad():
                validation = score()
            if validation >= progress["best_score"]:
                progress["best"] = deepcopy(network.state_dict())
                progress["best_score"] = validation
            means = {name: value / steps_since_validation for name, value in sums.items()}
            progress["curves"].append({"step": step, "validation": validation, **means})
            progress["step"] = step
            steps_since_validation = 0
            sums.clear()
            bar.set_postfix(validation=f"{validation:.3f}")
            _save(
                checkpoint, {name: part.state_dict() for name, part in parts.items()} | {"progress": progress}
            )
            _write_curves(folder, progress["curves"])

    plots.curves(progress["curves"]).savefig(folder / "curves.png")
    network.load_state_dict(progress["best"])
    network.eval()


def _read(losses: Mapping[int, Mapping[str, Tensor]], runtime: Runtime) -> Iterator[tuple[str, float]]:
    """Yield the name and value of each loss of some steps, or raise an error if one is not finite."""
    for step, terms in losses.items():
        for name, term in terms.items():
            if not math.isfinite(value := term.item()):
                remedy = ', or set precision = "bfloat16"' if runtime.precision == torch.float16 else ""
                raise UserError(
                    f"Training diverged at step {step}. Lower the recipe's learning_rate{remedy}."
                )
            yield name, value


@contextmanager
def _cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """Have cuDNN time its algorithms for each new shape. `cudnn.flags` would reset its other settings."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _optimizer(network: nn.Module, recipe: NetworkRecipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(
            network.parameters(), recipe.learning_rate, 0.9, weight_decay=recipe.weight_decay, fused=True
        )
        # Fused SGD leaves its momentum uninitialised if the gradient scaler skips the first step, as it
        # often does in float16.
        for parameter in network.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    return torch.optim.AdamW(
        network.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )


def _schedule(optimizer: torch.optim.Optimizer, recipe: NetworkRecipe) -> lr_scheduler.LRScheduler:
    steps = recipe.steps
    match recipe.schedule:
        case "plateau":  # Yuan et al.: times 0.9 when the training loss has not fallen for ten epochs.
            return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=9)
        case "steps":  # Yuan et al.: a tenth at 50,000 and at 70,000 of 80,000 steps.
            return lr_scheduler.MultiStepLR(optimizer, [5 * steps // 8, 7 * steps // 8], 0.1)
        case "cosine":
            return lr_scheduler.LambdaLR(
                optimizer,
                lambda step: min(20 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2),
            )


def _save(checkpoint: Path, state: dict[str, Any]) -> None:
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    partial = checkpoint.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(checkpoint)


def _write_curves(folder: Path, curves: list[dict[str, float]]) -> None:
    with (folder / "curves.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for point in curves for name in point)))
        writer.writeheader()
        writer.writerows(curves)
