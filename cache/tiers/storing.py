"""Copies checkpoints down: from the device to host memory, and from the lowest of the two to disk."""

from collections import OrderedDict

from warmstate.cache.events import Tier
from warmstate.cache.hashing import PrefixHash, PrefixKey
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.tiers.carriers import Carrier
from warmstate.cache.tiers.messages import Place, Touch
from warmstate.cache.tiers.tiers import MIN_MOVED_TOKENS, Tiers
from warmstate.cache.tree import Block

MAX_BACKLOG = 1 << 14
AT_ONCE = {Tier.HOST: 4, Tier.DISK: 2}  # each pins its source


class Storer:
    """What waits in a backlog is not pinned, so a slow tier loses checkpoints and holds little memory."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        below = [Tier.HOST] * bool(tiers.host) + [Tier.DISK] * tiers.has_disk
        self._backlogs = {tier: OrderedDict[PrefixHash, None]() for tier in below}

    @property
    def has_backlog(self) -> bool:
        return any(self._backlogs.values())

    def note(self, key: PrefixKey) -> None:
        """The device has saved this checkpoint, or resumed from it."""
        for backlog in self._backlogs.values() if key.length >= MIN_MOVED_TOKENS else ():
            backlog[key.hash] = None
            if len(backlog) > MAX_BACKLOG:
                backlog.popitem(last=False)

    def advance(self, spare_pages: int) -> None:
        """Starts the moves that leave this many of the device's pages to running sequences."""
        for tier, backlog in self._backlogs.items():
            store = self._to_host if tier is Tier.HOST else self._to_disk
            while backlog and len(moving := self._tiers.moving_to(tier)) < AT_ONCE[tier]:
                prefix_hash = next(iter(backlog))
                is_moving = any(transit.hash == prefix_hash and not transit.void for transit in moving)
                if not (is_moving or store(prefix_hash, spare_pages)):
                    break
                del backlog[prefix_hash]

    def _to_host(self, prefix_hash: PrefixHash, spare_pages: int) -> bool:
        """Whether the checkpoint has been dealt with, or must wait."""
        tiers, device, host = self._tiers, self._tiers.device, self._tiers.host
        assert host
        if tip := host.checkpoints.resumable.get(prefix_hash):
            host.checkpoints.touch(tip)
            return True
        tip = device.checkpoints.resumable.get(prefix_hash)
        if not tip or not (host.slots.num_free or host.policy.outbids(tip.key, tip.gap_tokens)):
            return True
        if not _can_pin(device, tip, spare_pages):
            return False
        tokens = tip.prefix(device.layout.block_size)
        if target := Carrier.empty(host, tokens):
            tiers.start(tokens, Carrier.of(device, tip, tokens), target)
        return bool(target) or not tiers.transits

    def _to_disk(self, prefix_hash: PrefixHash, spare_pages: int) -> bool:
        tiers, device = self._tiers, self._tiers.device
        if tiers.on_disk.get(prefix_hash) and not tiers.clears_pending:
            tiers.orders.append(Touch(prefix_hash))
            return True
        if device.policy.is_spare(prefix_hash):
            return True
        to_host = [transit.hash for transit in tiers.moving_to(Tier.HOST)]
        if prefix_hash in to_host or prefix_hash in self._backlogs.get(Tier.HOST, ()):
            return False
        for pool in reversed(tiers.pools):
            if tip := pool.checkpoints.resumable.get(prefix_hash):
                if pool is device and not _can_pin(device, tip, spare_pages):
                    return False
                tokens = tip.prefix(device.layout.block_size)
                tiers.start(tokens, Carrier.of(pool, tip, tokens), Place(Tier.DISK))
                break
        return True


def _can_pin(device: LinearStatePrefixCache, tip: Block, spare_pages: int) -> bool:
    if not spare_pages:
        return True
    layout = device.layout
    return device.could_free(layout.slots_per_sequence, layout.pages_for(tip.key.length) + spare_pages)
