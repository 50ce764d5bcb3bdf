"""Chooses a rank for each request, from what the ranks say they can resume.

Every term of the choice is in prompt tokens.
"""

from collections import OrderedDict
from typing import Any, Literal, NamedTuple, TypeVar

from warmstate.cache.events import Tier
from warmstate.cache.hashing import HashedTokens, PrefixHash
from warmstate.cache.tiers.tiers import MIN_MOVED_TOKENS
from warmstate.runtime.request import Route
from warmstate.runtime.scheduling.directory import Directory
from warmstate.runtime.scheduling.rank_view import RankReport, RankView

Routing = Literal["prefix", "round-robin"]
T = TypeVar("T")

RECENT_REQUESTS = 64  # for each rank: the age at which work has faded to 1/e
# A rank that has seen a prefix but holds no checkpoint of it is computing it, or will learn from
# its return and save it.
SEEN_WEIGHT = 0.5
# What a conversation's future turns are taken to be worth: a reason for it to stay where it is,
# and the least load that it brings to a rank.
CONVERSATION_TOKENS = 256
# A rank with a shorter wait than this is free. Leaving for one must also gain this much, as it fills a second cache.
FREE_TOKENS = 512
FULL_TOKENS = 4096  # what waiting for another request to end is taken to cost
GHOST_SPACING_TOKENS = 128
MAX_GHOSTS = 1 << 18


class _Offer(NamedTuple):
    """The most of a prompt that another rank could fetch."""

    rank: int
    length: int
    is_cold: bool = False  # it is still being computed


