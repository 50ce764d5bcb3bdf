"""Where each sequence stops to save, and who waits for whom."""

from bisect import insort
from collections.abc import Iterable

from warmstate.cache.arena import CacheLayout
from warmstate.cache.hashing import PrefixKey
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.ops import CachedSequence, SaveKind, SavePoint
from warmstate.cache.stats import MissCause, SkipReason

MIN_SHARED_TOKENS = 32  # a shorter shared run costs less to compute than a step of its own
MIN_STRIDE_TOKENS = 2048
LIGHT_STATE_TOKENS = 16  # a state is light if it weighs less than this much KV
LIGHT_STRIDE_TOKENS = 512  # a save ends its chunk, and shorter chunks would slow prefill down


def stride_tokens(layout: CacheLayout) -> int:
    """How far apart a long prompt's spare checkpoints are. They never outweigh the KV between them."""
    is_light = 0 < layout.state_bytes < LIGHT_STATE_TOKENS * layout.kv_bytes_per_token
    tokens = LIGHT_STRIDE_TOKENS if is_light else MIN_STRIDE_TOKENS
    return max(layout.pages_per_slab, layout.pages_for(tokens)) * layout.block_size


class SavePlanner:
    """Proposes every position that might be come back to. The policy's `kinds` say which count."""

    def __init__(self, cache: LinearStatePrefixCache, step_tokens: int) -> None:
        self._cache = cache
        self._policy = cache.policy
        self._history = cache.checkpoints.history
        layout = cache.layout
        self._stride = stride_tokens(layout)
        # Where the chunks of a prompt would end if each had a whole step. The real ones may be far shorter.
        self._chunk = max(1, step_tokens // layout.block_size) * layout.block_size

    def arrive(self, seq: CachedSequence) -> None:
        seq.seen_length = self._history.seen_length(seq.tokens)
        self._history.remember(seq.tokens)

    def account(self, seq: CachedSequence, elsewhere: int) -> None:
        """Counts a newly admitted request: what it reuses, and why the rest must be computed."""
        stats, done = self._cache.stats, seq.num_computed
        stats.prompt_tokens += len(seq.tokens)
        stats.cached_tokens += done
        for cause, end in (
            *((cause, seq.out_of_reach.get(cause, 0)) for cause in (MissCause.FETCH_FAILED, MissCause.NOT_FETCHED)),
            (MissCause.OTHER_RANK, elsewhere),
            (MissCause.EVICTED, self._history.evicted.deepest(seq.tokens)),
            (MissCause.NO_CHECKPOINT, seq.seen_length),
            (MissCause.NEVER_SEEN, len(seq.tokens)),
        ):
            stats.computed_tokens[cause] += max(0, end - done)
            done = max(done, end)
        seq.traits = self._policy.observe(seq.tokens)

    def plan(self, seq: CachedSequence) -> None:
        """Lays out the saves of a sequence that has just been admitted."""
        tokens, resume = seq.tokens, seq.num_computed
        last = tokens.floor(len(tokens) - 1)
        strides = range((resume // self._stride + 1) * self._stride, last, self._stride)
        chunk_ends = range(tokens.floor(resume) + self._chunk, len(tokens), self._chunk)
        proposals = [(position, SaveKind.STRIDE) for position in strides]
        proposals += [(position, SaveKind.CHUNK_END) for position in chunk_ends]
        if seq.seen_length >= resume + MIN_SHARED_TOKENS:
            proposals.append((seq.seen_length, SaveKind.FORK))
        proposals += [(last, SaveKind.PROMPT_END), *seq.hints]
        # Where proposals coincide, the later one gives the kind.
        kinds = {min(tokens.floor(at), last): kind for at, kind in proposals if kind in self._policy.kinds}
        for position, kind in sorted(kinds.items()):
            if position >= (MIN_SHARED_TOKENS if kind is SaveKind.SYSTEM else 1):
                point = self._expect(seq, position, kind)
                if position > resume:
                    seq.saves.append(point)

    def follow(self, seq: CachedSequence, leaders: Iterable[CachedSequence]) -> bool:
        """Whether `seq` should wait for one of `leaders` to compute a prefix that they share."""
        if seq.awaits and seq.awaits.pending:
            return True
        seq.awaits, resume = None, None
        for leader in leaders:
            shared = min(seq.tokens.common_length(leader.tokens), seq.tokens.floor(len(seq.tokens) - 1))
            if shared <= leader.num_computed:
                continue
            if resume is None:  # the search is as long as the prompt, so it is made at most once
                resume = self._cache.checkpoints.resumable.deepest(seq.tokens)
            point = next((p for p in reversed(leader.saves) if resume < p.key.length <= shared), None)
            gain = shared - (point.key.length if point else resume)
            reachable = leader.num_scheduled < shared < len(leader.tokens)
            if gain >= MIN_SHARED_TOKENS and reachable and SaveKind.FORK in self._policy.kinds:
                point = self._add_save(leader, shared, SaveKind.FORK)
            if point:
                point.awaited, seq.awaits = True, point
                return True
        return False

    def cut(self, seq: CachedSequence, end: int) -> tuple[int, SavePoint | None]:
        """Where a chunk that could run to `end` should stop, and the save that it stops for."""
        point = next(filter(lambda p: self._stops_for(seq, p, end), seq.saves), None)
        is_last_chunk_whole = end == len(seq.tokens) == seq.tokens.floor(end)
        if point is None and is_last_chunk_whole and SaveKind.CHUNK_END in self._policy.kinds:
            point = self._add_save(seq, end, SaveKind.CHUNK_END)
        return (point.key.length, point) if point and self._cache.layout.has_state else (end, None)

    def settle(self, seq: CachedSequence) -> None:
        """Closes the saves that `seq` has now computed past."""
        while seq.saves and seq.saves[0].key.length <= seq.num_computed:
            point = seq.saves.pop(0)
            point.pending = False
            if not self._cache.layout.has_state:
                self._cache.publish_kv(seq, point.key)

    def leave(self, seq: CachedSequence, kind: SaveKind | None) -> PrefixKey | None:
        """Abandons the remaining saves. Returns the key for a parting one of this kind, if wanted."""
        for point in seq.saves:
            point.pending = False
        seq.saves = []
        if kind is None or kind not in self._policy.kinds or not seq.num_computed:
            return None
        self._history.remember(seq.tokens)
        return self._expect(seq, seq.num_computed, kind).key

    def _stops_for(self, seq: CachedSequence, point: SavePoint, end: int) -> bool:
        """A cut costs a step, so none is made for a save that would be skipped."""
        cache = self._cache
        if not (cache.layout.has_state and seq.num_scheduled < point.key.length <= end):
            return False
        if cache.checkpoints.get(point.key.hash):
            cache.stats.saves_skipped[SkipReason.ALREADY_CACHED] += 1
            return False
        with cache.sparing_last_checkpoint(seq):
            if cache.slots.num_free or cache.outbids(seq, point):
                return True
        cache.stats.saves_skipped[SkipReason.NO_FREE_SLOT] += 1
        return False

    def _add_save(self, seq: CachedSequence, position: int, kind: SaveKind) -> SavePoint:
        point = self._expect(seq, position, kind)
        insort(seq.saves, point, key=lambda p: p.key.length)
        return point

    def _expect(self, seq: CachedSequence, position: int, kind: SaveKind) -> SavePoint:
        point = SavePoint(seq.tokens.key(position), kind)
        self._policy.expect(point, seq.traits)
        return point
