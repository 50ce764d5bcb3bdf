"""Durations and lengths, counted in fixed buckets."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from operator import add

# The buckets' upper bounds. One more bucket takes the rest.
BOUNDS = tuple(float(f"{step}e{power}") for power in range(-4, 2) for step in (5, 7, 10, 15, 20, 30))  # to 5 minutes
LONG_BOUNDS = (*BOUNDS, 600.0, 1200.0, 3600.0)
TOKEN_BOUNDS = tuple(float(step * 10**power) for power in range(7) for step in (1, 2, 5))


class Histogram:
    """Unlike prometheus_client's, it takes no lock, counts many values at once, and can be merged."""

    __slots__ = "bounds", "counts", "sum"

    def __init__(self, parts: Iterable["Histogram"] = (), bounds: tuple[float, ...] = BOUNDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0
        for part in parts:
            self.add(part)

    def add(self, other: "Histogram") -> None:
        self.counts = list(map(add, self.counts, other.counts))
        self.sum += other.sum

    def observe(self, amount: float, count: int = 1) -> None:
        """Counts `count` equal values that come to `amount` in all."""
        self.counts[bisect_left(self.bounds, amount / count)] += count
        self.sum += amount

    def mean(self) -> float | None:
        count = sum(self.counts)
        return self.sum / count if count else None

    def quantile(self, share: float) -> float | None:
        """The value below which this share lies, interpolated within its bucket as Prometheus would."""
        running = list(accumulate(self.counts))
        wanted = share * running[-1]
        if not wanted:
            return None
        bucket = bisect_left(running, wanted)
        if bucket == len(self.bounds):
            return self.bounds[-1]
        low = self.bounds[bucket - 1] if bucket else 0
        high = self.bounds[bucket]
        return high - (high - low) * (running[bucket] - wanted) / self.counts[bucket]
