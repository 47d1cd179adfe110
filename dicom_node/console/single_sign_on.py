"""These pages send a browser to the OpenID Connect provider, and log in the person who comes back."""

import logging
from typing import Annotated, Any
from urllib.parse import quote, unquote

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from dicom_node.console.address import own_path
from dicom_node.console.api.login import MAX_FAILURES, THROTTLE_SECONDS, start_session
from dicom_node.console.auth.access import RecentEvents, address_of, cookie_name, ledger_of, settings_of
from dicom_node.console.rendering import render
from dicom_node.ledger import accounts, audit
from dicom_node.settings.oidc import Oidc
lazy from dicom_node.console.auth import provider

DENIED = "The provider did not log you in."
CALLBACK_PATH = "/login/sso/callback"
LOGIN_SECONDS = 600
"""A person has this long to log in at the provider."""

log = logging.getLogger(__name__)
router = APIRouter(include_in_schema=False)


@router.get("/login/sso")
async def begin(request: Request, destination: Annotated[str, Query(alias="next")] = "/") -> Response:
    """Send the browser to the provider. A link leads here, since the security policy keeps forms at home."""
    destination = own_path(destination)
    try:
        authorization = await provider.begin(_oidc(request), _redirect_uri(request))
    except provider.ProviderError as error:
        return _provider_failed(error, destination)
    response = RedirectResponse(authorization.url, 303)
    response.set_cookie(
        _state_cookie(request, authorization.state),
        f"{authorization.nonce}.{authorization.code_verifier}.{quote(destination, safe='')}",
        max_age=LOGIN_SECONDS,
        httponly=True,
        secure=request.url.scheme == "https",
        samesite="lax",  # A strict cookie would not come back with the provider's redirect.
    )
    return response


@router.get(CALLBACK_PATH)
async def finish(request: Request, state: str = "", code: str = "") -> Response:
    """Finish a login that this browser began."""
    oidc = _oidc(request)
    cookie = _state_cookie(request, state)
    match request.cookies.get(cookie, "").split("."):
        case [nonce, code_verifier, path] if nonce and code_verifier:
            response = await _redeem(request, oidc, code, nonce, code_verifier, own_path(unquote(path)))
            response.delete_cookie(cookie, secure=request.url.scheme == "https")
            return response
    fault = "This login has expired, or began in another browser. Try again." if code else DENIED
    return _login_page(400, fault, "/")


async def _redeem(
    request: Request, oidc: Oidc, code: str, nonce: str, code_verifier: str, destination: str
) -> Response:
    if not code:
        return _login_page(403, DENIED, destination)
    failures: RecentEvents = request.app.state.failures
    key = "single sign-on", address_of(request)
    if failures.add(key, 0) >= MAX_FAILURES["address"]:
        fault = f"Too many failed attempts. Try again in {THROTTLE_SECONDS // 60} minutes."
        return _login_page(429, fault, destination)
    try:
        claims = await provider.claims(oidc, _redirect_uri(request), code, nonce, code_verifier)
    except provider.ProviderError as error:
        failures.add(key)
        await run_in_threadpool(_audit_failure, request)
        return _provider_failed(error, destination)
    return await run_in_threadpool(_admit, request, oidc, claims, destination)


def _admit(request: Request, oidc: Oidc, claims: dict[str, Any], destination: str) -> Response:
    """Start a session with what the person's groups grant now. Without any, end their earlier sessions."""
    groups = claims.get(oidc.groups_claim)
    grant = oidc.grant(groups if isinstance(groups, list) else [str(groups or "")])
    user = accounts.ProviderUser(
        issuer=oidc.issuer,
        subject=str(claims["sub"]),
        username=str(claims.get("preferred_username") or claims.get("email") or ""),
        full_name=str(claims.get(oidc.full_name_claim) or ""),
    )
    with ledger_of(request).write() as session:
        if grant is None:
            accounts.refuse(session, user, address_of(request))
            fault = "You are in no group that may use ScopeNode. Ask an administrator."
            return _login_page(403, fault, destination)
        account = accounts.follow_provider(session, user, grant.role, grant.origins)
        response = RedirectResponse(destination, 303)
        start_session(session, account.name, "single sign-on", request, response)
    return response


def _audit_failure(request: Request) -> None:
    with ledger_of(request).write() as session:
        audit.record(
            session, "login.failed", actor="unknown", by="single sign-on", address=address_of(request)
        )


def _provider_failed(error: Exception, destination: str) -> Response:
    log.warning("Single sign-on failed at the provider: %s.", error)
    fault = "Single sign-on failed. The node's log says why. A local name and password still work."
    return _login_page(502, fault, destination)


def _login_page(status: int, fault: str, destination: str) -> Response:
    return render("login", None, status, destination=destination, has_provider=True, fault=fault)


def _oidc(request: Request) -> Oidc:
    if oidc := settings_of(request).oidc:
        return oidc
    raise HTTPException(404, "This node has no single sign-on.")


def _redirect_uri(request: Request) -> str:
    return (settings_of(request).console_url or str(request.base_url)).rstrip("/") + CALLBACK_PATH


def _state_cookie(request: Request, state: str) -> str:
    """Name a login's cookie after its state, which ties it to this browser and lets each tab have one."""
    return f"{cookie_name(request)}-login-{state}"
