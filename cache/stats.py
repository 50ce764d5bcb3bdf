"""What the cache counts."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class SkipReason(StrEnum):
    DUPLICATE = "duplicate"  # another row in flight saves the same hash
    ALREADY_CACHED = "already_cached"
    NO_FREE_SLOT = "no_free_slot"
    CANNOT_PROMOTE = "cannot_promote"
    VOIDED = "voided"  # by a reset, a failed row or a non-finite state


class MissCause(StrEnum):
    FETCH_FAILED = "fetch_failed"
    NOT_FETCHED = "not_fetched"  # computing was quicker, or there was no room for a fetch
    OTHER_RANK = "cached_on_another_rank"
    EVICTED = "evicted"
    NO_CHECKPOINT = "no_checkpoint"
    NEVER_SEEN = "never_seen"


@dataclass
class CacheStats:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    promotions: int = 0
    restores: int = 0
    restore_failures: int = 0
    evictions: int = 0
    saves_skipped: dict[str, int] = field(default_factory=lambda: {r.value: 0 for r in SkipReason})
    computed_tokens: dict[str, int] = field(default_factory=lambda: {c.value: 0 for c in MissCause})


@dataclass
class MoveStats:
    """Between the device and one other tier."""

    fetches: int = 0
    fetched_tokens: int = 0
    fetched_bytes: int = 0
    stores: int = 0
    stored_bytes: int = 0
    failures: int = 0


def add_up(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Sums several ranks' counts, nested ones too."""
    columns = {key: [report[key] for report in reports] for key in (reports[0] if reports else ())}
    return {key: add_up(values) if isinstance(values[0], dict) else sum(values) for key, values in columns.items()}
