"""Lets the pages of other sites call the server from a browser."""

import json
import re
from collections.abc import Iterable, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from warmstate.runtime.errors import StartupError

EXPOSED_HEADERS = ("x-request-id", "x-warmstate-rank", "retry-after")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/?#@*,]+")
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")


def read_origins(values: Iterable[str]) -> tuple[str, ...]:
    """Each value is an origin, several with commas between them, or a JSON list of them, as vLLM takes it."""
    origins: list[object] = []
    for value in values:
        try:
            origins += json.loads(value) if value.lstrip().startswith("[") else value.split(",")
        except ValueError as error:
            raise StartupError(f"--allowed-origins is not valid JSON: {error}") from error
    return tuple(_as_browsers_send_it(str(origin)) for origin in origins)


def allow_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """It must lie outside the key check, because a browser asks for permission without the key."""
    if not origins:
        return app
    return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=EXPOSED_HEADERS)


def _as_browsers_send_it(text: str) -> str:
    origin = text.strip().removesuffix("/").lower()
    if not _ORIGIN.fullmatch(origin):
        raise StartupError(f"{text!r} is not an origin: write it like https://example.com:8443, or * for any")
    default = _DEFAULT_PORT.fullmatch(origin)
    return default[1] or default[2] if default else origin
