"""API key authentication, which runs before routing and before the request body is read."""

import hashlib
import hmac

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from deformserve.service.http.errors import build_error_response
from deformserve.service.schemas.errors import UnauthorizedError


def requires_api_key(path: str) -> bool:
    """Return whether `path` requires the API key. It matches prefixes, so that new routes are protected by default."""
    return path.startswith(("/v1", "/v2")) and not path.startswith("/v2/health/")


class ApiKeyMiddleware:
    """ASGI middleware that responds with 401 to a request for a protected path without `api_key` as a bearer token."""

    def __init__(self, app: ASGIApp, api_key: SecretStr) -> None:
        self._app = app
        # Digests have a fixed length, so the comparison time does not reveal the key's length.
        self._expected_digest = hashlib.sha256(api_key.get_secret_value().encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if requires_api_key(scope["path"]) and (error := self._validate_api_key(Headers(scope=scope))):
            return await build_error_response(scope, error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _validate_api_key(self, headers: Headers) -> UnauthorizedError | None:
        """Return the error for a missing or incorrect key, or None if the key is correct."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return UnauthorizedError("missing_key", "missing API key; send the header `Authorization: Bearer KEY`")
        if not hmac.compare_digest(hashlib.sha256(token.strip().encode("latin-1")).digest(), self._expected_digest):
            return UnauthorizedError("wrong_key", "invalid API key in the Authorization header")
        return None
