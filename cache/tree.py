"""The KV that checkpoints stand on, as a tree of blocks. Every leaf holds a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass

from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey
from warmstate.cache.slab_pool import SlabPool


@dataclass(eq=False, slots=True)
class Checkpoint:
    """A frozen state, and where it stood in the tree when the policy was last offered it."""

    key: PrefixKey
    slot: int
    listed: bool = False  # whether `match` can find it
    is_leaf: bool = True  # whether evicting it frees KV too
    gap_tokens: int = 0  # since the checkpoint before it


@dataclass(eq=False, slots=True)
class Block:
    """One page of KV with the tokens that made it. A partial block is always a leaf."""

    key: PrefixKey
    parent: "Block | None"
    tokens: bytes
    page: int
    children: int = 0
    checkpoint: Checkpoint | None = None

    def lineage(self) -> Iterator["Block"]:
        """This block and its ancestors, deepest first."""
        block: Block | None = self
        while block:
            yield block
            block = block.parent

    def previous_checkpoint(self) -> "Block | None":
        return next((block for block in self.lineage() if block.checkpoint and block is not self), None)

    @property
    def gap_tokens(self) -> int:
        previous = self.previous_checkpoint()
        return self.key.length - (previous.key.length if previous else 0)

    def prefix(self, block_size: int) -> HashedTokens:
        """The tokens from the root to this block's end."""
        blocks = list(self.lineage())[::-1]
        tokens = HashedTokens(blocks[0].key.parent, block_size)
        tokens.ids.frombytes(b"".join(block.tokens for block in blocks))
        tokens.hashes += [block.key.hash for block in blocks[: self.key.length // block_size]]
        return tokens

    def spells(self, tokens: HashedTokens) -> bool:
        """Whether `tokens` really starts with this prefix. XXH3 does not resist chosen collisions."""
        for block in self.lineage():
            if block.tokens != tokens.last_block(block.key.length):
                return False
        return block.key.parent == tokens.hashes[0]


class BlockTree:
    def __init__(self, pages: SlabPool) -> None:
        self._pages = pages
        self.blocks: dict[PrefixHash, Block] = {}

    def deepest(self, tokens: HashedTokens) -> Block | None:
        """The last whole block of `tokens` whose KV is here, with or without a checkpoint."""
        blocks = filter(None, map(self.blocks.get, reversed(tokens.hashes)))
        return next((block for block in blocks if block.spells(tokens)), None)

    def graft(self, tokens: HashedTokens, pages: list[int], length: int) -> Block | None:
        """The block that ends at `length`, keeping those of `pages` that the tree lacks.

        Returns None, and changes nothing, if other tokens already go by one of these hashes.
        """
        missing: list[PrefixKey] = []
        tip = None
        while length and not (tip := self.blocks.get((key := tokens.key(length)).hash)):
            missing.append(key)
            length = tokens.floor(length - 1)
        if tip and not (tip.key.length == length and tip.spells(tokens)):
            return None
        for key in reversed(missing):
            page = pages[(key.length - 1) // tokens.block_size]
            self._pages.keep(page)
            if tip:
                tip.children += 1
            tip = self.blocks[key.hash] = Block(key, tip, tokens.last_block(key.length), page)
        return tip

    def prune(self, tip: Block) -> list[Block]:
        """Removes and returns the blocks, from `tip` up, that no checkpoint needs any more."""
        removed = []
        for block in tip.lineage():
            if block.children or block.checkpoint:
                break
            del self.blocks[block.key.hash]
            self._pages.drop(block.page)
            if block.parent:
                block.parent.children -= 1
            removed.append(block)
        return removed
