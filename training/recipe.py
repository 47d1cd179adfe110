"""A recipe is a TOML file that fixes everything about a training run but its data."""

from pathlib import Path
from typing import Self

from pydantic import Field

from dicom_node.toml_file import explaining_faults, read_toml
from models.card import Architecture, Label, PipelineName, Section, Source


class Recipe(Section):
    architecture: Architecture
    outputs: dict[str, str]
    threshold: float = Field(gt=0, lt=1)
    limits: tuple[str, ...]
    copies: int = Field(ge=1, description="Views of each image: itself, and randomly altered copies")
    generated_images: int = Field(ge=2)
    folds: int = Field(ge=2)
    seed: int = Field(ge=0)

    @classmethod
    def read(cls, pipeline: PipelineName, path: Path | None = None) -> Self:
        default = Path(__file__).parent / pipeline / "small-data.toml"
        with explaining_faults(f"Bad recipe {path}", f"Start from a copy of {default}."):
            return cls.model_validate(read_toml(path or default))


class About(Section):
    """What only the person who trains knows: the bundle's name, and whose data it learnt from."""

    name: Label
    version: Label
    sources: tuple[Source, ...] = ()
    limits: tuple[str, ...] = ()
