"""Keeps what is worth most: the chance of reuse, times the compute saved, per byte."""

import itertools
import math
from bisect import bisect_left, insort
from typing import NamedTuple

from warmstate.cache.arena import CacheLayout
from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey
from warmstate.cache.history import ghost_capacity
from warmstate.cache.index import PrefixIndex
from warmstate.cache.ops import SaveKind, SavePoint, Traits
from warmstate.cache.policies.base import CachePolicy
from warmstate.cache.policies.reuse import ReuseModel, Watch
from warmstate.cache.tree import Checkpoint

# Positions that one continuation is expected to pass once, and those that many come back to.
PRIVATE = frozenset({SaveKind.USER, SaveKind.TURN, SaveKind.PROMPT_END, SaveKind.REPLY_END, SaveKind.PREEMPTED})
SHARED = frozenset({SaveKind.SYSTEM, SaveKind.FORK, SaveKind.BREAKPOINT})
SPARE = frozenset({SaveKind.STRIDE, SaveKind.PASSED})  # of use only if a request happens to fork there
GRADES_PER_OCTAVE = 2


class _Shelf(NamedTuple):
    """Checkpoints on one shelf differ only in age, so the cheapest is at one of its ends."""

    kind: SaveKind
    grade: int  # the logarithm of their value


class _Entry(NamedTuple):
    born: int
    serial: int
    value: float  # of a hit, per byte, scaled by the position's traits
    checkpoint: Checkpoint


class AdaptivePolicy(CachePolicy):
    kinds = frozenset(SaveKind) - {SaveKind.CHUNK_END, SaveKind.PASSED}

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__(layout)
        self._model = ReuseModel()
        self._watches = PrefixIndex[Watch](layout.block_size, ghost_capacity(layout))
        self._shelves: dict[_Shelf, list[_Entry]] = {}
        self._offered: dict[PrefixHash, tuple[_Shelf, _Entry]] = {}
        self._serials = itertools.count()

    def observe(self, prompt: HashedTokens) -> Traits:
        self._model.tick()
        watches = [watch for _, watch in self._watches.matches(prompt)]
        if not watches:
            return Traits(novelty=len(prompt).bit_length())
        # Only the deepest would have been used. The ends of earlier turns are now behind.
        hit, *others = watches
        for watch in others:
            if watch.kind in PRIVATE:
                self._watch(watch.key, SaveKind.PASSED, Traits())
        novelty = (len(prompt) - hit.key.length).bit_length()
        shared = next((watch.key.length for watch in others if watch.kind in SHARED), 0)
        if hit.kind in PRIVATE:
            self._watch(hit.key, SaveKind.PASSED, Traits(), hit=True)
            return Traits(hit.traits.returns + 1, novelty, shared)
        kind, returns = (hit.kind, hit.traits.returns + 1) if hit.kind in SHARED else (SaveKind.FORK, 0)
        self._watch(hit.key, kind, Traits(returns, 0, shared), hit=True)
        return Traits(0, novelty, hit.key.length)

    def expect(self, point: SavePoint, traits: Traits) -> None:
        known = self._watches.get(point.key.hash)
        if traits.shared_tokens >= point.key.length:
            traits = traits._replace(shared_tokens=0)
        if point.kind in PRIVATE and (known is None or known.kind in SPARE):
            self._watch(point.key, point.kind, traits)
        elif known is None or (known.kind is SaveKind.STRIDE and point.kind in SHARED):
            self._watch(point.key, point.kind, Traits(shared_tokens=traits.shared_tokens))
        elif point.kind not in (SaveKind.STRIDE, SaveKind.FORK):  # mere guesses renew nothing
            self._watch(point.key, known.kind, known.traits)

    def offer(self, checkpoint: Checkpoint) -> None:
        self.withdraw(checkpoint)
        watch = self._watches.get(checkpoint.key.hash) or Watch(checkpoint.key, SaveKind.PASSED, Traits(), 0)
        value = self._value(watch, checkpoint.gap_tokens, checkpoint.is_leaf)
        shelf = _Shelf(watch.kind, round(GRADES_PER_OCTAVE * math.log2(value)))
        entry = _Entry(watch.born, next(self._serials), value, checkpoint)
        insort(self._shelves.setdefault(shelf, []), entry)
        self._offered[checkpoint.key.hash] = shelf, entry

    def withdraw(self, checkpoint: Checkpoint) -> None:
        if checkpoint.key.hash in self._offered:
            shelf, entry = self._offered.pop(checkpoint.key.hash)
            entries = self._shelves[shelf]
            del entries[bisect_left(entries, entry)]
            if not entries:
                del self._shelves[shelf]

    def cheapest(self) -> Checkpoint | None:
        return self._lowest()[1].checkpoint if self._shelves else None

    def outbids(self, key: PrefixKey, gap_tokens: int) -> bool:
        watch = self._watches.get(key.hash)
        if not (watch and self._shelves):
            return False
        rate = self._model.hit_rate(watch.kind, watch.born)
        # The KV is in memory either way while the sequence runs, so only the slot is bid for.
        return rate * self._value(watch, gap_tokens, is_leaf=False) > self._lowest()[0]

    def is_spare(self, prefix_hash: PrefixHash) -> bool:
        watch = self._watches.get(prefix_hash)
        return watch is not None and watch.kind in SPARE

    def _lowest(self) -> tuple[float, _Entry]:
        hit_rate = self._model.hit_rate
        return min(
            (hit_rate(shelf.kind, entry.born) * entry.value, entry)
            for shelf, entries in self._shelves.items()
            for entry in (entries[0], entries[-1])
        )

    def _value(self, watch: Watch, gap_tokens: int, is_leaf: bool) -> float:
        """A position answers for its whole unshared branch, since the spare ones on it will not last."""
        branch = watch.key.length - watch.traits.shared_tokens
        saved = gap_tokens if watch.kind in SPARE and not is_leaf else branch
        size = self.layout.slot_bytes + is_leaf * branch * self.layout.kv_bytes_per_token
        return self._model.scale(watch) * saved / size

    def _watch(self, key: PrefixKey, kind: SaveKind, traits: Traits, hit: bool = False) -> None:
        """Starts the position's clock again, closing the watch that it had."""
        if previous := self._watches.get(key.hash):
            self._model.close(previous, hit)
        if forgotten := self._watches.put(key, self._model.open(key, kind, traits)):
            self._model.close(forgotten)
        if key.hash in self._offered:
            self.offer(self._offered[key.hash][1].checkpoint)
