"""How long to wait before starting again what keeps dying."""

import math
from time import monotonic

FIRST_SECONDS = 0.25
LAST_SECONDS = 60


class Backoff:
    """Each pause is twice the last, until a life has lasted as long as the longest pause."""

    def __init__(self) -> None:
        self._delay = FIRST_SECONDS / 2
        self._born = monotonic()

    def born(self) -> None:
        self._born = monotonic()

    def next_delay(self) -> float:
        """Counts a death, and returns how long to pause."""
        was_steady = monotonic() - self._born >= LAST_SECONDS
        self._born = math.inf  # a restart that fails has had no life at all
        self._delay = FIRST_SECONDS if was_steady else min(2 * self._delay, LAST_SECONDS)
        return self._delay
