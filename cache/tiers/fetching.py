"""Brings a checkpoint to the device for a queued sequence, if that is quicker than computing it."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

from warmstate.cache.events import Tier
from warmstate.cache.ops import CachedSequence
from warmstate.cache.stats import MissCause
from warmstate.cache.tiers.carriers import Carrier
from warmstate.cache.tiers.messages import Answer, Inquiry, Place
from warmstate.cache.tiers.tiers import MIN_MOVED_TOKENS, Tiers, Transit

MAX_FETCHES = 2  # for a sequence from one tier: what was fetched can be evicted before it is used


class Verdict(Enum):
    GO = auto()  # with what the device has
    WAIT = auto()  # for a move or an answer; others may pass
    NO_ROOM = auto()


@dataclass
class _Quest:
    """One queued sequence's search for its prefix."""

    donor: int = -1
    donor_length: int | None = 0  # None until the donor has answered
    transit: Transit | None = None
    fetches: Counter[Tier] = field(default_factory=Counter)


class Fetcher:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._quests: dict[CachedSequence, _Quest] = {}
        self._inquiries: dict[int, _Quest] = {}
        self._delivered: dict[CachedSequence, Carrier] = {}  # pinned until the sequence is admitted

    def inquire(self, seq: CachedSequence, donor: int) -> None:
        quest = self._quests[seq] = _Quest(donor, None)
        self._inquiries[inquiry := next(self._tiers.ids)] = quest
        self._tiers.orders.append(Inquiry(inquiry, donor, seq.tokens.copy()))

    def hear(self, answer: Answer) -> None:
        self._inquiries.pop(answer.id).donor_length = answer.length
        if answer.error:
            self._tiers.fault(Tier.PEER, answer.error)

    def is_waiting(self, seq: CachedSequence) -> bool:
        quest = self._quests.get(seq)
        return quest is not None and (quest.donor_length is None or quest.transit is not None)

    def consider(self, seq: CachedSequence, spare_pages: int) -> Verdict:
        """Starts or joins the fetch that saves the most time, if any does."""
        tiers = self._tiers
        if not (tiers.host or tiers.has_disk or seq in self._quests):
            return Verdict.GO
        quest, depths = self._quests.setdefault(seq, _Quest()), tiers.depths(seq.tokens)
        here = depths.pop(Tier.DEVICE)
        depths[Tier.PEER] = quest.donor_length or 0
        offers = {t: n for t, n in depths.items() if n - here >= MIN_MOVED_TOKENS and quest.fetches[t] < MAX_FETCHES}
        gains = {tier: length - here - tiers.speeds.price(tier).of(length - here) for tier, length in offers.items()}
        best = max(gains, key=gains.__getitem__, default=None)
        seq.out_of_reach[MissCause.NOT_FETCHED] = max(offers.values(), default=0)
        if best is None:
            return Verdict.GO
        if gains[best] <= 0:
            tiers.speeds.pass_over(best)
            return Verdict.GO
        quest.transit = self._join(seq, here) or self._start(seq, quest, best, offers[best], spare_pages)
        return Verdict.WAIT if quest.transit else Verdict.NO_ROOM

    def finish(self, transit: Transit) -> None:
        move, failed = transit.move, bool(transit.result and transit.result.error)
        for seq, quest in self._quests.items():
            if quest.transit is not transit:
                continue
            quest.transit = None
            quest.fetches[move.source.tier] += MAX_FETCHES if failed or transit.void else 1
            if failed:
                seq.out_of_reach[MissCause.FETCH_FAILED] = len(move.tokens)
            elif seq not in self._delivered and (carrier := self._tiers.pin(self._tiers.device, move.tokens)):
                self._delivered[seq] = carrier

    def forget(self, seq: CachedSequence) -> None:
        """The sequence has left the queue. A move for it runs on."""
        self._quests.pop(seq, None)
        if carrier := self._delivered.pop(seq, None):
            carrier.release()

    def make_way(self) -> bool:
        """Unpins all that has been delivered, for an older sequence. Whether there was any."""
        delivered, self._delivered = self._delivered, {}
        for carrier in delivered.values():
            carrier.release()
        return bool(delivered)

    def _join(self, seq: CachedSequence, here: int) -> Transit | None:
        for transit in self._tiers.moving_to(Tier.DEVICE):
            length = len(transit.move.tokens)
            if here < length < len(seq.tokens) and seq.tokens.key(length).hash == transit.hash and not transit.void:
                return transit
        return None

    def _start(self, seq: CachedSequence, quest: _Quest, tier: Tier, length: int, spare_pages: int) -> Transit | None:
        """Only if the whole sequence would fit beside what is fetched."""
        tiers, layout, tokens = self._tiers, self._tiers.device.layout, seq.tokens.prefix(length)
        rest = layout.pages_for(len(seq.tokens)) - length // layout.block_size + layout.pages_per_slot
        if not (target := Carrier.empty(tiers.device, tokens, rest + spare_pages)):
            return None
        source = tiers.pin(tiers.host, tokens) if tiers.host and tier is Tier.HOST else Place(tier, rank=quest.donor)
        assert source, "the host's pool has not changed since it was searched"
        return tiers.start(tokens, source, target)
