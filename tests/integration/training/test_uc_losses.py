"""Each loss against values worked by hand, and the parameters that it may move."""

from math import log

import pytest
import torch
from torch import nn, tensor

from models.uc.network import UcNetwork
from training.recipe import Recipe
from training.uc import losses
from training.uc.discriminators import Discriminators
from training.uc.losses import MISSING

CPU = torch.device("cpu")
# As logits, these give probabilities of 1/2, 1/4 and 1/4.
HALF_AND_QUARTERS = [log(2), 0.0, 0.0]


def test_classification_is_cross_entropy_over_the_labelled_images():
    logits = tensor([[log(3)], [log(3)], [99.0]])  # A probability of 3/4, twice.
    loss = losses.classification_loss(logits, tensor([1, 0, MISSING]))
    assert loss.item() == pytest.approx((-log(3 / 4) - log(1 / 4)) / 2)
    assert losses.classification_loss(logits, tensor([MISSING] * 3)) == 0


def test_the_discriminative_loss_is_cross_entropy():
    loss = losses.discriminative_loss(nn.Identity(), tensor([HALF_AND_QUARTERS] * 2), tensor([0, 2]))
    assert loss.item() == pytest.approx((log(2) + log(4)) / 2)


def test_the_adversarial_loss_is_least_for_a_uniform_answer():
    def loss(logits):
        return losses.adversarial_loss(
            nn.Identity(), tensor([logits, [9.0, 0, 0]]), tensor([0, MISSING])
        ).item()

    assert loss(HALF_AND_QUARTERS) == pytest.approx(log(2) + 2 * log(4))
    assert loss([0.0, 0, 0]) == pytest.approx(3 * log(3))
    assert loss([0.0, 0, 0]) < loss(HALF_AND_QUARTERS)


def test_the_ordinal_loss_wants_the_next_image_nearer_than_the_one_after():
    violated, satisfied = [[0.0, 0], [3, 4], [1, 2]], [[0.0, 0], [1, 0], [3, 0]]
    assert losses.ordinal_loss(tensor([violated, satisfied]), margin=2).item() == ((25 - 5 + 2) + 0) / 2


def test_the_mayo_loss_asks_about_each_cut_point():
    loss = losses.mayo_loss(tensor([[0.0], [5]]), tensor([-log(3), 0, log(3)]), tensor([1, MISSING]))
    assert loss.item() == pytest.approx(-(log(3 / 4) + log(1 / 2) + log(3 / 4)) / 3)


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("uc", {"encoder", "uc_branch", "uc_classifier"}),
        ("location", {"encoder", "location_branch", "location_classifier"}),
        ("discriminate location", {"location_discriminator"}),
        ("discriminate uc", {"uc_discriminator"}),
        ("hide location", {"encoder", "uc_branch"}),
        ("hide uc", {"encoder", "location_branch"}),
        ("ordinal", {"encoder", "uc_branch"}),
        ("mayo", {"encoder", "uc_branch", "severity", "cut_points"}),
        ("unlabelled", set()),
    ],
)
def test_gradient_routing(name, moved):
    torch.manual_seed(0)
    served = UcNetwork(Recipe.read("uc", "tiny").networks["classifier"].architecture)
    network = Discriminators(served.width, CPU)
    labels = tensor([0, 1, 1])
    none = tensor([MISSING] * 3)
    uc, location, _ = served(served.encoder(torch.rand(3, 3, 64, 64)), torch.ones(3, 1, 64, 64))
    {
        "uc": losses.classification_loss(served.uc_classifier(uc), labels),
        "location": losses.classification_loss(served.location_classifier(location), labels),
        "discriminate location": losses.discriminative_loss(network.location_discriminator, uc, labels),
        "discriminate uc": losses.discriminative_loss(network.uc_discriminator, location, labels),
        "hide location": losses.adversarial_loss(network.location_discriminator, uc, labels),
        "hide uc": losses.adversarial_loss(network.uc_discriminator, location, labels),
        "ordinal": losses.ordinal_loss(uc[None], margin=100),
        "mayo": losses.mayo_loss(served.severity(uc), served.cut_points, labels),
        "unlabelled": losses.classification_loss(served.uc_classifier(uc), none)
        + losses.discriminative_loss(network.uc_discriminator, location, none)
        + losses.adversarial_loss(network.uc_discriminator, location, none),
    }[name].backward()
    parameters = [*served.named_parameters(), *network.named_parameters()]
    changed = [name for name, each in parameters if each.grad is not None and each.grad.any()]
    assert {name.partition(".")[0] for name in changed} == moved


def test_discriminators_learn_by_themselves_and_are_not_fooled_by_shrinking():
    torch.manual_seed(0)
    location = torch.arange(48) % 3
    features = torch.randn(48, 4)
    features[:, 0] = 0.02 * location
    features.requires_grad_()
    discriminators = Discriminators(4, CPU)
    for _ in range(10):
        adversarial = discriminators(features, features, tensor([MISSING] * 48), location)
    assert features.grad is None
    fresh = torch.cat([features[:, :1], torch.randn(48, 3)], dim=1)
    assert (discriminators.location_discriminator(fresh).argmax(dim=1) == location).float().mean() > 0.85
    adversarial.backward()
    assert features.grad.any()
