"""The interface of a cache policy."""

from abc import ABC, abstractmethod

from warmstate.cache.arena import CacheLayout
from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey
from warmstate.cache.ops import SaveKind, SavePoint, Traits
from warmstate.cache.tree import Checkpoint


class CachePolicy(ABC):
    """Ranks checkpoints. It holds no memory, so a poor policy costs time but never an answer."""

    kinds: frozenset[SaveKind]  # the positions at which it saves

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout

    @abstractmethod
    def offer(self, checkpoint: Checkpoint) -> None:
        """Takes a checkpoint that may be evicted. It is offered again when its place in the tree changes."""

    @abstractmethod
    def withdraw(self, checkpoint: Checkpoint) -> None:
        """Takes a checkpoint off offer, if it is on offer: it is now pinned or gone."""

    @abstractmethod
    def cheapest(self) -> Checkpoint | None:
        """The checkpoint on offer that would be missed least."""

    @abstractmethod
    def outbids(self, key: PrefixKey, gap_tokens: int) -> bool:
        """Whether a save, this far past its sequence's last checkpoint, is worth evicting the cheapest."""

    def is_spare(self, prefix_hash: PrefixHash) -> bool:
        """Whether a position is worth memory that is to spare, but not a write to disk."""
        return False

    def observe(self, prompt: HashedTokens) -> Traits:
        """Learns from an admitted request. The result comes back with each of its save points."""
        return Traits()

    def expect(self, point: SavePoint, traits: Traits) -> None:  # noqa: B027
        """Notes a position that a request wants kept, whether or not it will be."""
