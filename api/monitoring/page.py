"""The dashboard as one page, under a policy that lets nothing but its own style and script run."""

import base64
import hashlib
from importlib.resources import files


def _read(suffix: str) -> str:
    return (files(__package__) / f"dashboard.{suffix}").read_text(encoding="utf-8")


def _fingerprint(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_STYLE, _SCRIPT = _read("css"), _read("js")
_POLICY = (
    "default-src 'none'",
    f"style-src {_fingerprint(_STYLE)}",
    f"script-src {_fingerprint(_SCRIPT)}",
    "connect-src 'self'",
    "img-src data:",  # the icon
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # no string can become markup
)

PAGE = _read("html").replace("/* dashboard.css */", _STYLE).replace("/* dashboard.js */", _SCRIPT)
HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
