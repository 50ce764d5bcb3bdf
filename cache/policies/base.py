"""The interface of a cache policy."""

from abc import ABC, abstractmethod
from typing import ClassVar

from warmstate.cache.arena import CacheLayout
from warmstate.cache.hashing import HashedTokens
from warmstate.cache.ops import SaveKind, SavePoint
from warmstate.cache.tree import Checkpoint


class CachePolicy(ABC):
    """Ranks checkpoints. It holds no memory, so a poor policy costs time but never an answer."""

    kinds: ClassVar[frozenset[SaveKind]]  # the positions at which it saves

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout

    @abstractmethod
    def offer(self, checkpoint: Checkpoint) -> None:
        """The checkpoint may be evicted. It is offered again whenever its weight changes."""

    @abstractmethod
    def withdraw(self, checkpoint: Checkpoint) -> None:
        """The checkpoint, if on offer, is now pinned or gone."""

    @abstractmethod
    def cheapest(self) -> Checkpoint | None:
        """The checkpoint on offer that would be missed least."""

    @abstractmethod
    def outbids(self, point: SavePoint, saved_tokens: int) -> bool:
        """Whether this save is worth evicting the cheapest checkpoint."""

    def observe(self, prompt: HashedTokens) -> int:
        """Learns from an admitted request. Returns how often its conversation has come back."""
        return 0

    def expect(self, point: SavePoint, returns: int) -> None:  # noqa: B027
        """Notes a position that a request wants kept, whether or not it will be."""
