"""The policies that evict by age alone."""

from collections import OrderedDict

from warmstate.cache.arena import CacheLayout
from warmstate.cache.hashing import PrefixKey
from warmstate.cache.ops import SaveKind
from warmstate.cache.policies.base import CachePolicy
from warmstate.cache.tree import Checkpoint


class LruPolicy(CachePolicy):
    """Saves at prompt ends and forks. Every save evicts the least recently used checkpoint."""

    kinds = frozenset({SaveKind.PROMPT_END, SaveKind.FORK, SaveKind.BREAKPOINT, SaveKind.PREEMPTED})

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__(layout)
        self._queue: OrderedDict[Checkpoint, None] = OrderedDict()

    def offer(self, checkpoint: Checkpoint) -> None:
        self._queue.setdefault(checkpoint)

    def withdraw(self, checkpoint: Checkpoint) -> None:
        self._queue.pop(checkpoint, None)

    def cheapest(self) -> Checkpoint | None:
        return next(iter(self._queue), None)

    def outbids(self, key: PrefixKey, gap_tokens: int) -> bool:
        return True


class SparsePolicy(LruPolicy):
    """Saves where chunks of a whole step's tokens end, and never evicts for a save."""

    kinds = frozenset({SaveKind.CHUNK_END, SaveKind.BREAKPOINT})

    def outbids(self, key: PrefixKey, gap_tokens: int) -> bool:
        return False


class NoCachePolicy(SparsePolicy):
    """Saves nowhere: prefix caching is off."""

    kinds = frozenset()
