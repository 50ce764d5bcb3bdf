"""Byte counts as people write them."""

import re

from warmstate.runtime.errors import StartupError

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str | int) -> int:
    """Reads "2GiB" as 2 * 1024^3, and "2GB" as 2 * 1000^3."""
    if not (match := _SIZE.fullmatch(str(text).strip())):
        raise StartupError(f"{text!r} is not a size: write it like 512MiB or 2GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix.lower()) if prefix else 0))


def format_size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
