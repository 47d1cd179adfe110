"""This module manages the accounts of the console and its API. Secrets are stored only as hashes."""

import hashlib
import re
import secrets
import unicodedata
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache
from typing import NamedTuple

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from dicom_node.errors import UserError
from dicom_node.ledger import audit
from dicom_node.ledger.tables import Account, Credential, now
from dicom_node.ledger.tables.accounts import CredentialKind, Role

LINK_LIFETIME = timedelta(hours=24)
TOKEN_DAYS = 365
MAX_FULL_NAME = 64
"""DICOM allows no more characters in a person's name."""
MAX_ORIGINS = 100
PASSWORD_LENGTHS = range(12, 201)
PROVIDER_ACTOR = "single sign-on"

# These parameters are among those that OWASP recommends for Argon2id.
_HASHER = PasswordHasher(time_cost=3, memory_cost=12 * 1024, parallelism=1)
# One thread does all hashing, since the allocator would keep a hash's memory for each thread.
_hashing = ThreadPoolExecutor(1)


class ProviderUser(NamedTuple):
    """A provider's user is a person as the OpenID Connect provider describes them at one login."""

    issuer: str
    subject: str
    username: str
    full_name: str

    @property
    def account_name(self) -> str:
        """Return a name for their account, whose suffix keeps namesakes apart in labels and the audit log."""
        stem = plain_name(self.username.partition("@")[0][:40])[:40] or "user"
        return f"{stem}@{_digest(f'{self.issuer} {self.subject}')[:8]}"


def plain_name(typed: str) -> str:
    """Return an account name in the form in which it is stored, or "" if it cannot be a name."""
    name = unicodedata.normalize("NFKC", typed).strip().casefold()
    return name if re.fullmatch(r"\w[\w.@-]{0,63}", name) else ""


def add(
    session: Session, name: str, role: Role, actor: str, full_name: str = "", origins: Collection[str] = ()
) -> Account:
    """Add an account, which has no password or token yet."""
    if not plain_name(name):
        raise UserError("A name has 1 to 64 letters, digits and the signs . _ - @, and no spaces.")
    if session.get(Account, plain_name(name)):
        raise UserError(f"The account {name} exists. For a new login link, reset it.")
    account = Account(name=plain_name(name), role=role, full_name=_checked_full_name(full_name))
    session.add(account)
    audit.record(
        session, "account.added", actor=actor, account=account.name, role=role, full_name=account.full_name
    )
    if origins:
        set_origins(session, account, origins, actor)
    return account


def follow_provider(session: Session, user: ProviderUser, role: Role, origins: Collection[str]) -> Account:
    """Return the account of a provider's user, added or changed to what the provider says now."""
    full_name = " ".join(user.full_name.split())
    if not _is_full_name(full_name):  # A name that was cut short would be signed as if it were whole.
        full_name = ""
    account = _of_provider_user(session, user)
    if account is None:
        account = add(session, user.account_name, role, PROVIDER_ACTOR, full_name, origins)
        account.issuer = user.issuer
        account.subject = user.subject
        return account
    stated = {"role": role, "full_name": full_name, "origins": _checked_origins(origins)}
    changes = {name: value for name, value in stated.items() if getattr(account, name) != value}
    for name, value in changes.items():
        setattr(account, name, value)
    if changes:
        audit.record(session, "account.changed", None, PROVIDER_ACTOR, account=account.name, **changes)
    return account


def refuse(session: Session, user: ProviderUser, address: str) -> None:
    """Audit that a provider's user is in no group with a role, and remove any account that they had."""
    account = _of_provider_user(session, user)
    name = account.name if account else user.account_name
    audit.record(session, "login.refused", actor=f"account {name}", subject=user.subject, address=address)
    if account:
        remove(session, account, PROVIDER_ACTOR)


def _of_provider_user(session: Session, user: ProviderUser) -> Account | None:
    return session.scalar(select(Account).filter_by(issuer=user.issuer, subject=user.subject))


def check_local(account: Account) -> None:
    """Refuse to change what the provider decides, or to give its user a way to log in without it."""
    if account.issuer:
        raise UserError(f"{account.name} logs in by single sign-on. Change this at the provider.")


def named(session: Session, name: str) -> Account:
    """Return the account with this name, or raise an error that says that there is none."""
    if account := session.get(Account, plain_name(name)):
        return account
    raise UserError(f"There is no account {name}. Look for its name in the list of accounts.")


def everyone(session: Session) -> list[Account]:
    """List all accounts by name."""
    return list(session.scalars(select(Account).order_by(Account.name)))


def invite(session: Session, account: Account, actor: str) -> str:
    """Issue the code of a link that logs in once."""
    check_local(account)
    if not account.may("view"):
        raise UserError("A sender is a program, and has no use for a password. Issue it a token instead.")
    return issue(session, account, "link", LINK_LIFETIME, actor)


def new_token(
    session: Session, name: str, role: Role, lifetime: timedelta, actor: str, origins: Collection[str] = ()
) -> str:
    """Issue a program's API token in place of its earlier one, and add its account if need be.

    A program has an account of its own, so that the audit log tells it from a person. Without
    `origins`, it keeps any limit that it has.
    """
    account = session.get(Account, plain_name(name)) or add(session, name, role, actor)
    if account.password_hash or account.issuer or any(each.kind != "token" for each in account.credentials):
        raise UserError(f"{name} is a person's account. Give the program a name of its own.")
    if account.role != role:
        _change_role(session, account, role, actor)
    if origins:
        set_origins(session, account, origins, actor)
    revoke(session, account, "token")
    return issue(session, account, "token", lifetime, actor)


