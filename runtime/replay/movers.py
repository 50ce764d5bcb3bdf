"""A stand-in for the workers' movers: a move takes as long as its bytes do on their link."""

import heapq
import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

from warmstate.cache.arena import CacheLayout
from warmstate.cache.events import Tier
from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey
from warmstate.cache.tiers.messages import Answer, DiskNews, Inquiry, Move, MoveResult, Notice, Touch
from warmstate.runtime.scheduling.scheduler import Scheduler

LATENCY_SECONDS = 1e-3


@dataclass(frozen=True)
class Links:
    """In GB/s."""

    host: float = 25
    disk: float = 2
    peer: float = 2


class _Disk:
    """One folder for all ranks, which stores a page once and drops what was used longest ago."""

    def __init__(self, layout: CacheLayout, limit: int) -> None:
        self._layout, self._limit = layout, limit
        self._users: Counter[PrefixHash] = Counter()
        self.entries: OrderedDict[PrefixHash, tuple[PrefixKey, list[PrefixHash]]] = OrderedDict()

    @property
    def _size(self) -> int:
        return len(self.entries) * self._layout.state_bytes + len(self._users) * self._layout.page_bytes

    def touch(self, prefix_hash: PrefixHash) -> bool:
        if prefix_hash in self.entries:
            self.entries.move_to_end(prefix_hash)
        return prefix_hash in self.entries

    def save(self, tokens: HashedTokens) -> tuple[int, DiskNews]:
        key, before, removed = tokens.key(len(tokens)), self._size, []
        if not self.touch(key.hash):
            self.entries[key.hash] = key, (pages := list({*tokens.hashes[1:], key.hash}))
            self._users.update(pages)
        written = self._size - before
        while self._size > self._limit:
            oldest, pages = self.entries.popitem(last=False)[1]
            removed.append(oldest)
            for page in pages:
                self._users[page] -= 1
                if not self._users[page]:
                    del self._users[page]
        return written, DiskNews([key] * (key.hash in self.entries), removed, self._size, self._limit, [])


class Movers:
    """Ranks run on clocks of their own, so one lends what it has at once, and is never waited for."""

    def __init__(self, layout: CacheLayout, schedulers: list[Scheduler], links: Links, disk_bytes: int) -> None:
        self._layout, self._schedulers = layout, schedulers
        self._speeds = {Tier.HOST: links.host, Tier.DISK: links.disk, Tier.PEER: links.peer}
        self._disk = _Disk(layout, disk_bytes)
        self._due: list[list[tuple[float, int, Notice]]] = [[] for _ in schedulers]
        self._busy_until: defaultdict[tuple[int, Tier, Tier], float] = defaultdict(float)
        self._serials = itertools.count()

    def next_due(self, rank: int) -> float:
        return self._due[rank][0][0] if self._due[rank] else math.inf

    def deliver(self, rank: int, now: float) -> bool:
        """Whether anything was due."""
        due, any_due = self._due[rank], self.next_due(rank) <= now
        while self.next_due(rank) <= now:
            self._schedulers[rank].caches.hear(heapq.heappop(due)[2])
        return any_due

    def start(self, rank: int, now: float) -> None:
        for order in self._schedulers[rank].take_orders():
            match order:
                case Touch():
                    self._disk.touch(order.hash)
                case Inquiry():
                    length = self._schedulers[order.rank].tiers.lendable(order.tokens)
                    self._notify(rank, now + LATENCY_SECONDS, Answer(order.id, length))
                case Move():
                    self._move(rank, now, order)

    def _move(self, rank: int, now: float, move: Move) -> None:
        source, target, layout = move.source.tier, move.target.tier, self._layout
        size = layout.state_bytes + (layout.pages_for(len(move.tokens)) - move.first_page) * layout.page_bytes
        if target is Tier.DISK:
            size, news = self._disk.save(move.tokens)
            for scheduler in self._schedulers:
                scheduler.caches.hear(news)
        elif source is Tier.DISK:
            self._disk.touch(move.tokens.key(len(move.tokens)).hash)
        seconds = LATENCY_SECONDS + size / (1e9 * self._speeds[source if target is Tier.DEVICE else target])
        lane = rank, source, target
        self._busy_until[lane] = max(self._busy_until[lane], now) + seconds
        self._notify(rank, self._busy_until[lane], MoveResult(move.id, size, seconds))

    def _notify(self, rank: int, when: float, notice: Notice) -> None:
        heapq.heappush(self._due[rank], (when, next(self._serials), notice))
