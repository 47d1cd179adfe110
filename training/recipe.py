"""A recipe is a TOML file that fixes everything about a training run but its data. See docs/training.md."""

from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from dicom_node.errors import UserError
from dicom_node.settings.toml_file import explaining_faults, read_toml
from models.card import BACKBONES, Architecture, Label, Section, Source
from models.plugins import PipelineName, training_package

Augmentation = Literal["none", "rotation", "weak", "colour", "device"]


class NetworkRecipe(Architecture):
    """A network recipe is an architecture, and the settings with which it is trained."""

    method: Literal["supervised", "pseudo-label", "fixmatch", "probe"] = "supervised"
    augmentation: Augmentation = "colour"
    occlusion: bool = False
    copies: PositiveInt = 5
    steps: PositiveInt = 1000
    validations: PositiveInt = 20
    batch_size: int = Field(16, ge=2)
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["cosine", "plateau", "steps"] = "cosine"
    balanced: bool = False

    tolerance: float = Field(1.35, ge=1)

    location_weight: NonNegativeFloat = 0
    adversarial_weight: NonNegativeFloat = 0
    order_weight: NonNegativeFloat = 0
    margin: NonNegativeFloat = 1
    triplets_within: Literal["examination", "segment"] = "examination"
    unlabelled_weight: NonNegativeFloat = 1
    mayo_weight: NonNegativeFloat = 0
    indeterminate: tuple[float, float] = (0.4, 0.6)

    positive_weight: PositiveFloat = 1
    loss: Literal["focal", "cross-entropy"] = "cross-entropy"
    threshold: float | None = Field(None, gt=0, lt=1)
    leave_empty: float = Field(0, ge=0, lt=1)

    @model_validator(mode="before")
    @classmethod
    def _with_backbone(cls, values: Any) -> Any:
        """Add the public weights that an encoder's tag asks for, as in resnet50.a1_in1k."""
        if isinstance(values, dict) and "." in str(values.get("encoder")) and not values.get("backbone"):
            if values["encoder"] not in BACKBONES:
                raise ValueError(
                    f"the encoders with public weights are {', '.join(BACKBONES)}, "
                    "and `scopenode models install` adds others"
                )
            return values | {"backbone": BACKBONES[values["encoder"]]}
        return values

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.frozen and not self.backbone:
            raise ValueError("a frozen encoder needs public weights")
        if self.method == "probe" and (self.width or not self.frozen):
            raise ValueError("a probe needs frozen = true and width = 0")
        if not 0 < self.indeterminate[0] <= 0.5 <= self.indeterminate[1] < 1:
            raise ValueError("the indeterminate band must include 0.5")
        return self

    @property
    def architecture(self) -> Architecture:
        """Return the part of the recipe that a card records."""
        return Architecture(**{name: getattr(self, name) for name in Architecture.model_fields})


class Recipe(Section):
    """A recipe says how to split the data, and which networks to train in which way."""

    seed: int = Field(0, ge=0)
    folds: PositiveInt = 1
    shares: tuple[PositiveInt, PositiveInt, PositiveInt] = (8, 1, 1)
    clusters: int = Field(0, ge=0)
    across_devices: bool = False
    generated_images: int = Field(0, ge=0)
    generated_counter_examples: int = Field(12, ge=0)
    screen: NetworkRecipe
    networks: dict[str, NetworkRecipe]

    @classmethod
    def read(cls, pipeline: PipelineName, name: str, **changes: Any) -> Self:
        """Read a recipe from a file, or by the name of one of the pipeline's own."""
        values = merged(_inherited(pipeline, name), changes)
        defaults = values.pop("defaults", {})
        if isinstance(networks := values.get("networks"), dict):
            values["networks"] = {
                key: merged(defaults, each) for key, each in networks.items() if each is not False
            }
        with explaining_faults(f"Bad recipe {name}", "docs/training.md lists what a recipe may hold."):
            return cls.model_validate(values)


class About(Section):
    """This record holds what only the person who trains knows: the bundle's name, and whose data it used."""

    name: Label
    version: Label
    sources: tuple[Source, ...] = ()
    limits: tuple[str, ...] = ()


def merged(base: Any, changes: Any) -> Any:
    """Apply `changes` to `base`, merging tables within tables."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def _recipe_folder(pipeline: PipelineName) -> Path:
    return Path(str(resources.files(training_package(pipeline)))) / "recipes"


def _inherited(pipeline: PipelineName, name: str, own_only: bool = False) -> dict[str, Any]:
    own = {path.stem: path for path in sorted(_recipe_folder(pipeline).glob("*.toml"))}
    if name not in own and (own_only or not Path(name).is_file()):
        raise UserError(f"There is no recipe {name}. The {pipeline} recipes are {', '.join(own)}.")
    values = read_toml(own.get(name) or Path(name))
    parent = values.pop("extends", None)
    return dict(merged(_inherited(pipeline, str(parent), own_only=True), values)) if parent else values
