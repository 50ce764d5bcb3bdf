"""The queue, and the way from it into the running set."""

import itertools
from bisect import insort
from collections.abc import Iterator

from warmstate.cache.ops import CachedSequence
from warmstate.cache.planner import MIN_SHARED_TOKENS, SavePlanner
from warmstate.cache.stats import MissCause
from warmstate.cache.tiers.fetching import Verdict
from warmstate.cache.tiers.hierarchy import Hierarchy
from warmstate.runtime.scheduling.sequence import Sequence

FORK_LOOKAHEAD = 64  # queued requests that a newly admitted one is compared with


class Admission:
    """First come, first served, except that a request which waits for a prefix lets others by."""

    def __init__(self, caches: Hierarchy, planner: SavePlanner, max_running: int) -> None:
        self._caches, self._cache, self._fetcher = caches, caches.device, caches.fetcher
        self._planner = planner
        self._max_running = max_running
        self._failed_attempt: tuple[int, ...] | None = None
        self.waiting: list[Sequence] = []  # these hold no memory
        self.running: list[Sequence] = []

    @property
    def is_blocked(self) -> bool:
        """Whether the next in the queue has found too little memory."""
        return self._failed_attempt is not None

    @property
    def is_full(self) -> bool:
        return self.is_blocked or len(self.running) >= self._max_running

    def arrive(self, seq: Sequence) -> None:
        self._planner.arrive(seq)
        self._follows(seq, self.running)  # now, before a running prompt passes their fork
        if seq.request.route.donor is not None and not seq.scores_prompt:
            self._fetcher.inquire(seq, seq.request.route.donor)
        self.enqueue(seq)

    def enqueue(self, seq: Sequence) -> None:
        insort(self.waiting, seq, key=lambda s: s.arrival)

    def dequeue(self, seq: Sequence) -> None:
        self.waiting.remove(seq)
        self._fetcher.forget(seq)
        self._failed_attempt = None

    def admit(self) -> Iterator[Sequence]:
        """Admits one more each time that it is asked, while memory allows."""
        for seq in self.waiting[:]:
            if len(self.running) >= self._max_running:
                return
            if self._fetcher.is_waiting(seq) or self._follows(seq, self.running):
                continue
            if (verdict := self._try(seq)) is Verdict.NO_ROOM:
                return
            if verdict is Verdict.WAIT:
                continue
            self.dequeue(seq)
            insort(self.running, seq, key=lambda s: s.arrival)
            self._account(seq)
            if not seq.setbacks:
                self._planner.plan(seq)
            for other in itertools.islice(self.waiting, FORK_LOOKAHEAD):
                self._follows(other, [seq])
            yield seq

    def will_save(self, asker: CachedSequence, held: int) -> bool:
        """Whether another rank's sequence should wait for more than the `held` tokens of it to be saved here.

        It should if that takes at most two computations of them: the first may be past the fork already.
        A sequence that itself waits for another rank is not waited for, so no ring can form.
        """
        queue = [] if self.is_full else [seq for seq in self.waiting if seq.request.route.donor is None]
        ahead = 0
        for seq in (*self.running, *queue):
            shared = min(asker.tokens.common_length(seq.tokens), asker.tokens.floor(len(asker.tokens) - 1))
            is_near = shared - held >= MIN_SHARED_TOKENS and ahead <= 2 * (shared - held)
            if is_near and (not seq.pages or self._planner.follow(asker, self._leaders([seq]))):
                return True
            ahead += seq.tokens_to_prefill
        return False

    def _follows(self, seq: Sequence, others: list[Sequence]) -> bool:
        return not seq.scores_prompt and self._planner.follow(seq, self._leaders(others))

    def _leaders(self, others: list[Sequence]) -> Iterator[Sequence]:
        return (s for s in others if not (s.exit or s.setbacks) and s.num_computed < s.prompt_length)

    def _try(self, seq: Sequence) -> Verdict:
        is_alone = not (self.running or self._caches.tiers.holds_device_memory)
        # A try costs as much as the hit is long, so one that failed waits for something to change.
        attempt = seq.arrival, *self._circumstances()
        if attempt == self._failed_attempt and not is_alone:
            return Verdict.NO_ROOM
        verdict = Verdict.GO if seq.scores_prompt else self._fetcher.consider(seq, len(self.running))
        if is_alone and verdict is not Verdict.WAIT:
            verdict = self._place_alone(seq)
        elif verdict is Verdict.GO and not self._place(seq):
            verdict = Verdict.NO_ROOM
        self._failed_attempt = attempt if verdict is Verdict.NO_ROOM else None
        return verdict

    def _circumstances(self) -> tuple[int, ...]:
        cache, tiers = self._cache, self._caches.tiers
        return len(self.running), cache.checkpoints.num_pinned, cache.stats.promotions, tiers.num_finished

    def _place(self, seq: Sequence) -> bool:
        hit = None if seq.scores_prompt else self._cache.checkpoints.find(seq.tokens)
        return self._cache.admit(seq, hit, spare_pages=len(self.running))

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
