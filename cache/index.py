"""A map from prefixes to anything, searchable by the tokens that extend them."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from warmstate.cache.hashing import HashedTokens, PrefixHash, PrefixKey

T = TypeVar("T")


class PrefixIndex(Generic[T]):
    """Maps prefixes to values. With a `capacity`, the entry that was put longest ago makes room for a new one."""

    def __init__(self, block_size: int, capacity: int | None = None) -> None:
        self._block_size = block_size
        self._capacity = capacity
        self._entries: OrderedDict[PrefixHash, tuple[PrefixKey, T]] = OrderedDict()
        # For each run of whole blocks, the lengths of the entries that end inside the next block.
        self._tails: dict[PrefixHash, Counter[int]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def items(self) -> list[tuple[PrefixKey, T]]:
        return list(self._entries.values())

    def get(self, prefix_hash: PrefixHash) -> T | None:
        entry = self._entries.get(prefix_hash)
        return entry[1] if entry else None

    def put(self, key: PrefixKey, value: T) -> T | None:
        """Adds or renews an entry. Returns the value that had to make room, if any."""
        self.pop(key.hash)
        self._entries[key.hash] = key, value
        if key.length % self._block_size:
            self._tails.setdefault(key.parent, Counter())[key.length] += 1
        if self._capacity is not None and len(self._entries) > self._capacity:
            return self.pop(next(iter(self._entries)))
        return None

    def pop(self, prefix_hash: PrefixHash) -> T | None:
        if prefix_hash not in self._entries:
            return None
        key, value = self._entries.pop(prefix_hash)
        if key.length % self._block_size:
            self._tails[key.parent] -= Counter([key.length])
            if not self._tails[key.parent]:
                del self._tails[key.parent]
        return value

    def matches(self, tokens: HashedTokens) -> Iterator[tuple[PrefixKey, T]]:
        """The entries that `tokens` extends by at least one token, deepest first, by hash alone."""
        limit = len(tokens) - 1
        for prefix_hash in reversed(tokens.hashes[: limit // self._block_size + 1]):
            if prefix_hash in self._tails:
                for length in sorted(self._tails[prefix_hash], reverse=True):
                    if length > limit:
                        continue
                    if tail := self._entries.get(tokens.key(length).hash):
                        yield tail
            if prefix_hash in self._entries:
                yield self._entries[prefix_hash]

    def deepest(self, tokens: HashedTokens) -> int:
        """The length of the deepest match, or 0."""
        return next((key.length for key, _ in self.matches(tokens)), 0)
