"""This module gives the unconverted and the full-size bundles that tests and benchmarks compare with."""

import torch
from safetensors.torch import save_file

from models.card import CARD_FILE, WEIGHTS_FILE, Bundle, file_sha256
from models.colposcopy.outputs import AREAS, HSIL_SITES, LSIL
from models.colposcopy.pipeline import ColposcopyPipeline
from models.pipeline import as_trained
from models.plugins import reference_folder
from models.runtime import Runtime
from models.screen import Screen


def plain_pipeline(bundle):
    """Load a bundle's networks unconverted, in eager float32."""
    return as_trained(bundle, Runtime.create(precision="float32"))


def untrained_paper_bundle(folder):
    """The five full-size networks, which do the work of trained ones, behind a screen that passes all."""
    from training.fit.task import initialised
    from training.recipe import Recipe

    runtime = Runtime.create("cpu")
    recipe = Recipe.read("colposcopy", "paper")
    architectures = {name: each.architecture for name, each in recipe.networks.items()}
    networks = {
        name: initialised(
            lambda name=name: ColposcopyPipeline.network_types[name](architectures[name]), 0, runtime
        )
        for name in architectures
    }
    screen = Screen(recipe.screen.architecture)
    screen.max_distance.fill_(torch.inf)
    screen.other_anatomy.load_state_dict({"weight": 0 * screen.other_anatomy.weight, "bias": -torch.ones(1)})
    weights = ColposcopyPipeline(screen, networks, [], runtime=runtime).weights.state_dict()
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
