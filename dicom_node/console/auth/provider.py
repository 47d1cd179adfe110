"""This module talks to the OpenID Connect provider, by the authorization code flow with PKCE."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from joserfc.errors import JoseError

from dicom_node.errors import UserError
from dicom_node.settings.oidc import Oidc

TIMEOUT_SECONDS = 10

logging.getLogger("authlib").setLevel(logging.INFO)  # Its debug lines hold the code verifier.


class ProviderError(UserError):
    """The provider cannot be reached, or its answer cannot be trusted. The message holds no secret."""


class Authorization(NamedTuple):
    """An authorization is a login that has begun. The browser goes to its URL, and keeps the rest."""

    url: str
    state: str
    nonce: str
    code_verifier: str


async def begin(oidc: Oidc, redirect_uri: str) -> Authorization:
    """Begin a login at the provider."""
    options = {"prompt": "login"} if oidc.always_ask else {}
    with _explaining_faults():
        client = await _client(oidc)
        return Authorization(**await client.create_authorization_url(redirect_uri, **options))


async def claims(oidc: Oidc, redirect_uri: str, code: str, nonce: str, code_verifier: str) -> dict[str, Any]:
    """Redeem a code, and return what the provider says of the person, once its ID token is verified."""
    with _explaining_faults():
        client = await _client(oidc)
        token = await client.fetch_access_token(redirect_uri, code=code, code_verifier=code_verifier)
        verified = await client.parse_id_token(token, nonce)
        token["userinfo"] = verified
        if not verified:
            raise ProviderError("it sent no ID token")
        # Some providers keep groups and names out of the ID token.
        is_complete = oidc.groups_claim in verified and oidc.full_name_claim in verified
        if is_complete or not _is_at_issuer(oidc, client.server_metadata.get("userinfo_endpoint", "")):
            return dict(verified)
        return dict(await client.userinfo(token=token)) | dict(verified)


async def _client(oidc: Oidc) -> Any:
    """Read the provider's metadata anew, so that an outage shows before the browser is sent there."""
    client = OAuth().register(
        "provider",
        client_id=oidc.client_id,
        client_secret=oidc.client_secret or None,
        issuer=oidc.issuer,
        server_metadata_url=f"{oidc.issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={
            "scope": " ".join(dict.fromkeys(["openid", *oidc.scopes])),
            "code_challenge_method": "S256",
            "verify": ssl.create_default_context(cafile=oidc.authority),
            "timeout": TIMEOUT_SECONDS,
            "trust_env": False,
        },
    )
    metadata = await client.load_server_metadata()
    for name in "token_endpoint", "jwks_uri":
        if not _is_at_issuer(oidc, metadata.get(name, "")):
            raise ProviderError(f"its {name} is not at the issuer's host and port")
    return client


def _is_at_issuer(oidc: Oidc, url: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(oidc.issuer)[:2]


@contextmanager
def _explaining_faults() -> Iterator[None]:
    try:
        yield
    except (AuthlibBaseError, JoseError) as error:  # A description may quote a code or a token.
        raise ProviderError(f"the exchange ended with the error {error.error!r}") from error
    except httpx2.HTTPStatusError as error:
        raise ProviderError(f"{error.request.url.path} answered {error.response.status_code}") from error
    except httpx2.HTTPError as error:
        raise ProviderError(f"it cannot be reached ({str(error) or type(error).__name__})") from error
    except OSError as error:
        raise ProviderError(f"the file in oidc.authority cannot be used ({error.strerror})") from error
    except ValueError as error:
        raise ProviderError("its answer is not that of an OpenID Connect provider") from error
