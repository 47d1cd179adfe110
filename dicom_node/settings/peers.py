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

MODALITIES = ("ES", "XC")
"""A search by date asks for studies of these modalities, unless it is told others."""
DIMSE_SETTINGS = ["host", "port", "tls", "commitment"]
DICOM_SETTINGS = ["url", "commitment", "iocm", "catch_up_days", "bulk"]
OAUTH_SETTINGS = ["token_url", "client_id", "client_secret"]
DICOMWEB_SETTINGS = ["user", "password", "token", *OAUTH_SETTINGS, "scope", "proxy"]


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
Modality = Annotated[str, StringConstraints(to_upper=True, pattern=r"^[A-Za-z0-9_]{1,16}$")]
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


class Hl7Sender(Table):
    """An HL7 sender is a host that may send messages, without being a DICOM peer. Its name suffices."""

    host: Host
    tls: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_host(cls, sender: object) -> object:
        return {"host": sender} if isinstance(sender, str) else sender


class Destination(Peer):
    """A destination gets results, and can be pulled from. One that speaks DIMSE may also send studies."""

    host: Host | None = None
    port: Port | None = None
    url: Annotated[str, AfterValidator(_web_root)] | None = None
    hl7: bool = False
    """It gets each report as an HL7 message, at its host and port, and speaks no DICOM."""
    user: str = ""
    password: str = Field("", repr=False)
    token: str = Field("", pattern=r"^[!-~]*$", repr=False)
    token_url: str | None = Field(None, pattern=r"^https?://[\w.:\[\]-]+(/\S*)?$")
    """The node gets and renews its tokens here, by OAuth 2.0 client credentials."""
    client_id: str = ""
    client_secret: str = Field("", repr=False)
    scope: str = ""
    proxy: str | None = Field(
        None, pattern=r"^https?://([^\s/@]+@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?/?$", repr=False
    )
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
    catch_up_days: int = Field(0, ge=0, le=366)
    """The node compares itself with the studies of today and of so many days before, unless this is 0."""
    catch_up_minutes: float = Field(60, gt=0, le=7 * 1440)
    catch_up_modalities: tuple[Modality, ...] = Field(MODALITIES, min_length=1)

    @model_validator(mode="after")
    def _one_protocol(self) -> Self:
        if not self.url and not (self.host and self.port):
            raise ValueError("give its host and port, or a DICOMweb url")
        foreign = DIMSE_SETTINGS if self.url else DICOMWEB_SETTINGS
        if misplaced := [name for name in foreign if getattr(self, name)]:
            raise ValueError(f"{misplaced[0]} {'does not go with' if self.url else 'needs'} a DICOMweb url")
        return self

    @model_validator(mode="after")
    def _fits_hl7(self) -> Self:
        if not self.hl7:
            return self
        if misplaced := [name for name in DICOM_SETTINGS if getattr(self, name)]:
            raise ValueError(f"{misplaced[0]} does not go with hl7")
        if "results" in self.model_fields_set and not set(self.results) <= {"SR", "PDF"}:
            raise ValueError('with hl7, results may hold only "SR" and "PDF"')
        return self

    @model_validator(mode="after")
    def _whole_client_credentials(self) -> Self:
        missing = [name for name in OAUTH_SETTINGS if not getattr(self, name)]
        if missing and (self.scope or missing != OAUTH_SETTINGS):
            raise ValueError(f"OAuth also needs {' and '.join(missing)}")
        if self.token_url and (self.token or self.user):
            raise ValueError("token_url does not go with token or user")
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
