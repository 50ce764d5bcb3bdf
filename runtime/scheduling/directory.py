"""Which ranks hold which prefixes, in which tier."""

from warmstate.cache.events import CacheEvent, Tier
from warmstate.cache.hashing import HashedTokens
from warmstate.cache.index import PrefixIndex


class Directory:
    def __init__(self, num_ranks: int, block_size: int) -> None:
        self._num_ranks = num_ranks
        self._holders = {tier: PrefixIndex[int](block_size) for tier in (Tier.DEVICE, Tier.HOST, Tier.DISK)}  # bit sets

    def __len__(self) -> int:
        return sum(map(len, self._holders.values()))

    def search(self, prompt: HashedTokens) -> dict[Tier, list[int]]:
        """How deep each rank can resume, from its device and from each other tier in use."""
        return {t: self._depths(index, prompt) for t, index in self._holders.items() if index or t is Tier.DEVICE}

    def apply(self, rank: int, event: CacheEvent) -> None:
        index = self._holders[event.tier]
        others = (index.pop(event.key.hash) or 0) & ~(1 << rank)
        if holders := others | event.resumable << rank:
            index.put(event.key, holders)

    def forget(self, rank: int) -> None:
        for tier, index in self._holders.items():
            for key, holders in index.items():
                if holders >> rank & 1:
                    self.apply(rank, CacheEvent(key, False, tier))

    def _depths(self, index: PrefixIndex[int], prompt: HashedTokens) -> list[int]:
        depths, unknown = [0] * self._num_ranks, (1 << self._num_ranks) - 1
        for key, holders in index.matches(prompt):
            found = holders & unknown
            unknown ^= found
            while found:
                rank = found.bit_length() - 1
                depths[rank] = key.length
                found ^= 1 << rank
            if not unknown:
                break
        return depths
