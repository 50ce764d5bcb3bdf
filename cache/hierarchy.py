"""Puts a rank's caches together."""

from collections import Counter
from dataclasses import replace

from warmstate.cache.checkpoints import Tier
from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.ops import SavePoint, Traits
from warmstate.cache.planner import SavePlanner
from warmstate.cache.policies import CachePolicy
from warmstate.cache.stats import CacheReport, MissCause, SlotCounts
from warmstate.cache.tiers.fetching import Fetcher
from warmstate.cache.tiers.messages import Answer, DiskNews, MoveResult, Notice
from warmstate.cache.tiers.storing import Storer
from warmstate.cache.tiers.tiers import MIN_MOVED_TOKENS, Tiers
from warmstate.cache.tree import Checkpoint


class CacheHierarchy:
    """Sequences run on `device`, and save where `planner` says. `tiers` knows what lies beyond the device, `storer`
    copies checkpoints down and `fetcher` brings them up. Only what concerns several of these is a method here.

    Host memory is a second cache with the device's geometry, and a policy of the same kind.
    """

    def __init__(self, policy: CachePolicy, host_bytes: int, has_disk: bool, step_tokens: int) -> None:
        layout = policy.layout
        host = None
        if host_bytes:
            host_layout = replace(layout, budget_bytes=host_bytes)
            host_policy = type(policy)(host_layout)
            host = LinearStatePrefixCache(host_layout, host_policy, Tier.HOST)
        if host or has_disk:
            policy = TieredPolicy(policy, host, has_disk)
        self.device = LinearStatePrefixCache(layout, policy)
        self.planner = SavePlanner(self.device, step_tokens)
        self.tiers = Tiers(self.device, host, has_disk)
        self.storer = Storer(self.tiers)
        self.fetcher = Fetcher(self.tiers)
        self.device.checkpoints.on_listed = self.storer.enqueue

    def report(self) -> CacheReport:
        device, tiers = self.device, self.tiers
        layout = device.layout
        slots = device.slots
        stats = device.stats
        used_slots = slots.num_live + slots.num_pinned
        return CacheReport(
            prompt_tokens=stats.prompt_tokens,
            cached_tokens=stats.cached_tokens,
            promotions=stats.promotions,
            restores=stats.restores,
            restore_failures=stats.restore_failures,
            evictions=stats.evictions,
            saves_skipped=dict(stats.saves_skipped),
            computed_tokens=dict(stats.computed_tokens),
            slots=SlotCounts(
                live=slots.num_live,
                checkpoint=slots.num_checkpoints,
                pinned=slots.num_pinned,
                free=slots.num_free if layout.has_state else 0,
            ),
            kv_bytes=device.pages.num_allocated * layout.page_bytes,
            state_bytes=(slots.num_live + slots.num_checkpoints) * layout.slot_bytes,
            score_bytes=device.scores.num_bytes,
            free_bytes=device.free_bytes,
            used_bytes=device.pages.num_used * layout.page_bytes + used_slots * layout.slot_bytes,
            moving=tiers.num_moving,
            moves={tier.value: counts.copy() for tier, counts in tiers.move_counts.items()},
            tiers=tiers.sizes(),
        )

    def foresee(self, prompt: HashedTokens, alternatives: int | None) -> tuple[dict[Tier, int], Counter[MissCause]]:
        """How deep each tier could resume a prompt, and why the rest would be computed. It changes nothing."""
        depths = self.tiers.depths(self.device.scores.resumable_part(prompt, alternatives))
        held = max(self.tiers.depths(prompt).values())
        return depths, self.planner.foresee(prompt, max(depths.values()), held)

    def on_notice(self, notice: Notice) -> None:
        match notice:
            case MoveResult():
                flight = self.tiers.finish(notice)
                self.fetcher.on_move_ended(flight, failed=bool(notice.error))
            case Answer():
                self.fetcher.on_answer(notice)
            case DiskNews():
                self.tiers.on_disk_news(notice)

    @property
    def is_flushed(self) -> bool:
        """Whether all that is worth keeping has been copied down, and no move is under way."""
        return not (self.tiers.in_flight or self.storer.has_backlog or self.tiers.is_clearing)

    def release_soft_pins(self) -> bool:
        """Unpins what is held for queued sequences or for other ranks. Returns whether there was any."""
        had_deliveries = self.fetcher.release_deliveries()
        had_loans = self.tiers.call_in_loans()
        return had_deliveries or had_loans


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
        """Shows the prompt to both policies. Returns the host's traits, if any, since it remembers more."""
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
