"""This module limits the size of every request, and adds security headers to every response."""

from fastapi import HTTPException
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_JSON_BYTES = 500_000
MAX_FILE_BYTES = 2_000_000
STOW_PATH = "/dicomweb"  # It reads a body only after the login, and has limits of its own.

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """This middleware refuses a body that is too large, and sets the security and caching headers."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        received = 0
        limit = MAX_FILE_BYTES if path.endswith("/file") else MAX_JSON_BYTES

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise HTTPException(
                    413,
                    f"The request is larger than {limit / 10**6:g} MB. "
                    "Split it, or import clinical data with `scopenode clinical`.",
                )
            return message

        async def protected(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = "no-cache" if path.startswith("/static/") else "no-store"
                MutableHeaders(scope=message).update(HEADERS | {"Cache-Control": caching})
            await send(message)

        await self.app(scope, receive if path.startswith(STOW_PATH) else limited, protected)