def set_role(session: Session, account: Account, role: Role, actor: str) -> None:
    """Give an account another role. A person cannot be a sender, who may open no page."""
    if role == "sender" and not account.is_program:
        raise UserError(f"{account.name} is a person, and only a program can be a sender.")
    _change_role(session, account, role, actor)


def set_full_name(session: Session, account: Account, full_name: str, actor: str) -> None:
    """Set the name under which a person signs reports."""
    check_local(account)
    account.full_name = _checked_full_name(full_name)
    audit.record(session, "account.changed", actor=actor, account=account.name, full_name=account.full_name)


def set_origins(session: Session, account: Account, origins: Collection[str], actor: str) -> None:
    """Limit an account to the studies from some AE titles and sending accounts. With none, lift its limit."""
    check_local(account)
    _check_limit(account.role, origins)
    account.origins = _checked_origins(origins)
    audit.record(session, "account.changed", actor=actor, account=account.name, origins=account.origins)


def describe_limit(account: Account) -> str:
    """Say in a sentence which studies an account sees."""
    if account.origins:
        return f"{account.name} sees only the studies from {', '.join(account.origins)}."
    return f"{account.name} is not limited to any origins."


def _check_limit(role: Role, origins: Collection[str]) -> None:
    if role == "sender" and origins:
        raise UserError("A sender reads no study, so it cannot be limited to origins.")


def _checked_origins(typed: Collection[str]) -> list[str]:
    origins = sorted({each.strip().removeprefix("account ") for each in typed})
    if len(origins) > MAX_ORIGINS or not all(0 < len(each) <= 64 and each.isprintable() for each in origins):
        raise UserError(f"Name up to {MAX_ORIGINS} origins, each an AE title or the name of an account.")
    return origins


def _is_full_name(text: str) -> bool:
    return len(text) <= MAX_FULL_NAME and text.isprintable() and "\\" not in text


def _checked_full_name(typed: str) -> str:
    full_name = " ".join(typed.split())
    if not _is_full_name(full_name):
        raise UserError(f"A full name has up to {MAX_FULL_NAME} characters, and no backslash.")
    return full_name


def _change_role(session: Session, account: Account, role: Role, actor: str) -> None:
    check_local(account)
    _check_limit(role, account.origins)
    account.role = role
    audit.record(session, "account.changed", actor=actor, account=account.name, role=role)


def remove(session: Session, account: Account, actor: str) -> None:
    session.delete(account)
    audit.record(session, "account.removed", actor=actor, account=account.name)


def reset(session: Session, account: Account, actor: str) -> None:
    """Revoke an account's password, sessions, links and token."""
    account.password_hash = None
    revoke(session, account, "session", "link", "token")
    audit.record(session, "account.reset", actor=actor, account=account.name)


def reset_program(session: Session, account: Account, actor: str) -> str:
    """Revoke a program's token, and return a new one."""
    reset(session, account, actor)
    return issue(session, account, "token", timedelta(days=TOKEN_DAYS), actor)


def hashed(password: str) -> str:
    """Check that a new password is acceptable, and return its Argon2 hash."""
    if len(password) not in PASSWORD_LENGTHS or len(set(password)) < 5:
        raise UserError("A password has 12 to 200 characters, at least 5 of them different. Try a few words.")
    return _hashing.submit(_HASHER.hash, _normalised(password)).result()


def set_password(session: Session, account: Account, password_hash: str, actor: str) -> None:
    """Store a password's hash, and end the account's sessions and login links."""
    check_local(account)
    account.password_hash = password_hash
    revoke(session, account, "session", "link")
    audit.record(session, "password.changed", actor=actor, account=account.name)


def has_password(account: Account | None, password: str) -> bool:
    """Tell whether this is the account's password.

    The check takes as long for an account that does not exist, so that its time gives no name away.
    """
    stored = (account and account.password_hash) or _dummy_hash()
    try:
        return _hashing.submit(_HASHER.verify, stored, _normalised(password)).result()
    except VerificationError:
        return False


def issue(session: Session, account: Account, kind: CredentialKind, lifetime: timedelta, actor: str) -> str:
    """Create a session, token or login link, and return its secret."""
    session.execute(delete(Credential).where(Credential.kind == "session", Credential.expires_at < now()))
    secret = secrets.token_hex(24)
    expires_at = now() + lifetime
    session.add(Credential(sha256=_digest(secret), account=account, kind=kind, expires_at=expires_at))
    if kind != "session":  # The login's own row says more.
        audit.record(session, f"{kind}.issued", actor=actor, account=account.name, until=f"{expires_at:%F}")
    return secret


def valid(session: Session, secret: str, kind: CredentialKind) -> Credential | None:
    """Return the credential that has this secret, unless it has expired."""
    current = select(Credential).where(Credential.expires_at > now())
    return session.scalar(current.filter_by(sha256=_digest(secret), kind=kind))


def revoke(session: Session, account: Account, *kinds: CredentialKind) -> None:
    """Delete an account's credentials of these kinds."""
    owned = delete(Credential).where(Credential.account_name == account.name)
    session.execute(owned.where(Credential.kind.in_(kinds)))


def _normalised(password: str) -> bytes:
    """Encode a password so that it is the same from any keyboard."""
    return unicodedata.normalize("NFKC", password).encode(errors="replace")


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


@cache
def _dummy_hash() -> str:
    return hashed(secrets.token_hex())
