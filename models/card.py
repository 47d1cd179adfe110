"""A bundle is a folder with safetensors weights and a card that says what they are and how good."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import platformdirs
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from models.errors import ScopeNodeError

CARD_FILE = "card.json"
WEIGHTS_FILE = "weights.safetensors"
PATIENTS_FILE = "patients.txt"
"""This file has the training manifest's patient names. They may identify people, so no export holds it."""

PUT_TOGETHER = ", put together from stills"
"""A measure with this ending rests on no real examinations. No threshold is checked against it."""

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
# A label fits a DICOM long string and a file name.
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,39}$")]
# The name has no colon, since timm would take what precedes one for a place to download from.
TimmName = Annotated[str, Field(pattern=r"^[\w.-]+$")]


class BundleError(ScopeNodeError):
    """A bundle cannot be used. The message names the cause and the remedy."""


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Backbone(Section):
    """A backbone is a set of public timm weights, which a bundle names but does not hold."""

    name: TimmName
    revision: str
    sha256: Sha256
    licence: str
    repository: str | None = None
    """The weights are from this hub repository, if not from timm's own. A local file has no revision."""
    normalisation: tuple[tuple[float, float, float], tuple[float, float, float]] | None = None
    """These are the means and deviations of red, green and blue, if not ImageNet's."""

    @property
    def path(self) -> Path:
        return backbone_cache() / f"{self.sha256}.safetensors"


PINNED_BACKBONES = {
    backbone.name: backbone
    for backbone in [
        Backbone(
            name="convnext_tiny.fb_in22k",
            revision="342f2588bb2ea79d793d0712c9be16ec6ae0149a",
            sha256="2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b",
            licence="Apache-2.0 (ConvNeXt, Meta AI; trained on ImageNet-22k)",
        ),
        Backbone(
            name="resnet50.a1_in1k",
            revision="767268603ca0cb0bfe326fa87277f19c419566ef",
            sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
            licence="Apache-2.0 (timm; trained on ImageNet-1k)",
        ),
        Backbone(
            name="vit_small_patch14_dinov2.lvd142m",
            revision="4610ca143709d58a633b6397a74412c2c3842454",
            sha256="04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
            licence="Apache-2.0 (DINOv2, Meta AI)",
        ),
    ]
}


