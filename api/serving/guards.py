"""What every request passes before a route sees it: the key, the size limit and strict JSON."""

import hmac
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from warmstate.api.errors import error_response
from warmstate.runtime.sizes import format_size

MAX_BODY_BYTES = 16 << 20
KEYLESS_PATHS = ("/health", "/dashboard")  # the dashboard's figures come from a route that does need it


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError on NaN, lone surrogates and nesting beyond 200 levels, too."""
    return from_json(text, allow_inf_nan=False)


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in KEYLESS_PATHS:
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if not (hmac.compare_digest(key, self._key) and scheme.lower() == b"bearer"):
                app = error_response(
                    HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
                )
        await app(scope, receive, send)


class _StrictRequest(Request):
    async def body(self) -> bytes:
        too_large = HTTPException(413, f"the body is over the limit of {format_size(MAX_BODY_BYTES)}")
        if int(self.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "send the body with Content-Type: application/json")
        if not hasattr(self, "_body"):
            body = bytearray()
            try:
                async for part in self.stream():
                    body += part
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
            except ClientDisconnect:
                raise HTTPException(400, "the body was cut short") from None
            self._body = bytes(body)
        return self._body

    async def json(self) -> Any:
        try:
            return parse_json(await self.body())
        except ValueError as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from None


class StrictRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def strictly(request: Request) -> Response:
            return await handler(_StrictRequest(request.scope, request.receive))

        return strictly
