"""This module reads settings from a TOML file, SCOPENODE_* variables and flags, each overriding the last."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import click
from pydantic import Field, field_validator, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError
lazy from pydicom.datadict import tag_for_keyword

from dicom_node.errors import UserError
from dicom_node.settings.laboratory import Laboratory
from dicom_node.settings.oidc import Oidc
from dicom_node.settings.peers import AeTitle, Destination, Hl7Sender, Host, Port, Sender, Syslog, Table, Tls
from dicom_node.settings.toml_file import explaining_faults, read_toml
from models.plugins import PIPELINES, PipelineName, one_of, reference_folder

Words = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]


class Rule(Table):
    """A routing rule applies to an image if each attribute in `when` contains one of its words."""

    when: dict[str, Words] = Field(min_length=1)
    pipeline: Annotated[str, one_of(*PIPELINES, "hold", "ignore")]

    @field_validator("when", mode="before")
    @classmethod
    def _keywords_and_lists(cls, when: Any) -> Any:
        if not isinstance(when, dict):
            return when
        if unknown := [keyword for keyword in when if tag_for_keyword(keyword) is None]:
            raise ValueError(f"{unknown[0]} is not a DICOM keyword, such as StudyDescription")
        return {keyword: [words] if isinstance(words, str) else words for keyword, words in when.items()}


class Settings(BaseSettings):
    """The settings configure a node, its workers and its commands. docs/settings.md describes each."""

    model_config = SettingsConfigDict(env_prefix="SCOPENODE_", frozen=True)

    ae_title: AeTitle = "SCOPENODE"
    pipeline_ae_titles: dict[AeTitle, PipelineName] = {"SCOPENODE_UC": "uc", "SCOPENODE_COLPO": "colposcopy"}
    host: Host = "127.0.0.1"
    port: Port = 11112
    hl7_port: Port | None = None
    hl7_senders: tuple[Hl7Sender, ...] = ()
    http_host: Host = "127.0.0.1"
    http_port: Port = 8080
    http_certificate: Path | None = None
    http_private_key: Path | None = None
    console_url: str | None = Field(None, pattern=r"^https?://[^/\s]+/?$")
    viewer_url: str | None = Field(
        None, pattern=r"^\w+://([^{}\s]|\{(study_uid|accession_number|patient_id)\})+$"
    )
    oidc: Oidc | None = None
    session_minutes: float = Field(30, gt=0, le=720)
    quiet_period: float = Field(30, gt=0, le=86400)
    idle_timeout: float = Field(3600, gt=0, le=7 * 86400)
    receivers: int | None = Field(None, ge=0, le=64)
    video_sample_rate: float = Field(1, gt=0, le=60)
    senders: tuple[Sender, ...] = ()
    destinations: tuple[Destination, ...] = ()
    tls: Tls = Tls()
    laboratory: Laboratory = Laboratory()
    rules: tuple[Rule, ...] = ()
    bundles: dict[PipelineName, Path] = {}
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    threads: int | None = Field(None, ge=1, le=1024)
    worker_processes: int | None = Field(None, ge=1, le=64)
    data_dir: Path = Path("scopenode-data")
    spool_dir: Path | None = None
    purge_after_days: float = Field(30, ge=0, le=36500)
    expire_after_days: float = Field(90, ge=0, le=36500)
    audit_checkpoints: Path | None = None
    audit_key: Path | None = None
    syslog: Syslog | None = None
    database_url: str | None = Field(None, pattern=r"^postgresql(\+psycopg)?://", repr=False)
    broker_url: str | None = Field(None, pattern=r"^rediss?://", repr=False)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]*))?", device):
            raise ValueError('write "auto", "cpu", "cuda", or "cuda:1" for the second GPU')
        return device

    @field_validator("destinations")
    @classmethod
    def _distinct(cls, destinations: tuple[Destination, ...]) -> tuple[Destination, ...]:
        titles = [title for each in destinations for title in (each.ae_title, each.former_ae_title) if title]
        if len(set(titles)) < len(titles):
            raise ValueError("two destinations share an AE title")
        return destinations

    @model_validator(mode="after")
    def _can_use_tls(self) -> Self:
        peers: list[Sender | Destination | Hl7Sender] = [*self.senders, *self.destinations, *self.hl7_senders]
        if not self.tls.certificate and any(peer.tls for peer in peers):
            raise ValueError("a peer has tls = true, so [tls] needs a certificate, key and authority")
        return self

    @classmethod
    def load(cls, config: Path | None = None, **flags: Any) -> Self:
        """Read the settings.

        Relative paths in the file start at its folder, and all others at the working directory.
        """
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

        paths = {name: anchor(name, value) for name, value in self if isinstance(value, Path)}
        tls = self.tls.model_copy(update={name: anchor("tls", path) for name, path in self.tls if path})
        bundles = {pipeline: anchor("bundles", path) for pipeline, path in self.bundles.items()}
        return self.model_copy(update=paths | {"tls": tls, "bundles": bundles})

    @property
    def dicom_destinations(self) -> list[Destination]:
        """Return the destinations that have studies, which those that speak HL7 do not."""
        return [destination for destination in self.destinations if not destination.hl7]

    @property
    def spool(self) -> Path:
        return self.spool_dir or self.data_dir / "spool"

    @property
    def checkpoints_file(self) -> Path:
        return self.audit_checkpoints or self.data_dir / "audit-checkpoints.txt"

    def bundle_folder(self, pipeline: PipelineName) -> Path:
        """Return the folder of the bundle that serves a pipeline until another is activated."""
        return self.bundles.get(pipeline) or reference_folder(pipeline)