class KnownBackbones(Mapping[str, Backbone]):
    """This mapping has the pinned backbones, and those that were added to the user's cache, by name."""

    def __getitem__(self, name: str) -> Backbone:
        if name in PINNED_BACKBONES:
            return PINNED_BACKBONES[name]
        if name not in list(self):
            raise KeyError(name)
        return Backbone.model_validate_json(self._record(name).read_bytes())

    def __iter__(self) -> Iterator[str]:
        yield from PINNED_BACKBONES
        yield from sorted(path.stem for path in (backbone_cache() / "backbones").glob("*.json"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def add(self, backbone: Backbone) -> None:
        record = self._record(backbone.name)
        record.parent.mkdir(exist_ok=True)
        partial = record.with_name(f".{uuid.uuid4().hex}")
        partial.write_text(backbone.model_dump_json())
        partial.replace(record)

    def _record(self, name: str) -> Path:
        return backbone_cache() / "backbones" / f"{name}.json"


BACKBONES = KnownBackbones()


class Architecture(Section):
    """An architecture says how to build one network, and what pictures it reads."""

    encoder: TimmName
    """This is the encoder's name in timm."""
    options: dict[str, int | list[int]] = {}
    backbone: Backbone | None = None
    """The encoder starts from these public weights."""
    frozen: bool = False
    """The encoder keeps its public weights, and the bundle does not hold them."""
    blocks: tuple[int, ...] = Field(min_length=1)
    input_size: tuple[PositiveInt, PositiveInt]
    """The size is in rows and columns."""
    keep_aspect: bool = False
    """Pad a picture to the input size, rather than stretch it."""
    colour_features: bool = False
    """Add a grid of each patch's colour, which an encoder that learnt from photographs mostly disregards."""
    width: int = Field(0, ge=0)
    """The layers that follow the encoder have this many channels."""
    input_dropout: float = Field(0, ge=0, lt=1)
    """Training hid each input of a case classifier this often. Above zero, it copes with missing ones."""
    additive: bool = False
    """A case classifier adds a term for each picture to a model of the clinical data alone."""
    inputs: tuple[str, ...] | None = None
    """A case classifier learnt these inputs, and uses no others. None stands for all."""
    targets: tuple[str, ...] | None = None
    """A case classifier learnt these outputs. None stands for its main output alone."""
    sensitivity: float | None = Field(None, gt=0, le=1)
    """A case classifier's thresholds gave this sensitivity on training's own validation cases."""
    excludes_cancer: bool = False
    """Cases with cancer or glandular cytology were left out of training."""


class Figure(Section):
    """A figure is a measure on held-out images, with its 95% interval."""

    output: str
    name: str
    value: float
    low: float
    high: float
    baseline: float | None = None
    patients: int | None = None
    """The figure rests on this many patients: for a sensitivity, those with the disease."""

    @property
    def clears_baseline(self) -> bool:
        return self.baseline is not None and self.low > self.baseline

    def __str__(self) -> str:
        baseline = "" if self.baseline is None else f"; trivial baseline {self.baseline:.2f}"
        interval = f"95% interval {self.low:.2f} to {self.high:.2f}{baseline}"
        return f"{self.output}, {self.name}: {self.value:.2f} ({interval})"


class Source(Section):
    """A source credits a data set that a bundle learnt from."""

    name: str
    credit: str
    terms: str


class TrainingData(Section):
    """This section says what a bundle learnt from."""

    real_images: int
    generated_images: int
    patients: int
    sources: tuple[Source, ...]
    fingerprints: tuple[str, ...]
    """A fingerprint is the start of an image's SHA-256. An evaluation leaves out the images named here."""
    pseudonyms: tuple[str, ...] = ()
    """These are the patients' pseudonyms, where ScopeNode gave them. Other names may identify a person."""


class Inheritance(Section):
    """An inheritance says from which bundle a network was taken over unchanged, and what it serves."""

    bundle: str
    outputs: tuple[str, ...]


class Card(Section):
    """A model card describes a bundle: its networks, its training data and how well it did."""

    format: Literal[1] = 1
    name: Label
    version: Label
    pipeline: Label
    outputs: dict[str, str]
    """Each output that is served has its meaning here."""
    limits: tuple[str, ...]
    method: str
    figures: tuple[Figure, ...] = Field(min_length=1)
    preprocessing: str
    screen: Architecture | None = None
    """This network declines unsuitable pictures. A plug-in that builds its own networks may name none."""
    networks: dict[str, Architecture] = {}
    inherited: dict[str, Inheritance] = {}
    """These networks, and their figures, come from other bundles."""
    thresholds: dict[str, float]
    """These are only for the reader: the weights hold the values that are used."""
    weights_sha256: Sha256
    training_data: TrainingData

    @field_validator("outputs")
    @classmethod
    def _without_acetowhite_sites(cls, outputs: dict[str, str]) -> dict[str, str]:
        """Drop the acetowhite sites of stored cards: only a detector of grades may suggest a biopsy."""
        return {name: meaning for name, meaning in outputs.items() if name != "Acetowhite sites"}

    @property
    def backbones(self) -> set[Backbone]:
        """Return the public weights that serving needs."""
        parts = [self.screen, *self.networks.values()]
        return {part.backbone for part in parts if part and part.frozen and part.backbone}

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def separable_outputs(self) -> list[tuple[str, ...]]:
        """List the groups of outputs that the others can do without: inherited ones, and further targets."""
        further = [target for each in self.networks.values() for target in (each.targets or ())[1:]]
        groups = [each.outputs for each in self.inherited.values()]
        return groups + [(target,) for target in further if target in self.outputs]

    def without_outputs(self, outputs: Collection[str]) -> Self:
        """Return the card of the same weights under another name, less some of the separable outputs."""
        dropped = {name for name, each in self.inherited.items() if set(each.outputs) <= set(outputs)}
        tag = hashlib.sha256(repr(sorted(outputs)).encode()).hexdigest()[:4]
        changes = {
            "name": f"{self.name[:30]}-part-{tag}",
            "outputs": {name: meaning for name, meaning in self.outputs.items() if name not in outputs},
            "figures": tuple(each for each in self.figures if each.output not in outputs),
            "limits": (*self.limits, f"It is {self.title} without {' and '.join(sorted(outputs))}."),
            "networks": {name: each for name, each in self.networks.items() if name not in dropped},
            "inherited": {name: each for name, each in self.inherited.items() if name not in dropped},
        }
        return self.model_copy(update=changes)

    def without_fingerprints(self) -> Self:
        data = self.training_data.model_copy(update={"fingerprints": (), "pseudonyms": ()})
        return self.model_copy(update={"training_data": data})


@dataclass(frozen=True)
class Bundle:
    """A bundle is a folder whose card has been read, and whose weights have been checked against it."""

    folder: Path
    card: Card
    checksum: str
    """The checksum is the SHA-256 of the card, which in turn holds the checksums of all weights."""

    @classmethod
    def open(cls, folder: Path, pipeline: str | None = None, checksum: str | None = None) -> Self:
        """Read the card, and check that the weights beside it are the ones that it describes."""
        remedy = "Copy the whole bundle again, or train a new one with `scopenode train`."
        try:
            text = (folder / CARD_FILE).read_bytes()
            card = Card.model_validate_json(text)
            weights_sha256 = file_sha256(folder / WEIGHTS_FILE)
        except OSError as error:
            raise BundleError(f"Cannot read {error.filename}: {error.strerror}. {remedy}") from error
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "file"
            raise BundleError(
                f"{folder / CARD_FILE} is no card ({place}: {fault['msg']}). {remedy}"
            ) from error
        if pipeline not in (None, card.pipeline):
            raise BundleError(f"{folder} is a {card.pipeline} bundle. Set it as bundles.{card.pipeline}.")
        if weights_sha256 != card.weights_sha256:
            raise BundleError(f"The weights in {folder} do not match their card's checksum. {remedy}")
        bundle = cls(folder, card, hashlib.sha256(text).hexdigest())
        if checksum not in (None, bundle.checksum):
            raise BundleError(f"The card in {folder} has changed since it was installed. Install it again.")
        return bundle

    def copy_to(self, folder: Path) -> None:
        copy_checked(self.folder / WEIGHTS_FILE, folder / WEIGHTS_FILE, self.card.weights_sha256)
        copy_checked(self.folder / CARD_FILE, folder / CARD_FILE, self.checksum)


def backbone_cache() -> Path:
    return platformdirs.user_cache_path("scopenode")


def copy_backbones(
    backbones: Iterable[Backbone], source: Path | None = None, target: Path | None = None
) -> None:
    """Copy those of the backbones that `source` has. Either folder defaults to the user's cache."""
    if target is None:
        backbone_cache().mkdir(parents=True, exist_ok=True)
    for backbone in backbones:
        if (file := (source or backbone_cache()) / backbone.path.name).is_file():
            copy_checked(file, (target or backbone_cache()) / file.name, backbone.sha256)


def copy_checked(source: Path, target: Path, sha256: str) -> None:
    """Copy a file, so that `target` is either whole, synced and of that checksum, or as it was."""
    if target.is_file() and file_sha256(target) == sha256:
        return
    target.parent.mkdir(exist_ok=True)  # But no parents: they may be a spool that is not mounted.
    partial = target.with_name(f".{uuid.uuid4().hex}")
    try:
        shutil.copyfile(source, partial)
        if file_sha256(partial) != sha256:
            raise BundleError(f"{source} does not match its checksum. Copy or install it again.")
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def check_installed(backbones: Iterable[Backbone]) -> None:
    """Raise a `BundleError` if this machine lacks one of the backbones."""
    for backbone in backbones:
        if not backbone.path.is_file():
            name = backbone.name
            raise BundleError(f"The backbone {name} is not installed. Run `scopenode models install {name}`.")


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
