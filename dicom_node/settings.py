"""Settings, from a TOML file, SCOPENODE_* variables and flags. Each overrides the one before."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import click
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from dicom_node.errors import UserError
from dicom_node.toml_file import explaining_faults, read_toml
from models.card import PipelineName, reference_folder


def _ae_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title.strip()):
        raise ValueError("an AE title has 1 to 16 ASCII characters, and no backslash")
    return title.strip()


AeTitle = Annotated[str, AfterValidator(_ae_title)]
Host = Annotated[str, Field(pattern=r"^[\w.:-]+$")]
Port = Annotated[int, Field(ge=1, le=65535)]
Words = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]


class Sender(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    ae_title: AeTitle
    host: Host


class Destination(Sender):
    """Receives results, and may send studies."""

    port: Port
    allow_research: bool = False

    def __str__(self) -> str:
        return f"{self.ae_title}@{self.host}:{self.port}"


class Rule(BaseModel):
    """Applies to an image if each attribute in `when` contains one of its words."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    when: dict[str, Words] = Field(min_length=1)
    pipeline: Literal[PipelineName, "hold"]

    @field_validator("when", mode="before")
    @classmethod
    def _keywords_and_lists(cls, when: Any) -> Any:
        from pydicom.datadict import tag_for_keyword

        if not isinstance(when, dict):
            return when
        if unknown := [keyword for keyword in when if tag_for_keyword(keyword) is None]:
            raise ValueError(f"{unknown[0]} is not a DICOM keyword, such as StudyDescription")
        return {keyword: [words] if isinstance(words, str) else words for keyword, words in when.items()}


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SCOPENODE_", frozen=True)

    ae_title: AeTitle = "SCOPENODE"
    pipeline_ae_titles: dict[AeTitle, PipelineName] = {"SCOPENODE_UC": "uc", "SCOPENODE_COLPO": "colposcopy"}
    host: Host = "127.0.0.1"
    port: Port = 11112
    http_host: Host = "127.0.0.1"
    http_port: Port = 8080
    quiet_period: float = Field(30, gt=0, le=86400)
    video_sample_rate: float = Field(1, gt=0, le=60)
    senders: tuple[Sender, ...] = ()
    destinations: tuple[Destination, ...] = ()
    rules: tuple[Rule, ...] = ()
    bundles: dict[PipelineName, Path] = {}
    data_dir: Path = Path("scopenode-data")
    spool_dir: Path | None = None
    database_url: str | None = Field(None, pattern=r"^postgresql(\+psycopg)?://", repr=False)
    broker_url: str | None = Field(None, pattern=r"^rediss?://", repr=False)

    @field_validator("destinations")
    @classmethod
    def _distinct(cls, destinations: tuple[Destination, ...]) -> tuple[Destination, ...]:
        if len({destination.ae_title for destination in destinations}) < len(destinations):
            raise ValueError("two destinations share an AE title")
        return destinations

    @classmethod
    def load(cls, config: Path | None = None, **flags: Any) -> Self:
        """Paths in the file start at the file's folder; all others at the working directory."""
        known = {f"SCOPENODE_{name.upper()}" for name in [*cls.model_fields, "config"]}
        for name in os.environ.keys() - known:
            if name.startswith("SCOPENODE_"):
                click.echo(f"Warning: {name} is not a setting, and has no effect.", err=True)
        try:
            values = EnvSettingsSource(cls)()
        except SettingsError as error:
            raise UserError(f"Bad SCOPENODE_* variable: {error}. Write lists and tables as JSON.") from error
        values |= {name: value for name, value in flags.items() if value is not None}
        in_file = {}
        if path := config or os.environ.get("SCOPENODE_CONFIG"):
            in_file = read_toml(Path(path))
        remedy = f"Correct or remove it. The settings are: {', '.join(cls.model_fields)}."
        with explaining_faults(f"Bad settings (from {path or 'flags'} or SCOPENODE_* variables)", remedy):
            settings = cls.model_validate(in_file | values)
        folders = dict.fromkeys(in_file.keys() - values.keys(), Path(path or "").parent)
        return settings._anchored(folders)

    def _anchored(self, folders: dict[str, Path]) -> Self:
        def anchor(name: str, path: Path) -> Path:
            return (folders.get(name, Path()) / path.expanduser()).absolute()

        return self.model_copy(
            update={
                "data_dir": anchor("data_dir", self.data_dir),
                "spool_dir": self.spool_dir and anchor("spool_dir", self.spool_dir),
                "bundles": {pipeline: anchor("bundles", path) for pipeline, path in self.bundles.items()},
            }
        )

    @property
    def spool(self) -> Path:
        return self.spool_dir or self.data_dir / "spool"

    def bundle_folder(self, pipeline: PipelineName) -> Path:
        return self.bundles.get(pipeline) or reference_folder(pipeline)


config_option = click.option(
    "--config", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A TOML file of settings."
)
data_dir_option = click.option(
    "--data-dir", type=click.Path(file_okay=False, path_type=Path), help="The node's folder [scopenode-data]."
)
