"""This module gets access tokens for a DICOMweb peer by OAuth 2.0 client credentials (RFC 6749 4.4)."""

from collections.abc import Generator
from typing import Any

import httpx2
from authlib.integrations.httpx_client import OAuth2Client, OAuthError
from authlib.oauth2.rfc6749 import OAuth2Token

from dicom_node.network.clients.base import NotTakenError
from dicom_node.settings.peers import Destination


class ClientCredentials(httpx2.Auth):
    """Client credentials keep a token between connections, and renew it when it expires or is refused."""

    def __init__(self, peer: Destination, connection_options: dict[str, Any]) -> None:
        self.peer = peer
        self.connection_options = connection_options
        self.token: OAuth2Token | None = None

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response]:
        token = self.token
        if token and not token.is_expired():
            request.headers["Authorization"] = f"Bearer {token['access_token']}"
            answer = yield request
            if answer.status_code != httpx2.codes.UNAUTHORIZED:
                return
        request.headers["Authorization"] = f"Bearer {self._renew()}"
        yield request

    def _renew(self) -> str:
        peer = self.peer
        options: dict[str, Any] = self.connection_options | {"scope": peer.scope or None}
        try:
            with OAuth2Client(peer.client_id, peer.client_secret, **options) as client:
                token = client.fetch_token(peer.token_url, grant_type="client_credentials")
            access_token = str(token["access_token"])
        except OAuthError as error:
            raise NotTakenError(
                f"it gives no token ({str(error.error)[:40]!r}); check client_id, client_secret and scope"
            ) from error
        except (httpx2.HTTPError, ValueError, KeyError) as error:
            raise NotTakenError(f"it gives no token ({type(error).__name__}); check token_url") from error
        self.token = token
        return access_token
