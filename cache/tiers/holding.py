"""The memory that is held at one end of a move."""

from dataclasses import dataclass

from warmstate.cache.hashing import HashedTokens
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.ops import CachedSequence
from warmstate.cache.slots import NO_SLOT
from warmstate.cache.tiers.messages import Location
from warmstate.cache.tree import Checkpoint, TreeBlock


@dataclass(eq=False)
class Holding:
    """Holds a slot and pages as a sequence that never runs, so that the usual books cover it."""

    cache: LinearStatePrefixCache
    seq: CachedSequence

    @classmethod
    def pin(cls, cache: LinearStatePrefixCache, tip: TreeBlock, tokens: HashedTokens) -> "Holding":
        """Pins the checkpoint after `tokens`, which ends at `tip`, and its KV."""
        seq = CachedSequence(tokens=tokens)
        cache.hold(seq, tip)
        return cls(cache, seq)

    @classmethod
    def pin_if_cached(cls, cache: LinearStatePrefixCache, tokens: HashedTokens) -> "Holding | None":
        """Pins the checkpoint that stands exactly at the end of `tokens`, if there is one."""
        tip = cache.checkpoints.resumable.get(tokens.key(len(tokens)).hash)
        if tip and tip.is_prefix_of(tokens):
            return cls.pin(cache, tip, tokens)
        return None

    @classmethod
    def allocate(cls, cache: LinearStatePrefixCache, tokens: HashedTokens, spare_pages: int = 0) -> "Holding | None":
        """Takes a slot, and pages for the KV of `tokens` that the cache lacks, if there is room."""
        seq = CachedSequence(tokens=tokens)
        if base := cache.checkpoints.tree.deepest(tokens):
            cache.hold_kv(seq, base)
        if cache.admit(seq, None, spare_pages):
            return cls(cache, seq)
        return None

    @property
    def location(self) -> Location:
        seq = self.seq
        slot = seq.source.slot if seq.source else seq.linear_state_id
        pages = list(seq.pages)
        if seq.tail_source_page is not None:
            pages.append(seq.tail_source_page)
        return Location(self.cache.checkpoints.tier, slot, pages)

    @property
    def first_empty_page(self) -> int:
        return self.seq.num_computed // self.seq.tokens.block_size

    def publish(self) -> None:
        """Lists what `allocate` took as a checkpoint, now that a move has filled it, and lets go."""
        seq, store = self.seq, self.cache.checkpoints
        key = seq.tokens.key(len(seq.tokens))
        if seq.linear_state_id == NO_SLOT:
            checkpoint = Checkpoint(key, NO_SLOT)
        else:
            checkpoint = store.freeze(key, seq.linear_state_id)
            seq.source = checkpoint
            seq.linear_state_id = NO_SLOT
        store.add(checkpoint, seq.tokens, seq.pages)
        self.release()

    def release(self) -> None:
        self.cache.release(self.seq)
