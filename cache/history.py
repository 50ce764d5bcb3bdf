"""Ghosts: bounded memories of prefixes, which recognise forks and explain misses."""

from bisect import bisect_left

from warmstate.cache.arena import CacheLayout
from warmstate.cache.hashing import HashedTokens, PrefixHash
from warmstate.cache.index import PrefixIndex

MAX_SEEN_BLOCKS = 1 << 20
MIN_SEEN_TOKENS = 1 << 20
MIN_GHOSTS = 1 << 12
MAX_GHOSTS = 1 << 18
REACH = 16  # ghosts reach this many times further back than the budget could hold


def ghost_capacity(layout: CacheLayout) -> int:
    """How many checkpoints, held or not, are remembered."""
    return min(max(REACH * layout.num_slots, MIN_GHOSTS), MAX_GHOSTS)


class PrefixHistory:
    """The prompts that a rank has seen lately, in two generations, and the checkpoints that it has evicted."""

    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        blocks = layout.pages_for(max(REACH * layout.max_tokens, MIN_SEEN_TOKENS))
        self._generation_size = min(blocks, MAX_SEEN_BLOCKS) // 2
        self.clear()

    def __len__(self) -> int:
        return len(self._young) + len(self._old) + len(self.evicted)

    def clear(self) -> None:
        # A chain enters a generation whole and a generation is forgotten whole, so each holds
        # every prefix of its members and can be searched by bisection.
        self._young: set[PrefixHash] = set()
        self._old: set[PrefixHash] = set()
        self.evicted = PrefixIndex[None](self._layout.block_size, ghost_capacity(self._layout))

    def remember(self, tokens: HashedTokens) -> None:
        if len(self._young) >= self._generation_size:
            self._young, self._old = set(), self._young
        self._young.update(tokens.hashes)

    def seen_length(self, tokens: HashedTokens) -> int:
        """How many of the first tokens, in whole blocks, an earlier request had too."""
        first_unseen = bisect_left(tokens.hashes, True, lo=1, key=self._is_unseen)
        return (first_unseen - 1) * tokens.block_size

    def _is_unseen(self, prefix_hash: PrefixHash) -> bool:
        return prefix_hash not in self._young and prefix_hash not in self._old
