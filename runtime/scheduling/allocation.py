"""Gives a queued sequence its hit and its memory, or starts the fetch that it should wait for."""

from warmstate.cache.planner import SavePlanner
from warmstate.cache.stats import MissCause
from warmstate.cache.tiers.fetching import Verdict
from warmstate.cache.tiers.hierarchy import Hierarchy
from warmstate.runtime.scheduling.sequence import Sequence


class Allocator:
    def __init__(self, caches: Hierarchy, planner: SavePlanner, running: list[Sequence]) -> None:
        self._caches, self._cache, self._fetcher = caches, caches.device, caches.fetcher
        self._planner = planner
        self._running = running
        self._refusals: dict[Sequence, tuple[int, ...]] = {}  # with the circumstances of each
        self._departures = 0

    @property
    def has_refused(self) -> bool:
        """Whether a queued sequence found too little memory when it last tried."""
        return bool(self._refusals)

    def would_refuse(self, seq: Sequence) -> bool:
        """Whether nothing has changed since it was refused. This is cheap, and a try costs as much as its hit."""
        return self._refusals.get(seq) == self._circumstances() and not self._is_alone

    def allocate(self, seq: Sequence) -> Verdict:
        """After GO the sequence holds all that its prompt needs, and is counted in the stats."""
        is_alone = self._is_alone
        verdict = Verdict.GO if seq.scores_prompt else self._fetcher.consider(seq, len(self._running))
        if is_alone and verdict is not Verdict.WAIT:
            verdict = self._place_alone(seq)
        elif verdict is Verdict.GO and not self._place(seq):
            verdict = Verdict.NO_ROOM
        self._refusals.pop(seq, None)
        if verdict is Verdict.NO_ROOM:
            self._refusals[seq] = self._circumstances()
        elif verdict is Verdict.GO:
            self._account(seq)
        return verdict

    def forget(self, seq: Sequence) -> None:
        """The sequence has left the queue."""
        self._fetcher.forget(seq)
        self._refusals.pop(seq, None)
        self._departures += 1

    @property
    def _is_alone(self) -> bool:
        return not (self._running or self._caches.tiers.holds_device_memory)

    def _circumstances(self) -> tuple[int, ...]:
        cache, moves = self._cache, self._caches.tiers.num_finished
        return len(self._running), self._departures, cache.slots.num_pinned, cache.stats.promotions, moves

    def _place(self, seq: Sequence) -> bool:
        hit = None if seq.scores_prompt else self._cache.checkpoints.find(seq.tokens)
        return self._cache.admit(seq, hit, spare_pages=len(self._running))

    def _place_alone(self, seq: Sequence) -> Verdict:
        if self._place(seq) or (self._caches.make_way() and self._place(seq)):
            return Verdict.GO
        # A hit's pages may be scattered over every slab. Cold, a request always fits.
        return Verdict.GO if self._cache.admit(seq, None) else Verdict.NO_ROOM

    def _account(self, seq: Sequence) -> None:
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.num_computed
            self._planner.account(seq, seq.request.route.best_hit_elsewhere)
            if seq.num_computed:
                self._caches.storer.note(seq.tokens.key(seq.num_computed))
        elif len(seq.tokens) == seq.prompt_length and (lost := seq.cached_tokens - seq.num_computed) > 0:
            seq.cached_tokens -= lost
            self._cache.stats.cached_tokens -= lost
            self._cache.stats.computed_tokens[MissCause.EVICTED] += lost
