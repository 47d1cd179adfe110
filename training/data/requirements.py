"""This module names the columns that a recipe's networks learn from, and that a manifest lacks."""

from collections.abc import Sequence

from training.data.manifest import Sample
from training.recipe import NetworkRecipe, Recipe


def lacking_columns(pipeline: str, recipe: Recipe, samples: Sequence[Sample]) -> dict[str, list[str]]:
    """Return, for each network that lacks any, the columns that it could learn from and no row fills."""
    lacking_of = {"uc": _lacking_for_uc, "colposcopy": _lacking_for_colposcopy}.get(pipeline)
    if not lacking_of:
        return {}
    lacking = {name: lacking_of(name, network, samples) for name, network in recipe.networks.items()}
    return {name: columns for name, columns in lacking.items() if columns}


def _lacking_for_uc(name: str, recipe: NetworkRecipe, samples: Sequence[Sample]) -> list[str]:
    weights = {
        "uc": 1,
        "mayo": recipe.mayo_weight,
        "location": recipe.location_weight,
        "order": recipe.order_weight,
    }
    wanted = [column for column, weight in weights.items() if weight]
    if not _empty(["examination_mayo"], samples):  # It stands in for the labels of single images.
        wanted = [column for column in wanted if column not in ("uc", "mayo")]
    return _empty(wanted, samples)


def _lacking_for_colposcopy(name: str, recipe: NetworkRecipe, samples: Sequence[Sample]) -> list[str]:
    stain, _, kind = name.partition("_")
    if name == "classifier":
        stains = {each.stain for each in samples}
        lacking = [f"stain {each}" for each in ("acetic", "iodine") if each not in stains]
        return lacking + _empty(["histology", "age", "hpv", "cytology", "zone"], samples)
    if not (stained := [each for each in samples if each.stain == stain]):
        return [f"stain {stain}"]
    return _empty(["region", "histology"] if kind == "detector" else ["region"], stained)


def _empty(columns: Sequence[str], samples: Sequence[Sample]) -> list[str]:
    return [column for column in columns if all(getattr(each, column) is None for each in samples)]
