"""This module defines the settings that describe other systems."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)


def _ae_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title.strip()):
        raise ValueError("an AE title has 1 to 16 ASCII characters, and no backslash")
    return title.strip()


def _web_root(url: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[^\s?#]*)?", url):
        raise ValueError("write it like https://pacs.example/dicom-web, with no password in it")
    return url.rstrip("/").removesuffix("/studies")


def _kind(word: object) -> object:
    return {"sr": "SR", "seg": "SEG", "overlay": "overlay", "pdf": "PDF"}.get(str(word).lower(), word)


AeTitle = Annotated[str, AfterValidator(_ae_title)]
Host = Annotated[str, Field(pattern=r"^[\w.:-]+$")]
Port = Annotated[int, Field(ge=1, le=65535)]
ResultKind = Annotated[Literal["SR", "SEG", "overlay", "PDF"], BeforeValidator(_kind)]


class Table(BaseModel):
    """A table is a part of the settings file. An unknown name in it is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Peer(Table):
    """A peer is a DICOM application that the node knows by its AE title."""

    ae_title: AeTitle
    tls: bool = False
    bulk: bool = False
    """The studies of a bulk peer wait for live work."""


class Sender(Peer):
    """A sender sends studies, and takes no results."""

    host: Host


class Destination(Peer):
    """A destination gets results, and can be pulled from. One that speaks DIMSE may also send studies."""

    host: Host | None = None
    port: Port | None = None
    url: Annotated[str, AfterValidator(_web_root)] | None = None
    user: str = ""
    password: str = Field("", repr=False)
    token: str = Field("", pattern=r"^[!-~]*$", repr=False)
    allow_research: bool = False
    signed_only: bool = False
    """It gets a study's results only once a clinician has signed them."""
    results: tuple[ResultKind, ...] = ("SR", "SEG", "overlay")
    origins: tuple[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], ...] = ()
    """It also gets the results of studies from these AE titles and accounts."""
    former_ae_title: AeTitle | None = None
    """It takes over what the node owes to this title."""
    commitment: bool = False
    iocm: bool = False
    retrieve: Literal["get", "move"] = "get"

    @model_validator(mode="after")
    def _one_protocol(self) -> Self:
        if not self.url and not (self.host and self.port):
            raise ValueError("give its host and port, or a DICOMweb url")
        foreign = ["host", "port", "tls", "commitment"] if self.url else ["user", "password", "token"]
        if misplaced := [name for name in foreign if getattr(self, name)]:
            raise ValueError(f"{misplaced[0]} {'does not go with' if self.url else 'needs'} a DICOMweb url")
        return self

    def __str__(self) -> str:
        return f"{self.ae_title}@{self.url or f'{self.host}:{self.port}'}"


class Syslog(Table):
    """This table names the audit record repository to which the audit log is forwarded."""

    host: Host
    port: Port = 6514


class Tls(Table):
    """This table names the node's certificate and key, and the authority that signs those of its peers."""

    certificate: Path | None = None
    key: Path | None = None
    authority: Path | None = None

    @model_validator(mode="after")
    def _trusts_someone(self) -> Self:
        if self.certificate and not self.authority:
            raise ValueError("name the authority too, or any public certificate would be let in")
        return self
