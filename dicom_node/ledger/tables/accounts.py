"""This module defines the tables of accounts and their credentials, and what each role may do."""

from datetime import datetime
from typing import Literal, get_args

from sqlalchemy import JSON, ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

from dicom_node.ledger.tables.base import Base, now

Role = Literal["viewer", "reviewer", "clinician", "administrator", "sender"]


Right = Literal["view", "review", "sign", "act on studies", "administer", "send images", "send clinical data"]


CredentialKind = Literal["session", "token", "link"]


RIGHTS: dict[Role, set[Right]] = {
    "viewer": {"view"},
    "reviewer": {"view", "review", "send clinical data"},
    "clinician": {"view", "review", "sign", "send clinical data"},
    "administrator": set(get_args(Right)) - {"sign"},
    "sender": {"send images", "send clinical data"},
}
NODE_WIDE_RIGHTS: set[Right] = {"administer", "send images", "send clinical data"}
"""These reach beyond the studies of any origin, so a limited account lacks them whatever its role."""


class Account(Base):
    """An account lets one person or program use the console and its API."""

    __tablename__ = "account"

    name: Mapped[str] = mapped_column(primary_key=True)
    role: Mapped[Role] = mapped_column(String)
    full_name: Mapped[str] = mapped_column(server_default="")
    """A clinician's reports are signed with this name or, if it is empty, with the account's."""
    password_hash: Mapped[str | None]
    origins: Mapped[list[str]] = mapped_column(JSON, default=list, server_default="[]")
    """It is limited to the studies from these AE titles and accounts, unless there are none."""
    issuer: Mapped[str | None]
    subject: Mapped[str | None]
    """The issuer and the subject identify a person who logs in by single sign-on."""

    credentials: Mapped[list[Credential]] = relationship(back_populates="account", cascade="all, delete")

    @property
    def actor(self) -> str:
        """Return the name under which the audit log records this account."""
        return f"account {self.name}"

    @property
    def access(self) -> str:
        """Say in words how the account can log in."""
        if self.issuer:
            return "single sign-on"
        ways = ["password"] if self.password_hash else []
        for each in self.credentials:
            if each.kind != "session":
                validity = "until" if each.expires_at > now() else "expired"
                ways.append(f"{each.kind} {validity} {each.expires_at:%F}")
        return ", ".join(ways) or "no password or token"

    @property
    def is_program(self) -> bool:
        """Tell whether the account is a program's, which logs in by a token and never by a password."""
        return any(each.kind == "token" for each in self.credentials)

    def may(self, right: Right) -> bool:
        """Tell whether the account's role has a right, and its limit leaves it that."""
        return right in RIGHTS[self.role] and not (self.origins and right in NODE_WIDE_RIGHTS)


class Credential(Base):
    """A credential is a browser's session, an API token, or a link that logs in once."""

    __tablename__ = "credential"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    account_name: Mapped[str] = mapped_column(ForeignKey("account.name"), index=True)
    kind: Mapped[CredentialKind] = mapped_column(String)
    issued_at: Mapped[datetime] = mapped_column(default=now)
    expires_at: Mapped[datetime]

    account: Mapped[Account] = relationship(back_populates="credentials", lazy="joined")
