"""This module defines the settings for single sign-on."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StringConstraints

from dicom_node.settings.peers import Table

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _issuer(url: str) -> str:
    if not re.fullmatch(r"(https://[\w.:\[\]-]+|http://(localhost|127\.0\.0\.1)(:\d+)?)(/[^\s?#]*)?", url):
        raise ValueError("write it like https://login.example/realms/hospital; only loopback may use http")
    return url


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError("give the whole path, from /")
    return path


class Group(Table):
    """This table gives the members of one of the provider's groups a role."""

    name: Name
    role: Literal["viewer", "reviewer", "clinician", "administrator"]
    origins: tuple[Name, ...] = Field((), min_length=1)
    """The role holds only for studies from these AE titles and accounts. Left out, it holds for all."""


class Oidc(Table):
    """This table names an OpenID Connect provider, and says which of its groups get which role."""

    issuer: Annotated[str, AfterValidator(_issuer)]
    client_id: Name
    client_secret: str = Field("", repr=False)
    authority: Annotated[Path, AfterValidator(_absolute)] | None = None
    """This PEM file holds the authority that signs the provider's certificate, in place of the system's."""
    scopes: tuple[Name, ...] = ("profile",)
    groups_claim: Name = "groups"
    full_name_claim: Name = "name"
    always_ask: bool = False
    """The provider is to ask for credentials at every login, as a shared workstation needs."""
    groups: tuple[Group, ...] = Field(min_length=1)

    def grant(self, member_of: Collection[str]) -> Group | None:
        """Return the first listed group of a person, with the origins of all their groups of that role.

        Groups of other roles add none, or a viewer of all studies who signs for one room could sign for all.
        """
        own = [group for group in self.groups if group.name in member_of]
        if not own:
            return None
        limits = [group.origins for group in own if group.role == own[0].role]
        origins = tuple(sorted(set().union(*limits))) if all(limits) else ()
        return own[0].model_copy(update={"origins": origins})
