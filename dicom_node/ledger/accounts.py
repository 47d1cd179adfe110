"""This module manages the accounts of the console and its API. Secrets are stored only as hashes."""

import hashlib
import re
import secrets
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache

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
PASSWORD_LENGTHS = range(12, 201)

# These parameters are among those that OWASP recommends for Argon2id.
_HASHER = PasswordHasher(time_cost=3, memory_cost=12 * 1024, parallelism=1)
# One thread does all hashing, since the allocator would keep a hash's memory for each thread.
_hashing = ThreadPoolExecutor(1)


def plain_name(typed: str) -> str:
    """Return an account name in the form in which it is stored, or "" if it cannot be a name."""
    name = unicodedata.normalize("NFKC", typed).strip().casefold()
    return name if re.fullmatch(r"\w[\w.@-]{0,63}", name) else ""


def add(session: Session, name: str, role: Role, actor: str, full_name: str = "") -> Account:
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
    return account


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
    if not account.may("view"):
        raise UserError("A sender is a program, and has no use for a password. Issue it a token instead.")
    return issue(session, account, "link", LINK_LIFETIME, actor)


def new_token(session: Session, name: str, role: Role, lifetime: timedelta, actor: str) -> str:
    """Issue a program's API token in place of its earlier one, and add its account if need be.

    A program has an account of its own, so that the audit log tells it from a person.
    """
    account = session.get(Account, plain_name(name)) or add(session, name, role, actor)
    if account.password_hash or any(each.kind != "token" for each in account.credentials):
        raise UserError(f"{name} is a person's account. Give the program a name of its own.")
    if account.role != role:
        _change_role(session, account, role, actor)
    revoke(session, account, "token")
    return issue(session, account, "token", lifetime, actor)


def set_role(session: Session, account: Account, role: Role, actor: str) -> None:
    """Give an account another role. A person cannot be a sender, who may open no page."""
    if role == "sender" and not account.is_program:
        raise UserError(f"{account.name} is a person, and only a program can be a sender.")
    _change_role(session, account, role, actor)


def set_full_name(session: Session, account: Account, full_name: str, actor: str) -> None:
    """Set the name under which a person signs reports."""
    account.full_name = _checked_full_name(full_name)
    audit.record(session, "account.changed", actor=actor, account=account.name, full_name=account.full_name)


def _checked_full_name(typed: str) -> str:
    full_name = " ".join(typed.split())
    if len(full_name) > MAX_FULL_NAME or not full_name.isprintable() or "\\" in full_name:
        raise UserError(f"A full name has up to {MAX_FULL_NAME} characters, and no backslash.")
    return full_name


def _change_role(session: Session, account: Account, role: Role, actor: str) -> None:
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