class Router:
    def __init__(self, num_ranks: int, block_size: int, routing: Routing = "prefix") -> None:
        self._ranks = [RankView() for _ in range(num_ranks)]
        self._routing = routing
        self._directory = Directory(num_ranks, block_size)
        self._spacing = -(-GHOST_SPACING_TOKENS // block_size)
        self._last_rank: OrderedDict[PrefixHash, int] = OrderedDict()
        self._drawn: OrderedDict[PrefixHash, tuple[int, PrefixHash]] = OrderedDict()
        self._routed = self._predicted_tokens = self._resyncs = 0

    def route(self, prompt: HashedTokens, copies: int = 1, priority: int = 0) -> Route | None:
        """Picks a rank for `copies` requests with this prompt. None if no rank is alive."""
        alive = [i for i, rank in enumerate(self._ranks) if rank.alive]
        if not alive:
            return None
        found = self._directory.search(prompt)
        depths, savings = self._resumable(found)
        donor, best_hit = None, 0
        if self._routing == "round-robin":
            chosen = alive[self._routed % len(alive)]
        else:
            seen = self._last_seen(prompt)
            loads = [rank.load(priority, len(prompt) - depth) for rank, depth in zip(self._ranks, depths, strict=True)]
            pulls, offer = self._pulls(prompt, depths, savings, seen), self._offer(found, seen, loads)
            chosen = min(alive, key=lambda i: loads[i] - pulls[i])
            if chosen == offer.rank:
                waits = {i: self._ranks[i].wait(priority, len(prompt) - depths[chosen]) for i in alive}
                chosen = self._offload_target(offer, waits, loads, savings)
            if chosen != offer.rank and self._gain(chosen, offer, savings) > 0:
                donor, best_hit = offer.rank, offer.length
            # Those who wait for a cold prefix are all sent to the rank that computes it.
            first = self._spacing + (best_hit // prompt.block_size if offer.is_cold else 0)
            for prefix_hash in prompt.hashes[first :: self._spacing]:
                _remember(self._last_rank, prefix_hash, chosen)
        expected = max(depths[chosen], best_hit)
        self._fade()
        self._ranks[chosen].charge(priority, len(prompt) - expected, copies)
        self._routed += 1
        self._predicted_tokens += copies * expected
        return Route(chosen, expected, max(depths[:chosen] + depths[chosen + 1 :], default=0), donor)

    def depths(self, prompt: HashedTokens) -> list[int]:
        """How deep each rank can resume from its own tiers."""
        return self._resumable(self._directory.search(prompt))[0]

    def update(self, report: RankReport) -> bool:
        """Returns False after a gap or a restart. The rank must then send a snapshot."""
        rank = self._ranks[report.rank]
        if report.is_snapshot:
            self._directory.forget(report.rank)
        elif (report.epoch, report.first_event) != (rank.epoch, rank.next_event):
            self._resyncs += 1
            return False
        rank.hear(report)
        for event in report.events:
            self._directory.apply(report.rank, event)
        return True

    def mark_dead(self, rank: int) -> None:
        self._ranks[rank].alive = False
        self._ranks[rank].unreported.clear()
        self._directory.forget(rank)

    def report(self) -> dict[str, Any]:
        return {
            "routing": self._routing,
            "requests": self._routed,
            "predicted_cached_tokens": self._predicted_tokens,
            "prefixes": len(self._directory),
            "ghosts": len(self._last_rank) + len(self._drawn),
            "resyncs": self._resyncs,
        }

    def _resumable(self, found: dict[Tier, list[int]]) -> tuple[list[int], list[float]]:
        """For each rank: how deep it would resume, and what that saves once the fetch is paid for."""
        depths = found[Tier.DEVICE][:]
        savings: list[float] = list(depths)
        for tier in found.keys() - {Tier.DEVICE}:
            for i, (rank, length, here) in enumerate(zip(self._ranks, found[tier], found[Tier.DEVICE], strict=True)):
                if (
                    length - here >= MIN_MOVED_TOKENS
                    and (saved := length - rank.price(tier, length - here)) > savings[i]
                ):
                    depths[i], savings[i] = length, saved
        return depths, savings

    def _last_seen(self, prompt: HashedTokens) -> _Offer | None:
        for block in reversed(range(self._spacing, len(prompt.hashes), self._spacing)):
            if (rank := self._last_rank.get(prompt.hashes[block])) is not None:
                return _Offer(rank, block * prompt.block_size, is_cold=True)
        return None

    def _offer(self, found: dict[Tier, list[int]], seen: _Offer | None, loads: list[float]) -> _Offer:
        held = list(map(max, found[Tier.DEVICE], found[Tier.HOST])) if Tier.HOST in found else found[Tier.DEVICE]
        length = max(held)
        if seen and seen.length > length and self._ranks[seen.rank].alive and self._ranks[seen.rank].backlog.total():
            return seen
        holders = (i for i, depth in enumerate(held) if depth == length)
        return _Offer(min(holders, key=loads.__getitem__) if length else -1, length)

    def _gain(self, rank: int, offer: _Offer, savings: list[float]) -> float:
        """What fetching the offer would save a rank, beyond what its own tiers do."""
        missing = int(offer.length - savings[rank])
        return missing - self._ranks[rank].price(Tier.PEER, missing) if missing >= MIN_MOVED_TOKENS else 0

    def _offload_target(self, offer: _Offer, waits: dict[int, float], loads: list[float], savings: list[float]) -> int:
        """A free rank, if a fetch gives an earlier first token there than the holder's queue does."""
        holder, wait = self._ranks[offer.rank], waits[offer.rank]
        # It may take a second request to show a rank where a cold prefix ends.
        if (wait <= FREE_TOKENS and not holder.is_full) or (offer.is_cold and holder.requests < 2):
            return offer.rank
        free = [i for i in waits if waits[i] < FREE_TOKENS and not self._ranks[i].is_full]
        other = min(free, key=loads.__getitem__, default=offer.rank)
        delay = waits[other] + offer.length - savings[other] - max(self._gain(other, offer, savings), 0)
        return other if delay + FREE_TOKENS < wait + holder.is_full * FULL_TOKENS else offer.rank

    def _pulls(self, prompt: HashedTokens, depths: list[int], savings: list[float], seen: _Offer | None) -> list[float]:
        """What each rank's cache is worth to this request."""
        pulls, known = savings[:], max(depths)
        if seen:
            pulls[seen.rank] += SEEN_WEIGHT * max(0, seen.length - depths[seen.rank])
            known = max(known, seen.length)
        if not known:
            return pulls
        best = max(pulls)
        pulls = [pull + CONVERSATION_TOKENS * (pull == best) for pull in pulls]
        # A prefix pulls less the more work it has drawn, and not at all once that exceeds what a
        # copy would cost. So a system prompt spreads, while a document with a few questions stays.
        anchor, whole = prompt.key(known).hash, prompt.key(len(prompt)).hash
        drawn, previous = self._drawn.get(anchor, (0, None))
        if whole == previous:  # a retry is no new work
            return pulls
        _remember(self._drawn, anchor, (drawn + max(len(prompt) - known, CONVERSATION_TOKENS), whole))
        return [max(pull, drawn) for pull in pulls]

    def _fade(self) -> None:
        fade = 1 - 1 / (RECENT_REQUESTS * len(self._ranks))
        for rank in self._ranks:
            rank.recent_tokens *= fade


def _remember(ghosts: OrderedDict[PrefixHash, T], prefix_hash: PrefixHash, value: T) -> None:
    ghosts[prefix_hash] = value
    ghosts.move_to_end(prefix_hash)
    if len(ghosts) > MAX_GHOSTS:
        ghosts.popitem(last=False)
