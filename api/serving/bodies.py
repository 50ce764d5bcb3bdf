"""Reads a request's body as strict JSON, within limits that keep its parsing short."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmstate.runtime.sizes import format_size

MAX_BODY_BYTES = 16 << 20
MAX_BODY_NODES = 1 << 19  # arrays, objects and keys: each costs many times what a number or a string does
INLINE_BYTES = 64 << 10  # a longer body is parsed on a thread

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_UP_TO_LONE_SURROGATE = re.compile(
    rb"""( (?: [^\\]++ | \\ud[89ab].. \\ud[c-f].. | \\(?!ud[89a-f]..). )*+ ) \\ud[89a-f]..""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def parse_json(text: bytes, allow_partial: bool = False) -> Any:
    """Raises ValueError on NaN, on nesting beyond 200 levels and on too many nodes. Half an emoji becomes U+FFFD."""
    if _count_nodes(text) > MAX_BODY_NODES and _count_nodes(_STRING.sub(b"", text)) > MAX_BODY_NODES:
        raise ValueError(f"it has over {MAX_BODY_NODES} arrays, objects and keys")
    partial: Any = allow_partial and "trailing-strings"
    return from_json(_mend_surrogates(text), allow_inf_nan=False, allow_partial=partial)


def _count_nodes(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{") + text.count(b":")


def _mend_surrogates(text: bytes) -> bytes:
    """JavaScript writes such an escape when it has cut a string in the middle of a character."""
    if not re.search(rb"\\u[dD]", text):
        return text
    mended, at = bytearray(), 0
    while found := _UP_TO_LONE_SURROGATE.match(text, at):
        mended += found[1] + rb"\ufffd"
        at = found.end()
    return bytes(mended + text[at:])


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
            self.scope["body_bytes"] = len(body)
        return self._body

    async def json(self) -> Any:
        body = await self.body()
        try:
            return parse_json(body) if len(body) <= INLINE_BYTES else await asyncio.to_thread(parse_json, body)
        except ValueError as error:
            raise HTTPException(400, f"the body cannot be read as JSON: {error}") from None


class StrictRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def strictly(request: Request) -> Response:
            return await handler(_StrictRequest(request.scope, request.receive))

        return strictly
