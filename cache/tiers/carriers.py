"""Holds memory for a move. A carrier is a sequence that never runs, so the usual books cover it."""

from dataclasses import dataclass

from warmstate.cache.hashing import HashedTokens
from warmstate.cache.linear_state import LinearStatePrefixCache
from warmstate.cache.ops import CachedSequence
from warmstate.cache.slots import NO_SLOT
from warmstate.cache.tiers.messages import Place
from warmstate.cache.tree import Block, Checkpoint


@dataclass(eq=False)
class Carrier:
    pool: LinearStatePrefixCache
    seq: CachedSequence

    @classmethod
    def of(cls, pool: LinearStatePrefixCache, tip: Block, tokens: HashedTokens) -> "Carrier":
        """Pins the checkpoint after `tokens`, which ends at `tip`, and its KV."""
        pool.hold(seq := CachedSequence(tokens=tokens), tip)
        return cls(pool, seq)

    @classmethod
    def empty(cls, pool: LinearStatePrefixCache, tokens: HashedTokens, spare_pages: int = 0) -> "Carrier | None":
        """Takes a slot, and pages for the KV of `tokens` that the pool lacks, if there is room."""
        seq = CachedSequence(tokens=tokens)
        if base := pool.checkpoints.tree.deepest(tokens):
            pool.hold_kv(seq, base)
        return cls(pool, seq) if pool.admit(seq, None, spare_pages) else None

    @property
    def place(self) -> Place:
        seq = self.seq
        tail = [] if seq.tail_source_page is None else [seq.tail_source_page]
        return Place(
            self.pool.checkpoints.tier, seq.source.slot if seq.source else seq.linear_state_id, seq.pages + tail
        )

    @property
    def first_empty_page(self) -> int:
        return self.seq.num_computed // self.seq.tokens.block_size

    def publish(self) -> None:
        """The move has filled what `empty` took."""
        seq, store = self.seq, self.pool.checkpoints
        checkpoint = Checkpoint(seq.tokens.key(len(seq.tokens)), NO_SLOT)
        if seq.linear_state_id != NO_SLOT:
            checkpoint = seq.source = store.freeze(checkpoint.key, seq.linear_state_id)
            seq.linear_state_id = NO_SLOT
        store.add(checkpoint, seq.tokens, seq.pages)
        self.release()

    def release(self) -> None:
        self.pool.release(self.seq)
