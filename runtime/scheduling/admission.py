"""The queue, and the way from it into the running set."""

import itertools
from bisect import insort
from collections.abc import Iterator

from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.planner import SavePlanner
from warmstate.cache.stats import MissCause
from warmstate.runtime.scheduling.sequence import Sequence

FORK_LOOKAHEAD = 64  # queued requests that a newly admitted one is compared with


class Admission:
    """First come, first served, except that a request which waits for a shared prefix lets others by."""

    def __init__(self, cache: LinearStatePrefixCache, planner: SavePlanner, max_running: int) -> None:
        self._cache = cache
        self._planner = planner
        self._max_running = max_running
        self._failed_attempt: tuple[int, ...] | None = None
        self.waiting: list[Sequence] = []  # these hold no memory
        self.running: list[Sequence] = []

    def arrive(self, seq: Sequence) -> None:
        self._planner.arrive(seq)
        self._follows(seq, self.running)  # now, before a running prompt passes their fork
        self.enqueue(seq)

    def enqueue(self, seq: Sequence) -> None:
        insort(self.waiting, seq, key=lambda s: s.arrival)

    def admit(self) -> Iterator[Sequence]:
        """Admits one more each time that it is asked, while memory allows."""
        for seq in self.waiting[:]:
            if len(self.running) >= self._max_running:
                return
            if self._follows(seq, self.running):
                continue
            if not self._place(seq):
                return
            self.waiting.remove(seq)
            insort(self.running, seq, key=lambda s: s.arrival)
            self._account(seq)
            if not seq.setbacks:
                self._planner.plan(seq)
            for other in itertools.islice(self.waiting, FORK_LOOKAHEAD):
                self._follows(other, [seq])
            yield seq

    def _follows(self, seq: Sequence, others: list[Sequence]) -> bool:
        leaders = (s for s in others if not (s.exit or s.setbacks) and s.num_computed < s.prompt_length)
        return not seq.scores_prompt and self._planner.follow(seq, leaders)

    def _place(self, seq: Sequence) -> bool:
        # A try costs as much as the hit is long, so one that failed waits for something to change.
        attempt = seq.arrival, len(self.running), self._cache.checkpoints.num_pinned, self._cache.stats.promotions
        if self.running and attempt == self._failed_attempt:
            return False
        hit = None if seq.scores_prompt else self._cache.checkpoints.find(seq.tokens)
        placed = self._cache.admit(seq, hit, spare_pages=len(self.running))
        # A hit's pages may be scattered over every slab. Cold, a request always fits when alone.
        placed = placed or (not self.running and self._cache.admit(seq, None))
        self._failed_attempt = None if placed else attempt
        return placed

    def _account(self, seq: Sequence) -> None:
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.num_computed
            self._planner.account(seq, seq.request.best_hit_elsewhere)
        elif len(seq.tokens) == seq.prompt_length and (lost := seq.cached_tokens - seq.num_computed) > 0:
            seq.cached_tokens -= lost
            self._cache.stats.cached_tokens -= lost
            self._cache.stats.computed_tokens[MissCause.EVICTED] += lost
