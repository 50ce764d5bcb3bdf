"""Chooses a rank for each request, from what the ranks say they can resume.

Every term of the choice is in prompt tokens.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from warmstate.cache.checkpoints import CacheEvent
from warmstate.cache.hashing import HashedTokens, PrefixHash
from warmstate.cache.index import PrefixIndex

Routing = Literal["prefix", "round-robin"]
T = TypeVar("T")

# Waiting delays one request. Computing a prefix again also delays those behind it, and fills a
# second cache, so a queued token counts for less than a computed one.
WAIT_WEIGHT = 0.25
TOKENS_PER_STREAM = 64  # what a running request weighs in the queue
# Without a charge for recent work, a shallow shared hit draws every new conversation to one rank.
RECENT_WEIGHT = 0.02
RECENT_REQUESTS = 64  # for each rank: the age at which work has faded to 1/e
# A rank that has seen a prefix but holds no checkpoint of it is computing it, or will learn from
# its return and save it.
SEEN_WEIGHT = 0.5
# What a conversation's future turns are taken to be worth: a reason for it to stay where it is,
# and the least load that it brings to a rank.
CONVERSATION_TOKENS = 256
GHOST_SPACING_TOKENS = 128
MAX_GHOSTS = 1 << 18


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


class Route(NamedTuple):
    rank: int
    expected_hit: int
    best_hit_elsewhere: int


@dataclass
class _Rank:
    alive: bool = True
    epoch: str = ""
    next_event: int = 0
    queued_tokens: int = 0
    streams: int = 0
    recent_tokens: float = 0
    requests_sent: int = 0
    unreported: deque[int] = field(default_factory=deque)  # the work of each request still on its way

    @property
    def load(self) -> float:
        queue = self.queued_tokens + sum(self.unreported) + TOKENS_PER_STREAM * (self.streams + len(self.unreported))
        return WAIT_WEIGHT * queue + RECENT_WEIGHT * self.recent_tokens


class Router:
    def __init__(self, num_ranks: int, block_size: int, routing: Routing = "prefix") -> None:
        self._ranks = [_Rank() for _ in range(num_ranks)]
        self._routing = routing
        self._holders = PrefixIndex[int](block_size)  # a bit for each rank
        self._spacing = -(-GHOST_SPACING_TOKENS // block_size)
        self._last_rank: OrderedDict[PrefixHash, int] = OrderedDict()
        self._drawn: OrderedDict[PrefixHash, tuple[int, PrefixHash]] = OrderedDict()
        self._routed = self._predicted_tokens = self._resyncs = 0

    def route(self, prompt: HashedTokens, copies: int = 1) -> Route | None:
        """Picks a rank for `copies` requests with this prompt. None if no rank is alive."""
        alive = [i for i, rank in enumerate(self._ranks) if rank.alive]
        if not alive:
            return None
        depths = self.depths(prompt)
        if self._routing == "round-robin":
            chosen = alive[self._routed % len(alive)]
        else:
            pulls = self._pulls(prompt, depths)
            chosen = min(alive, key=lambda i: self._ranks[i].load - pulls[i])
            for prefix_hash in prompt.hashes[self._spacing :: self._spacing]:
                _remember(self._last_rank, prefix_hash, chosen)
        self._charge(self._ranks[chosen], len(prompt) - depths[chosen], copies)
        self._routed += 1
        self._predicted_tokens += copies * depths[chosen]
        return Route(chosen, depths[chosen], max(depths[:chosen] + depths[chosen + 1 :], default=0))

    def depths(self, prompt: HashedTokens) -> list[int]:
        """How deep each rank can resume."""
        depths, unknown = [0] * len(self._ranks), (1 << len(self._ranks)) - 1
        for key, holders in self._holders.matches(prompt):
            found = holders & unknown
            unknown ^= found
            while found:
                rank = found.bit_length() - 1
                depths[rank] = key.length
                found ^= 1 << rank
            if not unknown:
                break
        return depths

    def update(self, report: RankReport) -> bool:
        """Returns False after a gap or a restart. The rank must then send a snapshot."""
        rank = self._ranks[report.rank]
        if report.is_snapshot:
            self._forget(report.rank)
        elif (report.epoch, report.first_event) != (rank.epoch, rank.next_event):
            self._resyncs += 1
            return False
        if report.epoch != rank.epoch:
            rank.alive, rank.requests_sent = True, max(report.requests_received, len(rank.unreported))
        rank.epoch, rank.next_event = report.epoch, report.first_event + len(report.events)
        for event in report.events:
            self._apply(report.rank, event)
        rank.queued_tokens, rank.streams = report.queued_tokens, report.streams
        while len(rank.unreported) > max(0, rank.requests_sent - report.requests_received):
            rank.unreported.popleft()
        return True

    def mark_dead(self, rank: int) -> None:
        self._ranks[rank].alive = False
        self._ranks[rank].unreported.clear()
        self._forget(rank)

    def report(self) -> dict[str, Any]:
        return {
            "routing": self._routing,
            "requests": self._routed,
            "predicted_cached_tokens": self._predicted_tokens,
            "prefixes": len(self._holders),
            "ghosts": len(self._last_rank) + len(self._drawn),
            "resyncs": self._resyncs,
        }

    def _pulls(self, prompt: HashedTokens, depths: list[int]) -> list[float]:
        """What each rank's cache is worth to this request."""
        pulls: list[float] = list(depths)
        known = max(depths)
        for block in reversed(range(self._spacing, len(prompt.hashes), self._spacing)):
            if (rank := self._last_rank.get(prompt.hashes[block])) is not None:
                seen = block * prompt.block_size
                pulls[rank] += SEEN_WEIGHT * max(0, seen - depths[rank])
                known = max(known, seen)
                break
        if not known:
            return pulls
        best = max(pulls)
        pulls = [pull + CONVERSATION_TOKENS * (pull == best) for pull in pulls]
        # A prefix pulls less the more work it has drawn, and not at all once that exceeds what a
        # copy would cost. So a system prompt spreads, while a document with a few questions stays.
        anchor, whole = prompt.key(known).hash, prompt.key(len(prompt)).hash
        drawn, previous = self._drawn.get(anchor, (0, None))
        if whole == previous:  # a retry is no new work
            return pulls
        _remember(self._drawn, anchor, (drawn + max(len(prompt) - known, CONVERSATION_TOKENS), whole))
        return [max(pull, drawn) for pull in pulls]

    def _charge(self, chosen: _Rank, tokens: int, copies: int) -> None:
        fade = 1 - 1 / (RECENT_REQUESTS * len(self._ranks))
        for rank in self._ranks:
            rank.recent_tokens *= fade
        chosen.recent_tokens += tokens
        chosen.requests_sent += copies
        chosen.unreported += [tokens] + [0] * (copies - 1)

    def _apply(self, rank: int, event: CacheEvent) -> None:
        others = (self._holders.pop(event.key.hash) or 0) & ~(1 << rank)
        if holders := others | event.resumable << rank:
            self._holders.put(event.key, holders)

    def _forget(self, rank: int) -> None:
        for key, holders in self._holders.items():
            if holders >> rank & 1:
                self._apply(rank, CacheEvent(key, False))


def _remember(ghosts: OrderedDict[PrefixHash, T], prefix_hash: PrefixHash, value: T) -> None:
    ghosts[prefix_hash] = value
    ghosts.move_to_end(prefix_hash)
    if len(ghosts) > MAX_GHOSTS:
        ghosts.popitem(last=False)
