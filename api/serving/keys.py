"""Requires the API key, as a bearer token or in Anthropic's header."""

import hmac

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from warmstate.api.errors import error_response

KEYLESS_PATHS = ("/health", "/dashboard")  # the dashboard's figures come from a route that does need it


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in KEYLESS_PATHS and not self._has_key(scope):
            refusal = HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
            app = error_response(refusal, scope)
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        is_bearer = hmac.compare_digest(token, self._key) and scheme.lower() == b"bearer"
        return is_bearer or hmac.compare_digest(headers.get(b"x-api-key", b""), self._key)
