"""Reads Mooncake-format traces: a JSON object for each request, with an id for each 512-token block."""

import codecs
import json
import math
from array import array
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

from warmstate.runtime.errors import StartupError

BLOCK_TOKENS = 512


class TraceRecord(NamedTuple):
    seconds: float
    input_length: int
    output_length: int
    blocks: list[int]  # renumbered from 0; equal numbers mean equal prefixes

    def token_ids(self) -> "array[int]":
        """A stand-in prompt: each block's number, repeated."""
        ids = array("i")
        for block in self.blocks:
            ids += array("i", [block]) * BLOCK_TOKENS
        return ids[: self.input_length]


def read_trace(path: Path) -> list[TraceRecord]:
    """Reads a trace's requests, in order of arrival."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    numbers: dict[Hashable, int] = {}
    records = []
    lines = content.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        line = line.strip().removeprefix("\ufeff")
        if line:
            try:
                records.append(_record(json.loads(line), numbers))
            except (ValueError, OverflowError, RecursionError) as error:
                why = f"not JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
                raise StartupError(f"{path}, line {number}: {why}") from error
    if not records:
        raise StartupError(f"{path} holds no requests")
    return sorted(records, key=lambda record: record.seconds)


def ceiling(records: list[TraceRecord]) -> int:
    """The prompt tokens that one cache with endless memory could reuse."""
    seen: set[int] = set()
    total = 0
    for record in records:
        total += min(BLOCK_TOKENS * len(seen.intersection(record.blocks)), record.input_length - 1)
        seen.update(record.blocks)
    return total


def _record(fields: Any, numbers: dict[Hashable, int]) -> TraceRecord:
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object")
    milliseconds = _number(fields, "timestamp", 0, whole=False)
    input_length = int(_number(fields, "input_length", 1))
    output_length = int(_number(fields, "output_length", 0))
    ids = fields.get("hash_ids")
    expected = -(-input_length // BLOCK_TOKENS)
    if not isinstance(ids, list) or not all(type(block) in (int, str) for block in ids):
        raise ValueError("hash_ids must be a list of ids")
    if len(ids) == input_length // BLOCK_TOKENS < expected:
        ids = [*ids, object()]  # a partial block with no id is like no other
    if len(ids) != expected:
        raise ValueError(f"{input_length} tokens need {expected} hash_ids, one for each {BLOCK_TOKENS}, not {len(ids)}")
    blocks: list[int] = []
    for block in ids:
        parent = blocks[-1] if blocks else None
        blocks.append(numbers.setdefault((parent, block), len(numbers)))
    return TraceRecord(milliseconds / 1000, input_length, output_length, blocks)


def _number(fields: dict[str, Any], name: str, least: int, whole: bool = True) -> float:
    value = fields.get(name)
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not least <= value < math.inf
        or (whole and value % 1)
    ):
        kind = "whole number" if whole else "number"
        raise ValueError(f"{name} must be a {kind}, at least {least}")
    return value
