"""Who may use the console and its API. Of passwords and other secrets, only hashes are kept."""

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
from dicom_node.ledger.tables.accounts import Kind, Role

LINK_LIFETIME = timedelta(hours=24)
TOKEN_DAYS = 365
PASSWORD_LENGTHS = range(12, 201)

# One of OWASP's settings for Argon2id. Always on one thread, as the allocator keeps that memory for each.
_HASHER = PasswordHasher(time_cost=3, memory_cost=12 * 1024, parallelism=1)
_hashing = ThreadPoolExecutor(1)


def plain_name(typed: str) -> str:
    """The form in which names are kept, or empty for what cannot be a name."""
    name = unicodedata.normalize("NFKC", typed).strip().casefold()
    return name if re.fullmatch(r"\w[\w.@-]{0,63}", name) else ""


def add(session: Session, name: str, role: Role, actor: str) -> Account:
    if not plain_name(name):
        raise UserError("A name has 1 to 64 letters, digits and the signs . _ - @, and no spaces.")
    if session.get(Account, plain_name(name)):
        raise UserError(f"The account {name} exists. For a new login link, run `scopenode users reset`.")
    session.add(account := Account(name=plain_name(name), role=role))
    audit.record(session, "account.added", actor=actor, account=account.name, role=role)
    return account


def named(session: Session, name: str) -> Account:
    if account := session.get(Account, plain_name(name)):
        return account
    raise UserError(f"There is no account {name}. `scopenode users list` shows them.")


def everyone(session: Session) -> list[Account]:
    return list(session.scalars(select(Account).order_by(Account.name)))


def invite(session: Session, account: Account, actor: str) -> str:
    """The code of a link that logs in once."""
    if not account.may("view"):
        raise UserError("A sender is a program, and has no use for a password. Issue it a token instead.")
    return issue(session, account, "link", LINK_LIFETIME, actor)


def new_token(session: Session, name: str, role: Role, lifetime: timedelta, actor: str) -> str:
    """A program has an account of its own, so that the audit log tells it from a person."""
    account = session.get(Account, plain_name(name)) or add(session, name, role, actor)
    if account.password_hash or any(each.kind != "token" for each in account.credentials):
        raise UserError(f"{name} is a person's account. Give the program a name of its own.")
    if account.role != role:
        set_role(session, account, role, actor)
    revoke(session, account, "token")
    return issue(session, account, "token", lifetime, actor)


def set_role(session: Session, account: Account, role: Role, actor: str) -> None:
    account.role = role
    audit.record(session, "account.changed", actor=actor, account=account.name, role=role)


def remove(session: Session, account: Account, actor: str) -> None:
    session.delete(account)
    audit.record(session, "account.removed", actor=actor, account=account.name)


def reset(session: Session, account: Account, actor: str) -> None:
    """Its password, sessions, links and token all stop working."""
    account.password_hash = None
    revoke(session, account, "session", "link", "token")
    audit.record(session, "account.reset", actor=actor, account=account.name)


def hashed(password: str) -> str:
    if len(password) not in PASSWORD_LENGTHS or len(set(password)) < 5:
        raise UserError("A password has 12 to 200 characters, at least 5 of them different. Try a few words.")
    return _hashing.submit(_HASHER.hash, _typed(password)).result()


def set_password(session: Session, account: Account, password_hash: str, actor: str) -> None:
    account.password_hash = password_hash
    revoke(session, account, "session", "link")
    audit.record(session, "password.changed", actor=actor, account=account.name)


def has_password(account: Account | None, password: str) -> bool:
    """Takes as long for an account that does not exist, so that the time gives no name away."""
    stored = (account and account.password_hash) or _decoy()
    try:
        return _hashing.submit(_HASHER.verify, stored, _typed(password)).result()
    except VerificationError:
        return False


def issue(session: Session, account: Account, kind: Kind, lifetime: timedelta, actor: str) -> str:
    session.execute(delete(Credential).where(Credential.kind == "session", Credential.expires_at < now()))
    secret, expires_at = secrets.token_hex(24), now() + lifetime
    session.add(Credential(sha256=_digest(secret), account=account, kind=kind, expires_at=expires_at))
    if kind != "session":  # The login's own row says more.
        audit.record(session, f"{kind}.issued", actor=actor, account=account.name, until=f"{expires_at:%F}")
    return secret


def valid(session: Session, secret: str, kind: Kind) -> Credential | None:
    current = select(Credential).where(Credential.expires_at > now())
    return session.scalar(current.filter_by(sha256=_digest(secret), kind=kind))


def revoke(session: Session, account: Account, *kinds: Kind) -> None:
    owned = delete(Credential).where(Credential.account_name == account.name)
    session.execute(owned.where(Credential.kind.in_(kinds)))


def _typed(password: str) -> bytes:
    """The same from any keyboard."""
    return unicodedata.normalize("NFKC", password).encode(errors="replace")


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


@cache
def _decoy() -> str:
    return hashed(secrets.token_hex())
