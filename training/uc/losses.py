"""This module has Harada et al.'s losses, with their gradient routing.

A missing label is -1, and is skipped.
"""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

MISSING = -1


def classification_loss(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the cross-entropy of the labelled images. A single logit stands for two classes."""
    if logits.shape[1] == 1:
        logits = functional.pad(logits, (1, 0))
    each = functional.cross_entropy(logits.float(), labels, weights, ignore_index=MISSING, reduction="none")
    return _labelled_mean(each, labels)


def discriminative_loss(discriminator: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
    """Return the loss that trains the discriminator, and nothing before it."""
    return classification_loss(discriminator(features.detach()), labels)


def adversarial_loss(discriminator: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
    """Return the loss that moves the features towards a uniform answer from the frozen discriminator.

    Equation 1 prints this without the minus sign, which would drive it away from uniform.
    """
    # These are copies, so that the discriminator may be updated before the loss is back-propagated.
    frozen = {name: parameter.detach().clone() for name, parameter in discriminator.named_parameters()}
    logits = functional_call(discriminator, frozen, (features,))
    return _labelled_mean(-logits.float().log_softmax(dim=1).sum(dim=1), labels)


def ordinal_loss(triplets: Tensor, margin: float) -> Tensor:
    """Return equation 2, by which an image lies nearer to the next than to the one after that.

    `triplets` is triplets x 3 x features.
    """
    first, second, third = triplets.float().unbind(dim=1)
    return functional.relu((first - second).square().sum(1) - (first - third).square().sum(1) + margin).mean()


def mayo_loss(severity: Tensor, cut_points: Tensor, grades: Tensor) -> Tensor:
    """Return the cross-entropy of one question for each cut point: is the grade above it?"""
    above = (grades[:, None] > torch.arange(len(cut_points), device=grades.device)).float()
    each = functional.binary_cross_entropy_with_logits(severity - cut_points, above, reduction="none")
    return _labelled_mean(each.mean(dim=1), grades)


def _labelled_mean(losses: Tensor, labels: Tensor) -> Tensor:
    labelled = labels != MISSING
    return (losses * labelled).sum() / labelled.sum().clamp(min=1)
