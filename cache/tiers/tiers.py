"""What each tier holds, and the moves that are under way between them."""

import itertools
import logging
from dataclasses import asdict, dataclass
from typing import Any

from warmstate.cache.events import CacheEvent, Tier
from warmstate.cache.hashing import HashedTokens, PrefixHash
from warmstate.cache.index import PrefixIndex
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.stats import MoveStats
from warmstate.cache.tiers.carriers import Carrier
from warmstate.cache.tiers.messages import DiskNews, Move, MoveResult, Order, Place, Rescan
from warmstate.cache.tiers.speeds import Speeds

log = logging.getLogger(__name__)

MIN_MOVED_TOKENS = 32  # fewer cost less than the step that computes them
MAX_WARNINGS = 64


@dataclass(eq=False)
class Transit:
    """A move under way, and the memory that is held at its ends."""

    move: Move
    carriers: tuple[Carrier | None, Carrier | None]
    void: bool = False  # after a reset, nothing is published
    result: MoveResult | None = None

    @property
    def hash(self) -> PrefixHash:
        return self.move.tokens.key(len(self.move.tokens)).hash


class Tiers:
    def __init__(self, device: LinearStatePrefixCache, host: LinearStatePrefixCache | None, has_disk: bool) -> None:
        self.device, self.host, self.has_disk = device, host, has_disk
        self.pools = [device, host] if host else [device]
        self.on_disk = PrefixIndex[bool](device.layout.block_size)
        self.speeds = Speeds(device.layout)
        self.transits: dict[int, Transit] = {}
        self.orders: list[Order] = []  # for the owner to drain
        self.ids = itertools.count()
        self.num_finished = self.clears_pending = 0
        self.clear_error: str | None = None  # why the latest reset left entries on disk
        self._loans: dict[int, Carrier] = {}
        self._stats = {tier: MoveStats() for tier in (Tier.HOST, Tier.DISK, Tier.PEER)}
        self._disk_bytes = self._disk_limit = 0
        self._warned: set[str] = set()

    @property
    def holds_device_memory(self) -> bool:
        """Beyond loans, which can be called in."""
        return any(Tier.DEVICE in (t.move.source.tier, t.move.target.tier) for t in self.transits.values())

    def listen(self, events: list[CacheEvent]) -> None:
        for pool in self.pools:
            pool.checkpoints.events = events

    def snapshot(self) -> list[CacheEvent]:
        stores = [pool.checkpoints for pool in self.pools]
        held = [CacheEvent(key, True, store.tier) for store in stores for key, _ in store.resumable.items()]
        return held + [CacheEvent(key, True, Tier.DISK) for key, _ in self.on_disk.items()]

    def depths(self, tokens: HashedTokens) -> dict[Tier, int]:
        """How deep each of this rank's own tiers can resume."""
        hits = {pool.checkpoints.tier: pool.checkpoints.find(tokens) for pool in self.pools}
        depths = {tier: hit.key.length if hit else 0 for tier, hit in hits.items()}
        return depths | ({Tier.DISK: self.on_disk.deepest(tokens)} if self.on_disk and not self.clears_pending else {})

    def pin(self, pool: LinearStatePrefixCache, tokens: HashedTokens) -> Carrier | None:
        """Pins the checkpoint that stands exactly at the end of `tokens`."""
        tip = pool.checkpoints.resumable.get(tokens.key(len(tokens)).hash)
        return Carrier.of(pool, tip, tokens) if tip and tip.spells(tokens) else None

    # Moves

    def start(self, tokens: HashedTokens, source: Carrier | Place, target: Carrier | Place) -> Transit:
        first_page = target.first_empty_page if isinstance(target, Carrier) else 0
        (origin, from_carrier), (goal, to_carrier) = (
            (end.place, end) if isinstance(end, Carrier) else (end, None) for end in (source, target)
        )
        move = Move(next(self.ids), tokens, first_page, origin, goal)
        transit = self.transits[move.id] = Transit(move, (from_carrier, to_carrier))
        self.orders.append(move)
        return transit

    def finish(self, result: MoveResult) -> Transit:
        """A move that failed publishes nothing. Either way, all that it held is let go."""
        transit = self.transits.pop(result.id)
        (source, target), move = transit.carriers, transit.move
        transit.result, self.num_finished = result, self.num_finished + 1
        if source:
            source.release()
        if target and (result.error or transit.void):
            target.release()
        elif target:
            target.publish()
        is_fetch = move.target.tier is Tier.DEVICE
        tier = move.source.tier if is_fetch else move.target.tier
        stats = self._stats[tier]
        if result.error:
            self.fault(tier, result.error)
            if is_fetch and tier is Tier.DISK:
                self._note_on_disk(CacheEvent(move.tokens.key(len(move.tokens)), False, tier))
        elif is_fetch:
            stats.fetches += 1
            stats.fetched_tokens += len(move.tokens)
            stats.fetched_bytes += result.num_bytes
            self.speeds.record(tier, result.num_bytes, result.seconds)
        elif result.num_bytes:
            stats.stores += 1
            stats.stored_bytes += result.num_bytes
        return transit

    def moving_to(self, tier: Tier) -> list[Transit]:
        return [transit for transit in self.transits.values() if transit.move.target.tier is tier]

    # Loans to other ranks

    def lendable(self, tokens: HashedTokens) -> int:
        return max(depth for tier, depth in self.depths(tokens).items() if tier is not Tier.DISK)

    def lend(self, tokens: HashedTokens) -> tuple[int, Place] | None:
        """Pins the checkpoint at the end of `tokens` until it is given back."""
        for pool in self.pools:
            if carrier := self.pin(pool, tokens):
                self._loans[loan := next(self.ids)] = carrier
                return loan, carrier.place
        return None

    def give_back(self, loan: int) -> bool:
        """False if it had been called in already, so that what was read may be anything."""
        if carrier := self._loans.pop(loan, None):
            carrier.release()
            self.num_finished += 1
        return carrier is not None

    def call_in_loans(self) -> bool:
        """Those that pin the device's memory. Whether there was any."""
        loans = [loan for loan, carrier in self._loans.items() if carrier.pool is self.device]
        return sum(map(self.give_back, loans)) > 0

    # The disk

    def hear(self, news: DiskNews) -> None:
        for keys, resumable in ((news.removed, False), (news.added, True)):
            for key in keys:
                self._note_on_disk(CacheEvent(key, resumable, Tier.DISK))
        for fault in news.faults:
            self.fault(Tier.DISK, fault)
        self._disk_bytes, self._disk_limit = news.num_bytes, news.limit_bytes
        if news.cleared:
            self.clears_pending -= 1
            self.clear_error = news.clear_error

    def reset(self) -> None:
        for pool in self.pools:
            pool.reset()
        for transit in self.transits.values():
            transit.void = True
        if self.has_disk:
            self.clears_pending += 1
            self.orders.append(Rescan(clear=True))

    def report(self) -> dict[str, Any]:
        held = {}
        if self.host:
            limit = self.host.layout.num_slabs * self.host.layout.slab_bytes
            used = limit - self.host.free_bytes
            held[Tier.HOST] = len(self.host.checkpoints.resumable), used, limit
        if self.has_disk:
            held[Tier.DISK] = len(self.on_disk), self._disk_bytes, self._disk_limit
        fields = "checkpoints", "bytes", "limit_bytes"
        return {
            "moving": len(self.transits) + len(self._loans),
            "moves": {tier.value: asdict(stats) for tier, stats in self._stats.items()},
            "tiers": {tier.value: dict(zip(fields, counts, strict=True)) for tier, counts in held.items()},
        }

    def _note_on_disk(self, event: CacheEvent) -> None:
        if event.resumable:
            self.on_disk.put(event.key, True)
        else:
            self.on_disk.pop(event.key.hash)
        if (events := self.device.checkpoints.events) is not None:
            events.append(event)

    def fault(self, tier: Tier, cause: str) -> None:
        self._stats[tier].failures += 1
        if cause not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(cause)
            log.warning("warning: %s cache: %s; more of these are only counted", tier, cause)
