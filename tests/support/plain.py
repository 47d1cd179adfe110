"""Bundles without the fast path, to measure that against."""

import torch
from safetensors.torch import save_file

from models.card import CARD_FILE, WEIGHTS_FILE, Bundle, file_sha256, reference_folder
from models.colposcopy.outputs import AREAS, HSIL_SITES, LSIL
from models.colposcopy.pipeline import ColposcopyPipeline
from models.nets.encoder import Encoder, TimmReader, public_network
from models.pipeline import as_trained
from models.runtime import DEVICE
from models.screen import Screen


def plain_pipeline(bundle):
    """timm's and torchvision's own networks, eager and in fp32."""
    pipeline = as_trained(bundle)
    for encoder in pipeline.weights.modules():
        if isinstance(encoder, Encoder) and (spec := encoder.architecture).frozen:
            encoder.read = (
                TimmReader(public_network(spec.backbone, spec.input_size)).eval().to(DEVICE).forward
            )
    return pipeline


def untrained_paper_bundle(folder):
    """The five full-size networks, which do the work of trained ones, behind a screen that passes all."""
    from training.fit.task import initialised
    from training.recipe import Recipe

    recipe = Recipe.read("colposcopy", "paper")
    architectures = {name: each.architecture for name, each in recipe.networks.items()}
    networks = {
        name: initialised(lambda name=name: ColposcopyPipeline.network_types[name](architectures[name]), 0)
        for name in architectures
    }
    screen = Screen(recipe.screen.architecture)
    screen.max_distance.fill_(torch.inf)
    screen.other_anatomy.load_state_dict({"weight": 0 * screen.other_anatomy.weight, "bias": -torch.ones(1)})
    weights = ColposcopyPipeline(screen, networks, []).weights.state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: each.contiguous() for name, each in weights.items()}, folder / WEIGHTS_FILE)
    changes = {
        "name": "untrained-paper",
        "outputs": dict.fromkeys([LSIL, *AREAS.values(), *HSIL_SITES.values()], "nothing."),
        "screen": recipe.screen.architecture,
        "networks": architectures,
        "weights_sha256": file_sha256(folder / WEIGHTS_FILE),
    }
    card = Bundle.open(reference_folder("colposcopy")).card.model_copy(update=changes)
    (folder / CARD_FILE).write_text(card.model_dump_json())
    return Bundle.open(folder)
