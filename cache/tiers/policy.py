"""The device's policy, when there are tiers under it."""

from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.ops import SavePoint, Traits
from warmstate.cache.policies import CachePolicy
from warmstate.cache.tiers.tiers import MIN_MOVED_TOKENS
from warmstate.cache.tree import Checkpoint


class TieredPolicy(CachePolicy):
    """Wraps the device's own policy, to save also what only a lower tier would keep. The host's policy learns along."""

    def __init__(self, own: CachePolicy, host: LinearStatePrefixCache | None, has_disk: bool) -> None:
        super().__init__(own.layout)
        self.kinds = own.kinds
        self._own = own
        self._host = host
        self._has_disk = has_disk
        self._learners = [own, host.policy] if host else [own]

    def offer(self, checkpoint: Checkpoint) -> None:
        self._own.offer(checkpoint)

    def withdraw(self, checkpoint: Checkpoint) -> None:
        self._own.withdraw(checkpoint)

    def cheapest(self) -> Checkpoint | None:
        return self._own.cheapest()

    def outbids(self, key: PrefixKey, gap_tokens: int) -> bool:
        if key.length >= MIN_MOVED_TOKENS and self._is_wanted_below(key, gap_tokens):
            return True
        return self._own.outbids(key, gap_tokens)

    def is_spare(self, prefix_hash: PrefixHash) -> bool:
        return self._learners[-1].is_spare(prefix_hash)

    def observe(self, prompt: HashedTokens) -> Traits:
        """Shows the prompt to both policies. The larger tier's answers, since it has the longer memory."""
        traits = [policy.observe(prompt) for policy in self._learners]
        return traits[-1]

    def expect(self, point: SavePoint, traits: Traits) -> None:
        for policy in self._learners:
            policy.expect(point, traits)

    def _is_wanted_below(self, key: PrefixKey, gap_tokens: int) -> bool:
        if self._has_disk and not self.is_spare(key.hash):
            return True
        if self._host is None:
            return False
        return self._host.slots.num_free > 0 or self._host.policy.outbids(key, gap_tokens)
