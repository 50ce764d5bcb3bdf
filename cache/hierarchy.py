"""All of a rank's caches, behind the one object that its scheduler holds."""

from dataclasses import replace

from warmstate.cache.events import CacheEvent, Tier
from warmstate.cache.hashing import HashedTokens, PrefixKey
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.ops import CachedSequence
from warmstate.cache.planner import SavePlanner
from warmstate.cache.policies import CachePolicy
from warmstate.cache.stats import CacheReport, SlotCounts
from warmstate.cache.tiers.fetching import Decision, Fetcher
from warmstate.cache.tiers.messages import Answer, DiskNews, Loan, MoveResult, Notice, Order
from warmstate.cache.tiers.policy import TieredPolicy
from warmstate.cache.tiers.speeds import Price
from warmstate.cache.tiers.storing import Storer
from warmstate.cache.tiers.tiers import Tiers


class CacheHierarchy:
    """Sequences run on `device`, and save where `planner` says. The methods cover what lies beyond the device.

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
        self._tiers = Tiers(self.device, host, has_disk)
        self._storer = Storer(self._tiers)
        self._fetcher = Fetcher(self._tiers)
        self.device.checkpoints.on_listed = self._storer.enqueue

    # What is held

    def depths(self, tokens: HashedTokens) -> dict[Tier, int]:
        """How deep each of this rank's own tiers can resume."""
        return self._tiers.depths(tokens)

    def snapshot(self) -> list[CacheEvent]:
        """An event for every prefix that can be resumed now."""
        return self._tiers.snapshot()

    def listen(self, events: list[CacheEvent]) -> None:
        """Appends every later change to `events`, which the caller drains."""
        self._tiers.listen(events)

    def reset(self) -> None:
        """Empties every tier. The disk is done once `is_clearing` is false."""
        self._tiers.reset()

    @property
    def is_clearing(self) -> bool:
        return self._tiers.clears_pending > 0

    @property
    def clear_error(self) -> str | None:
        """Why the latest reset left entries on disk."""
        return self._tiers.clear_error

    def report(self) -> CacheReport:
        device, tiers = self.device, self._tiers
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
            free_bytes=device.free_bytes,
            used_bytes=device.pages.num_used * layout.page_bytes + used_slots * layout.slot_bytes,
            moving=tiers.num_moving,
            moves={tier.value: counts.copy() for tier, counts in tiers.move_counts.items()},
            tiers=tiers.sizes(),
        )

    # Moves

    def take_orders(self) -> list[Order]:
        """Returns what is to be done beside the steps. The outcomes come back through `on_notice`."""
        orders, self._tiers.orders = self._tiers.orders, []
        return orders

    def on_notice(self, notice: Notice) -> None:
        match notice:
            case MoveResult():
                flight = self._tiers.finish(notice)
                self._fetcher.on_move_ended(flight, failed=bool(notice.error))
            case Answer():
                self._fetcher.on_answer(notice)
            case DiskNews():
                self._tiers.on_disk_news(notice)

    @property
    def is_flushed(self) -> bool:
        """Whether all that is worth keeping has been copied down, and no move is under way."""
        return not (self._tiers.in_flight or self.has_stores_waiting or self.is_clearing)

    @property
    def is_moving_on_device(self) -> bool:
        """Whether a move pins device memory. Loans do not count, since they can be called in."""
        return self._tiers.is_moving_on_device

    @property
    def num_moves_ended(self) -> int:
        """Moves and loans so far. Each has unpinned some memory."""
        return self._tiers.num_ended

    def release_soft_pins(self) -> bool:
        """Unpins what is held for queued sequences or for other ranks. Returns whether there was any."""
        had_deliveries = self._fetcher.release_deliveries()
        had_loans = self._tiers.call_in_loans()
        return had_deliveries or had_loans

    # Down

    @property
    def has_stores_waiting(self) -> bool:
        return self._storer.has_backlog

    def note_hit(self, key: PrefixKey) -> None:
        """Tells the lower tiers that a checkpoint has been used. Those that lack it will get it."""
        self._storer.enqueue(key)

    def start_stores(self, spare_pages: int) -> None:
        """Starts the stores that leave this many of the device's pages to running sequences."""
        self._storer.start_stores(spare_pages)

    # Up

    def ask_donor(self, seq: CachedSequence, donor: int) -> None:
        """Asks another rank how much of a queued sequence it can lend."""
        self._fetcher.ask_donor(seq, donor)

    def pass_over_peer(self) -> None:
        """Notes that the router named no donor, because this rank's fetches have been too slow."""
        self._tiers.speeds.pass_over(Tier.PEER)

    def fetch_if_quicker(self, seq: CachedSequence, spare_pages: int) -> Decision:
        """Starts or joins the fetch that saves a queued sequence the most time, if any does."""
        return self._fetcher.fetch_if_quicker(seq, spare_pages)

    def is_fetching(self, seq: CachedSequence) -> bool:
        """Whether a queued sequence waits for a fetch, or for its donor's answer."""
        return self._fetcher.is_fetching(seq)

    def forget(self, seq: CachedSequence) -> None:
        """Drops what was kept for a sequence that has left the queue."""
        self._fetcher.forget(seq)

    def set_prefill_speed(self, seconds_per_token: float) -> None:
        """Sets the cost of computing, against which a fetch is weighed."""
        self._tiers.speeds.seconds_per_token = seconds_per_token

    def prices(self) -> dict[Tier, Price]:
        return self._tiers.speeds.prices()

    # To other ranks

    def lendable(self, tokens: HashedTokens) -> int:
        """How much of a prompt another rank could borrow now."""
        depths = self.depths(tokens)
        return max(depths[Tier.DEVICE], depths.get(Tier.HOST, 0))

    def lend(self, tokens: HashedTokens) -> Loan | None:
        """Pins the checkpoint at the end of `tokens` until it is given back."""
        return self._tiers.lend(tokens)

    def give_back(self, loan_id: int) -> bool:
        """Ends a loan. Returns False if it had been called in, so that what was read may be anything."""
        return self._tiers.give_back(loan_id)
