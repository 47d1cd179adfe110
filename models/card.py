"""A bundle is a folder with safetensors weights and a card that says what they are and how good."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

import click
import platformdirs
from pydantic import BaseModel, ConfigDict, Field, ValidationError

PipelineName = Literal["uc", "colposcopy"]
PIPELINES: tuple[PipelineName, ...] = get_args(PipelineName)

CARD_FILE = "card.json"
WEIGHTS_FILE = "weights.safetensors"

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
# Fits a DICOM long string and a file name.
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,39}$")]


class BundleError(click.ClickException):
    """A bundle cannot be used. The message names the cause and the remedy."""


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Backbone(Section):
    """Public timm weights, which the bundle names but does not hold."""

    name: str
    revision: str
    sha256: Sha256
    licence: str

    @property
    def path(self) -> Path:
        return platformdirs.user_cache_path("scopenode") / f"{self.sha256}.safetensors"


class Architecture(Section):
    backbone: Backbone
    input_size: int
    blocks: tuple[int, ...]
    preprocessing: str
    head: str


class Figure(Section):
    """A measure on held-out real images, with its 95% interval."""

    name: str
    value: float
    low: float
    high: float
    baseline: float | None = None

    def __str__(self) -> str:
        baseline = "" if self.baseline is None else f"; trivial baseline {self.baseline:.2f}"
        return f"{self.name}: {self.value:.2f} (95% interval {self.low:.2f} to {self.high:.2f}{baseline})"


class Source(Section):
    name: str
    credit: str
    terms: str


class TrainingData(Section):
    images: int
    patients: int
    generated_images: int
    sources: tuple[Source, ...]


class Card(Section):
    format: Literal[1] = 1
    name: Label
    version: Label
    pipeline: PipelineName
    architecture: Architecture
    outputs: dict[str, str]
    threshold: float = Field(gt=0, lt=1)
    limits: tuple[str, ...]
    training_data: TrainingData
    method: str
    figures: tuple[Figure, ...] = Field(min_length=1)
    weights_sha256: Sha256

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    card: Card
    checksum: str
    """SHA-256 of the card, which holds the checksums of all weights."""

    @classmethod
    def open(cls, folder: Path, pipeline: PipelineName) -> Self:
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
        if card.pipeline != pipeline:
            raise BundleError(f"{folder} is a {card.pipeline} bundle. Set it as bundles.{card.pipeline}.")
        if weights_sha256 != card.weights_sha256:
            raise BundleError(f"The weights in {folder} do not match their card's checksum. {remedy}")
        return cls(folder, card, hashlib.sha256(text).hexdigest())


def reference_folder(pipeline: PipelineName) -> Path:
    return Path(__file__).parent / pipeline / "reference"


def check_installed(backbone: Backbone) -> None:
    if not backbone.path.is_file():
        raise BundleError(f"The backbone {backbone.name} is not installed. Run `scopenode models install`.")


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
