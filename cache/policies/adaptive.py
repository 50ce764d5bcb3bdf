"""Keeps what is worth most: the chance of reuse, times the compute saved, per byte."""

import itertools
import math
from bisect import bisect_left, insort
from typing import NamedTuple

from warmstate.cache.arena import CacheLayout
from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey
from warmstate.cache.history import ghost_capacity
from warmstate.cache.index import PrefixIndex
from warmstate.cache.ops import SaveKind, SavePoint
from warmstate.cache.policies.base import CachePolicy
from warmstate.cache.policies.reuse import ReuseModel, Watch
from warmstate.cache.tree import Checkpoint

# Positions that one continuation is expected to pass once, as opposed to shared ones.
PRIVATE = frozenset({SaveKind.TURN, SaveKind.PROMPT_END, SaveKind.REPLY_END, SaveKind.PREEMPTED})
# Guesses, which never overrule what is already known of a position.
GUESSES = frozenset({SaveKind.STRIDE, SaveKind.FORK})
GRADES_PER_OCTAVE = 2


class _Shelf(NamedTuple):
    """Checkpoints on one shelf differ only in age, so the cheapest is at one of its ends."""

    kind: SaveKind
    returns: int
    grade: int  # the logarithm of tokens saved per byte


class _Entry(NamedTuple):
    born: int
    serial: int
    tokens_per_byte: float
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

    def observe(self, prompt: HashedTokens) -> int:
        self._model.tick()
        watches = [watch for _, watch in self._watches.matches(prompt)]
        returns = watches[0].returns + 1 if watches and watches[0].kind in PRIVATE else 0
        for watch in watches:
            hit = watch is watches[0]  # only the deepest would have been used
            if watch.kind in PRIVATE:
                self._watch(watch.key, SaveKind.PASSED, 0, hit)
            elif hit and watch.kind in (SaveKind.PASSED, SaveKind.STRIDE):
                self._watch(watch.key, SaveKind.FORK, 0, hit)
            elif hit:
                self._watch(watch.key, watch.kind, watch.returns + 1, hit)
        return returns

    def expect(self, point: SavePoint, returns: int) -> None:
        known = self._watches.get(point.key.hash)
        if known is None or known.kind is SaveKind.STRIDE:
            self._watch(point.key, point.kind, returns if point.kind in PRIVATE else 0)
        elif point.kind in PRIVATE and known.kind is SaveKind.PASSED:
            self._watch(point.key, point.kind, returns)
        elif point.kind not in GUESSES and known.born < self._model.now:
            self._watch(point.key, known.kind, known.returns)

    def offer(self, checkpoint: Checkpoint) -> None:
        self.withdraw(checkpoint)
        watch = self._watches.get(checkpoint.key.hash) or Watch(checkpoint.key, SaveKind.PASSED, 0, 0)
        tokens_per_byte = self._tokens_per_byte(checkpoint.saved_tokens, checkpoint.own_tokens)
        shelf = _Shelf(watch.kind, watch.returns, round(GRADES_PER_OCTAVE * math.log2(tokens_per_byte)))
        entry = _Entry(watch.born, next(self._serials), tokens_per_byte, checkpoint)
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

    def outbids(self, point: SavePoint, saved_tokens: int) -> bool:
        watch = self._watches.get(point.key.hash)
        if not (watch and self._shelves):
            return False
        rate = self._model.hit_rate(watch.kind, watch.returns, watch.born)
        # The KV is in memory either way while the sequence runs, so only the slot is bid for.
        return rate * self._tokens_per_byte(saved_tokens, 0) > self._lowest()[0]

    def _lowest(self) -> tuple[float, _Entry]:
        hit_rate = self._model.hit_rate
        return min(
            (hit_rate(shelf.kind, shelf.returns, entry.born) * entry.tokens_per_byte, entry)
            for shelf, entries in self._shelves.items()
            for entry in (entries[0], entries[-1])
        )

    def _tokens_per_byte(self, saved_tokens: int, own_tokens: int) -> float:
        return saved_tokens / (self.layout.slab_bytes + own_tokens * self.layout.kv_bytes_per_token)

    def _watch(self, key: PrefixKey, kind: SaveKind, returns: int, hit: bool = False) -> None:
        """Starts the position's clock again, closing the watch that it had."""
        if previous := self._watches.get(key.hash):
            self._model.close(previous, hit)
        if forgotten := self._watches.put(key, self._model.open(key, kind, returns)):
            self._model.close(forgotten)
        if key.hash in self._offered:
            self.offer(self._offered[key.hash][1].checkpoint)
