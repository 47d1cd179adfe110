"""This module lets a new bundle keep or fine-tune the networks of another."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from safetensors.torch import load_file
from torch import Tensor

from models.card import WEIGHTS_FILE, Bundle, Card, Inheritance
from training.bundle_files import patients_of
from training.data.manifest import Sample
from training.recipe import NetworkRecipe

SHAPING_KEYS = {
    *("encoder", "options", "backbone", "frozen", "blocks"),
    *("input_size", "keep_aspect", "colour_features", "width", "additive"),
}
"""These keys of an architecture decide what its weights mean."""


@dataclass
class Parent:
    """A parent is the bundle from which a new one takes the networks that it does not replace."""

    bundle: Bundle
    fine_tunes: bool
    """The networks that are trained start from the parent's too."""

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        return load_file(self.bundle.folder / WEIGHTS_FILE)

    def tunes(self, name: str) -> bool:
        """Tell whether training starts a network from the parent's."""
        return self.fine_tunes and name in self.bundle.card.networks

    def shaped(self, name: str, recipe: NetworkRecipe) -> NetworkRecipe:
        """Give a network that is fine-tuned the parent's architecture, and leave the recipe its training."""
        if not self.tunes(name):
            return recipe
        architecture = self.bundle.card.networks[name]
        changes = {key: getattr(architecture, key) for key in SHAPING_KEYS}
        if recipe.method == "probe" and (architecture.width or not architecture.frozen):
            changes["method"] = "supervised"
        return recipe.model_copy(update=changes)

    def weights_of(self, name: str) -> dict[str, Tensor]:
        """Return one network's weights, under the names that the network gives them."""
        prefix = f"{name}."
        return {
            key.removeprefix(prefix): each for key, each in self._weights.items() if key.startswith(prefix)
        }

    def stored_weights(self, names: Collection[str]) -> dict[str, Tensor]:
        """Return some networks' weights, under the names that a bundle gives them."""
        return {key: each for key, each in self._weights.items() if key.partition(".")[0] in names}

    def known_patients(self, samples: Sequence[Sample], hashes: Sequence[str]) -> set[str]:
        """Return the samples' patients that the parent was trained with, by name or by image."""
        names = patients_of(self.bundle)
        images = set(self.bundle.card.training_data.fingerprints)
        pairs = zip(samples, hashes, strict=True)
        return {each.patient for each, image in pairs if each.patient in names or image in images}

    def kept(
        self, replaced: Collection[str], outputs_of: Mapping[str, Collection[str]]
    ) -> dict[str, Inheritance]:
        """Return the parent's networks that are not among `replaced`, with what each serves."""
        card = self.bundle.card
        kept = {}
        for name in card.networks:
            outputs = tuple(each for each in card.outputs if each in outputs_of.get(name, ()))
            if outputs and name not in replaced:
                kept[name] = card.inherited.get(name) or Inheritance(bundle=card.title, outputs=outputs)
        return kept

    def bequeath(self, card: Card, kept: Mapping[str, Inheritance]) -> Card:
        """Add to a new card the networks that it keeps, and the parent's data if it uses any network."""
        own = self.bundle.card
        tuned = [name for name in card.networks if self.tunes(name)]
        if not kept and not tuned:
            return card
        outputs = [output for each in kept.values() for output in each.outputs]
        method = [card.method, *(f"The {name} started from that of {own.title}." for name in tuned)]
        method += [
            f"{' and '.join(each.outputs)}: kept from {each.bundle}, whose figures are from its own data."
            for each in kept.values()
        ]
        new = card.training_data
        old = own.training_data
        data = {
            "patients": new.patients + old.patients,
            "sources": tuple(dict.fromkeys(new.sources + old.sources)),
            "fingerprints": tuple(sorted({*new.fingerprints, *old.fingerprints})),
            "pseudonyms": tuple(sorted({*new.pseudonyms, *old.pseudonyms})),
        }
        figures = [each for each in card.figures if each.output not in outputs]
        figures += [each for each in own.figures if each.output in outputs]
        further_limits = [each for each in own.limits if each not in card.limits]
        changes = {
            "outputs": card.outputs | {output: own.outputs[output] for output in outputs},
            "networks": card.networks | {name: own.networks[name] for name in kept},
            "inherited": dict(kept),
            "figures": tuple(figures),
            "method": " ".join(method),
            "limits": (*card.limits, *(f"From {own.title}: {each}" for each in further_limits)),
            "training_data": new.model_copy(update=data),
        }
        return card.model_copy(update=changes)
