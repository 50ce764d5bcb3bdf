"""The device's policy, when there are tiers under it."""

from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.ops import SavePoint, Traits
from warmstate.cache.policies import CachePolicy
from warmstate.cache.tiers.tiers import MIN_MOVED_TOKENS
from warmstate.cache.tree import Checkpoint


class TieredPolicy(CachePolicy):
    """It also saves what only a lower tier would keep, and lets the host's policy learn along."""

    def __init__(self, own: CachePolicy, host: LinearStatePrefixCache | None, has_disk: bool) -> None:
        super().__init__(own.layout)
        self.kinds = own.kinds
        self._own, self._host, self._has_disk = own, host, has_disk
        self._learners = [own, host.policy] if host else [own]

    def offer(self, checkpoint: Checkpoint) -> None:
        self._own.offer(checkpoint)

    def withdraw(self, checkpoint: Checkpoint) -> None:
        self._own.withdraw(checkpoint)

    def cheapest(self) -> Checkpoint | None:
        return self._own.cheapest()

    def outbids(self, key: PrefixKey, gap_tokens: int) -> bool:
        host = self._host
        for_host = host is not None and (host.slots.num_free > 0 or host.policy.outbids(key, gap_tokens))
        for_disk = self._has_disk and not self.is_spare(key.hash)
        return ((for_host or for_disk) and key.length >= MIN_MOVED_TOKENS) or self._own.outbids(key, gap_tokens)

    def is_spare(self, prefix_hash: PrefixHash) -> bool:
        return self._learners[-1].is_spare(prefix_hash)

    def observe(self, prompt: HashedTokens) -> Traits:
        """The larger tier's policy has the longer memory."""
        *_, traits = (policy.observe(prompt) for policy in self._learners)
        return traits

    def expect(self, point: SavePoint, traits: Traits) -> None:
        for policy in self._learners:
            policy.expect(point, traits)
