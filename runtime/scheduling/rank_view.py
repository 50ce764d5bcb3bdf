"""What a rank reports to the router, and how loaded the router takes it to be, in prompt tokens."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from warmstate.cache.events import CacheEvent, Tier
from warmstate.cache.tiers.speeds import Price

# Waiting delays one request. Computing a prefix again also delays those behind it, and fills a
# second cache, so a queued token counts for less than a computed one.
WAIT_WEIGHT = 0.25
TOKENS_PER_STREAM = 64  # what a running request weighs in the queue
# Without a charge for recent work, a shallow shared hit draws every new conversation to one rank.
RECENT_WEIGHT = 0.02


class RankReport(NamedTuple):
    """`events` are numbered from `first_event` within an epoch. A snapshot replaces all before it."""

    rank: int
    epoch: str
    first_event: int
    events: list[CacheEvent]
    is_snapshot: bool
    requests_received: int
    queued_tokens: int
    streams: int
    is_full: bool = False  # a new request would wait for another to end
    prices: Mapping[Tier, Price] = {}


@dataclass
class RankView:
    alive: bool = True
    epoch: str = ""
    next_event: int = 0
    queued_tokens: int = 0
    streams: int = 0
    is_full: bool = False
    prices: Mapping[Tier, Price] = field(default_factory=dict)
    recent_tokens: float = 0
    requests_sent: int = 0
    unreported: deque[int] = field(default_factory=deque)  # the work of each request still on its way

    @property
    def queue(self) -> int:
        return self.queued_tokens + sum(self.unreported)

    @property
    def requests(self) -> int:
        return self.streams + len(self.unreported)

    @property
    def load(self) -> float:
        return WAIT_WEIGHT * (self.queue + TOKENS_PER_STREAM * self.requests) + RECENT_WEIGHT * self.recent_tokens

    def price(self, tier: Tier, tokens: int) -> float:
        """At least one token, so that the device wins a tie."""
        return max(self.prices.get(tier, Price()).of(tokens), 1)

    def hear(self, report: RankReport) -> None:
        if report.epoch != self.epoch:
            self.alive, self.requests_sent = True, max(report.requests_received, len(self.unreported))
        self.epoch, self.next_event = report.epoch, report.first_event + len(report.events)
        self.queued_tokens, self.streams = report.queued_tokens, report.streams
        self.is_full, self.prices = report.is_full, report.prices
        self.requests_sent = max(self.requests_sent, report.requests_received)  # an earlier router's may come late
        while len(self.unreported) > self.requests_sent - report.requests_received:
            self.unreported.popleft()
