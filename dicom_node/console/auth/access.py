"""This module finds out who makes a request, and whether they may."""

import hashlib
import hmac
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request, Security
from fastapi.dependencies.utils import get_flat_params
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import InstrumentedAttribute

from dicom_node.ledger import accounts, audit
from dicom_node.ledger.database import Ledger
from dicom_node.ledger.spool import Spool
from dicom_node.ledger.studies.selection import limited_to
from dicom_node.ledger.tables import Account, Credential, Study, now
from dicom_node.ledger.tables.accounts import RIGHTS, Right
from dicom_node.settings import Settings

SESSION_LIMIT = timedelta(hours=12)
CSRF_HEADER = "X-CSRF-Token"
BACKGROUND_HEADER = "X-Background"
"""This header marks a page's own refreshes, which must not keep a session alive."""
VIEW_SECONDS = 600

_BEARER = HTTPBearer(auto_error=False, description="Send a program's token.")


class RecentEvents:
    """This counter counts events by key, and forgets a key some seconds after its first event."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._counts: OrderedDict[Hashable, tuple[float, int]] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, key: Hashable, count: int = 1) -> int:
        """Count events of a key, and return its total."""
        with self._lock:
            moment = time.monotonic()
            while self._counts and next(iter(self._counts.values()))[0] < moment - self.seconds:
                self._counts.popitem(last=False)
            since, total = self._counts.get(key, (moment, 0))
            if count:
                self._counts[key] = since, total + count
            return total + count


@dataclass(frozen=True)
class Visitor:
    """A visitor is the logged-in person or program that makes one request."""

    request: Request
    credential: Credential

    @property
    def account(self) -> Account:
        return self.credential.account

    @property
    def actor(self) -> str:
        return self.account.actor

    @property
    def address(self) -> str:
        return address_of(self.request)

    @property
    def ledger(self) -> Ledger:
        return ledger_of(self.request)

    @property
    def settings(self) -> Settings:
        return settings_of(self.request)

    @property
    def spool(self) -> Spool:
        spool: Spool = self.request.app.state.spool
        return spool

    @property
    def csrf_token(self) -> str:
        secret = self.request.cookies.get(cookie_name(self.request), "")
        return hashlib.sha256(f"csrf {secret}".encode()).hexdigest()

    @property
    def is_refresh(self) -> bool:
        """Tell whether an open page asked to be kept current. An EventSource cannot add a header."""
        headers = self.request.headers
        return BACKGROUND_HEADER in headers or headers.get("Accept") == "text/event-stream"

    @property
    def is_background(self) -> bool:
        """Tell whether an open page asked by itself, to refresh itself or to load one of its pictures."""
        return self.is_refresh or self.request.headers.get("Sec-Fetch-Dest") == "image"

    def is_still_admitted(self) -> bool:
        """Tell whether the login of a long request still holds, with the same role and origins."""
        unexpired = select(Credential).filter_by(sha256=self.credential.sha256)
        with self.ledger.read() as session:
            credential = session.scalar(unexpired.where(Credential.expires_at > now()))
        account = credential.account if credential else None
        return bool(account and (account.role, account.origins) == (self.account.role, self.account.origins))

    def limit(self, study_id: InstrumentedAttribute[int] = Study.id) -> list[ColumnElement[bool]]:
        """Return the conditions that keep a query to the visitor's studies. See `limited_to`."""
        return limited_to(self.account.origins, study_id)

    def saw(self, action: str, study_uids: Iterable[str], every_time: bool = False) -> None:
        """Audit a view of patients before it is shown.

        A login's repeats within ten minutes count as one, unless `every_time` is set. What a page fetches
        by itself counts only if it shows a patient whom this login has not seen.
        """
        recent: RecentEvents = self.request.app.state.views
        ever: RecentEvents = self.request.app.state.views_by_login
        keys = {uid: (self.credential.sha256, action, uid) for uid in study_uids}
        if self.is_background:
            new = [uid for uid, key in keys.items() if not ever.add(key, 0)]
        else:
            new = [uid for uid, key in keys.items() if every_time or not recent.add(key, 0)]
        if not new:
            return
        with self.ledger.write() as session:
            for uid in new:
                audit.record(session, action, uid, self.actor, address=self.address)
        for uid in new:
            recent.add(keys[uid])
            if self.credential.kind == "session":  # A program has no pages, and may read every study.
                ever.add(keys[uid])


