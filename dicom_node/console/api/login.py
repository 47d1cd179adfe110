"""These calls start and end browsers' sessions, and set passwords."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field
from sqlalchemy import delete
from sqlalchemy.orm import Session

from dicom_node.console.api import Answer, Body, Done
from dicom_node.console.auth.access import (
    CSRF_HEADER,
    Anyone,
    RecentEvents,
    address_of,
    cookie_name,
    ledger_of,
    settings_of,
)
from dicom_node.errors import UserError
from dicom_node.ledger import accounts, audit
from dicom_node.ledger.tables import Account, Credential
from dicom_node.ledger.tables.accounts import Role

THROTTLE_SECONDS = 900
# Guesses from one place do not lock a person out everywhere, and spreading them out gains little.
MAX_FAILURES = {"name from address": 5, "name": 25, "address": 50}

Secret = Annotated[str, Field(max_length=1000)]

_counting = threading.Lock()
router = APIRouter(include_in_schema=False)


class Login(Body):
    name: Secret
    password: Secret


class Link(Body):
    code: Secret


class NewPassword(Body):
    current: Secret | None = None
    new: Secret
    repeated: Secret


class Me(Answer):
    name: str
    role: Role


@router.post("/login")
def log_in(login: Login, request: Request, response: Response) -> Done:
    """Start a session by name and password."""
    with ledger_of(request).read() as session:
        account = session.get(Account, accounts.plain_name(login.name))
    with _attempt(request, accounts.plain_name(login.name), account):
        if not accounts.has_password(account, login.password) or account is None:
            raise HTTPException(400, "The name or the password is wrong.")
    with ledger_of(request).write() as session:
        if accounts.named(session, account.name).password_hash != account.password_hash:
            raise HTTPException(400, "The password has just been changed.")
        start_session(session, account.name, "password", request, response)
    return Done(message="")


@router.post("/login/link")
def log_in_once(link: Link, request: Request, response: Response) -> Done:
    """Start a session by a login link, which is then spent."""
    with _attempt(request, link.code, None), ledger_of(request).write() as session:
        if not (credential := accounts.valid(session, link.code, "link")):
            raise HTTPException(
                400, "This link has been used or has expired. Ask an administrator for a new one."
            )
        session.delete(credential)
        start_session(session, credential.account_name, "link", request, response)
    return Done(message="")


@router.post("/logout")
def log_out(request: Request, response: Response) -> Done:
    """End the browser's session, also from a page of an earlier login, whose CSRF token no longer fits."""
    _require_own_page(request)
    with ledger_of(request).read() as session:
        credential = accounts.valid(session, request.cookies.get(cookie_name(request), ""), "session")
    if credential:
        with ledger_of(request).write() as session:
            session.execute(delete(Credential).filter_by(sha256=credential.sha256))
            audit.record(session, "login.ended", actor=credential.account.actor, address=address_of(request))
    response.delete_cookie(cookie_name(request), secure=request.url.scheme == "https")
    return Done(message="You are logged out.")


@router.post("/password")
def change_password(passwords: NewPassword, visitor: Anyone, response: Response) -> Done:
    """Set the visitor's password, and end their other sessions."""
    account = visitor.account
    request = visitor.request
    if visitor.credential.kind != "session":
        raise HTTPException(403, "A token cannot set a password.")
    if passwords.new != passwords.repeated:
        raise UserError("The two new passwords differ. Type them again.")
    if account.password_hash:
        with _attempt(request, account.name, account):
            if not accounts.has_password(account, passwords.current or ""):
                raise HTTPException(400, "The current password is wrong.")
    password_hash = accounts.hashed(passwords.new)
    with visitor.ledger.write() as session:
        accounts.set_password(session, accounts.named(session, account.name), password_hash, visitor.actor)
        start_session(session, account.name, "new password", request, response)
    return Done(message="Your password is set, and your other sessions have ended.")


@router.get("/me")
def me(visitor: Anyone) -> Me:
    return Me.model_validate(visitor.account)


def _require_own_page(request: Request) -> None:
    if CSRF_HEADER not in request.headers:  # No other site's page can send one.
        raise HTTPException(403, "Log in and out on the console's own page.")


@contextmanager
def _attempt(request: Request, name: str, account: Account | None) -> Iterator[None]:
    """Throttle and audit an attempt to log in.

    It counts as failed until it has succeeded, so that simultaneous guesses are throttled too.
    """
    _require_own_page(request)
    failures: RecentEvents = request.app.state.failures
    address = address_of(request)
    # Guesses at an earlier password say nothing of a new one, so a reset ends the lock.
    target = name, account and account.password_hash
    keys = {"name from address": (target, address), "name": (target, None), "address": (None, address)}

    with _counting:
        throttled = any(failures.add(keys[kind], 0) >= most for kind, most in MAX_FAILURES.items())
        for key in keys.values():
            failures.add(key, 0 if throttled else 1)
    if throttled:
        detail = f"Too many failed attempts. Try again in {THROTTLE_SECONDS // 60} minutes."
        raise HTTPException(429, detail, {"Retry-After": str(THROTTLE_SECONDS)})
    try:
        yield
    except HTTPException:
        with ledger_of(request).write() as session:  # An unknown name may be a mistyped password.
            audit.record(
                session, "login.failed", actor=account.actor if account else "unknown", address=address
            )
        raise
    for key in keys.values():
        failures.add(key, -1)


def start_session(session: Session, name: str, by: str, request: Request, response: Response) -> None:
    """Log a browser in to an account, and audit by which means."""
    account = accounts.named(session, name)
    idle = timedelta(minutes=settings_of(request).session_minutes)
    secret = accounts.issue(session, account, "session", idle, account.actor)
    audit.record(session, "login.succeeded", actor=account.actor, by=by, address=address_of(request))
    response.set_cookie(cookie_name(request), secret, httponly=True, secure=request.url.scheme == "https")
