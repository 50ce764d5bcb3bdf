"""Durations, counted in fixed buckets."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from operator import add

# The buckets' upper bounds in seconds, from half a millisecond to five minutes. One more takes the rest.
BOUNDS = tuple(float(f"{step}e{power}") for power in range(-4, 2) for step in (5, 7, 10, 15, 20, 30))


class Histogram:
    """Counts durations. Unlike prometheus_client's, it takes no lock, counts many at once, and can be merged."""

    __slots__ = "counts", "seconds"

    def __init__(self, parts: Iterable["Histogram"] = ()) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0
        for part in parts:
            self.counts = list(map(add, self.counts, part.counts))
            self.seconds += part.seconds

    def observe(self, seconds: float, count: int = 1) -> None:
        """Counts `count` equal durations that took `seconds` in all."""
        self.counts[bisect_left(BOUNDS, seconds / count)] += count
        self.seconds += seconds

    def mean(self) -> float | None:
        count = sum(self.counts)
        return self.seconds / count if count else None

    def quantile(self, share: float) -> float | None:
        """The duration below which this share lies, interpolated within its bucket as Prometheus would."""
        running = list(accumulate(self.counts))
        wanted = share * running[-1]
        if not wanted:
            return None
        bucket = bisect_left(running, wanted)
        if bucket == len(BOUNDS):
            return BOUNDS[-1]
        low = BOUNDS[bucket - 1] if bucket else 0
        high = BOUNDS[bucket]
        return high - (high - low) * (running[bucket] - wanted) / self.counts[bucket]