def allowed(right: Right | None) -> Any:
    """Return a dependency that gives the `Visitor` if they have a right. With None, any login will do."""

    def admit(
        request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
    ) -> Visitor:
        with ledger_of(request).read() as session:
            if bearer:
                credential = accounts.valid(session, bearer.credentials, "token")
            else:
                credential = accounts.valid(session, request.cookies.get(cookie_name(request), ""), "session")
        if credential is None:
            detail = "The token is unknown or has expired." if bearer else "A login is required."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        visitor = Visitor(request, credential)
        if not bearer:
            _check_session(visitor)
        if right and not visitor.account.may(right):
            with visitor.ledger.write() as session:
                audit.record(
                    session, "access.refused", None, visitor.actor, right=right, address=visitor.address
                )
            role = visitor.account.role
            who = (
                "An account that is limited to some origins" if right in RIGHTS[role] else f"The role {role}"
            )
            raise HTTPException(403, f"{who} may not {right}. Ask an administrator.")
        if request.url.path.startswith("/api/"):
            _refuse_unknown_parameters(request)
        return visitor

    # As a scope, the right enters the OpenAPI document.
    return Security(admit, scopes=[right] if right else [])


Anyone = Annotated[Visitor, allowed(None)]
Viewer = Annotated[Visitor, allowed("view")]
Reviewer = Annotated[Visitor, allowed("review")]
StudyAdministrator = Annotated[Visitor, allowed("act on studies")]
Administrator = Annotated[Visitor, allowed("administer")]


def ledger_of(request: Request) -> Ledger:
    ledger: Ledger = request.app.state.ledger
    return ledger


def settings_of(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


def address_of(request: Request) -> str:
    return request.client.host if request.client else ""


def cookie_name(request: Request) -> str:
    """Name the session's cookie after the port, since browsers share cookies between a host's ports."""
    prefix = "__Host-" if request.url.scheme == "https" else ""
    return f"{prefix}scopenode-{settings_of(request).http_port}"


def _refuse_unknown_parameters(request: Request) -> None:
    """Refuse a query that would be ignored, since its caller would take the answer for a filtered one."""
    parameters = get_flat_params(request.scope["route"].dependant)
    known = [each.alias for each in parameters if each.alias not in request.path_params]
    for name in request.query_params:
        if name not in known:
            raise HTTPException(
                422, f"This call has no parameter “{name}”. It has: {', '.join(known) or 'none'}."
            )
        if len(request.query_params.getlist(name)) > 1:
            raise HTTPException(422, f"Give the parameter “{name}” only once.")


def _check_session(visitor: Visitor) -> None:
    """Check the CSRF token of a change, and extend the session unless the page refreshes itself."""
    request = visitor.request
    credential = visitor.credential
    sent = request.headers.get(CSRF_HEADER, "")
    if request.method not in ("GET", "HEAD") and not hmac.compare_digest(
        sent.encode(), visitor.csrf_token.encode()
    ):
        raise HTTPException(403, "This page is from an earlier login. Reload it, and try again.")
    idle = timedelta(minutes=visitor.settings.session_minutes)
    expires_at = min(now() + idle, credential.issued_at + SESSION_LIMIT)
    if not visitor.is_refresh and abs(expires_at - credential.expires_at) > idle / 30:
        with visitor.ledger.write() as session:
            session.execute(
                update(Credential).filter_by(sha256=credential.sha256).values(expires_at=expires_at)
            )
