"""A rank's caches as one thing, for its scheduler."""

from dataclasses import replace

from warmstate.cache.events import Tier
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.policies import CachePolicy
from warmstate.cache.tiers.fetching import Fetcher
from warmstate.cache.tiers.messages import Answer, DiskNews, MoveResult, Notice
from warmstate.cache.tiers.policy import TieredPolicy
from warmstate.cache.tiers.storing import Storer
from warmstate.cache.tiers.tiers import Tiers


class Hierarchy:
    """Host memory is a second pool with the device's geometry, and a policy of the same kind."""

    def __init__(self, policy: CachePolicy, host_bytes: int, has_disk: bool) -> None:
        layout, host = policy.layout, None
        if host_bytes:
            host_layout = replace(layout, budget_bytes=host_bytes)
            host = LinearStatePrefixCache(host_layout, type(policy)(host_layout), Tier.HOST)
        self.device = LinearStatePrefixCache(
            layout, TieredPolicy(policy, host, has_disk) if host or has_disk else policy
        )
        self.tiers = Tiers(self.device, host, has_disk)
        self.storer, self.fetcher = Storer(self.tiers), Fetcher(self.tiers)
        self.device.checkpoints.on_listed = self.storer.note

    @property
    def is_settled(self) -> bool:
        """All that is worth keeping has been copied down."""
        return not (self.tiers.transits or self.storer.has_backlog or self.tiers.clears_pending)

    def make_way(self) -> bool:
        """Lets go of what is pinned for queued sequences or other ranks. Whether there was any."""
        return self.fetcher.make_way() | self.tiers.call_in_loans()

    def hear(self, notice: Notice) -> None:
        match notice:
            case MoveResult():
                self.fetcher.finish(self.tiers.finish(notice))
            case Answer():
                self.fetcher.hear(notice)
            case DiskNews():
                self.tiers.hear(notice)
