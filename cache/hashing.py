"""Names for token prefixes: XXH3-128, chained block by block."""

import copy
import hashlib
import json
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple, NewType

from xxhash import xxh3_128_digest

PrefixHash = NewType("PrefixHash", bytes)


class PrefixKey(NamedTuple):
    """A prefix of `length` tokens. `parent` names all of it but the last block, whole or partial."""

    hash: PrefixHash
    parent: PrefixHash
    length: int


def root_hash(model_identity: str, cache_salt: str | None = None) -> PrefixHash:
    """The start of every chain. Salts separate tenants, so this one hash resists collisions."""
    text = json.dumps([model_identity, cache_salt])
    return PrefixHash(hashlib.sha256(text.encode()).digest()[:16])


class HashedTokens:
    """A growing run of tokens. `hashes[n]` names its first `n` blocks, so `hashes[0]` is the root."""

    def __init__(self, root: PrefixHash, block_size: int, ids: Iterable[int] = ()) -> None:
        self.block_size = block_size
        self.ids = array("i")
        self.hashes = [root]
        self.extend(ids)

    def __len__(self) -> int:
        return len(self.ids)

    def extend(self, ids: Iterable[int]) -> None:
        self.ids.extend(ids)
        num_hashed = (len(self.hashes) - 1) * self.block_size
        if len(self.ids) < num_hashed + self.block_size:
            return
        # This is `_chain` for each whole block, without its calls: a long prompt has ten thousand.
        rest, width = self.ids[num_hashed:].tobytes(), self.block_size * self.ids.itemsize
        for end in range(width, len(rest) + 1, width):
            self.hashes.append(PrefixHash(xxh3_128_digest(self.hashes[-1] + rest[end - width : end])))

    def copy(self) -> "HashedTokens":
        return self.prefix(len(self))

    def prefix(self, length: int) -> "HashedTokens":
        twin = copy.copy(self)
        twin.ids = self.ids[:length]
        twin.hashes = self.hashes[: length // self.block_size + 1]
        return twin

    def key(self, length: int) -> PrefixKey:
        """The key of the first `length` tokens, which may end inside a block."""
        blocks = (length - 1) // self.block_size
        parent = self.hashes[blocks]
        if length % self.block_size:
            return PrefixKey(self._chain(parent, length), parent, length)
        return PrefixKey(self.hashes[blocks + 1], parent, length)

    def last_block(self, length: int) -> bytes:
        """The tokens of the block, whole or partial, that ends at `length`."""
        return self.ids[self.floor(length - 1) : length].tobytes()

    def floor(self, length: int) -> int:
        """The last block boundary at or before `length`."""
        return length - length % self.block_size

    @property
    def last_resumable(self) -> int:
        """The last block boundary that leaves a token to compute."""
        return self.floor(len(self.ids) - 1)

    def resumable_in_common(self, other: "HashedTokens") -> int:
        """The deepest position at which these tokens could resume from a checkpoint of `other`."""
        return min(self.common_length(other), self.last_resumable)

    def common_length(self, other: "HashedTokens") -> int:
        """How many tokens, in whole blocks, both start with."""
        blocks = range(1, min(len(self.hashes), len(other.hashes)))
        # Once two chains differ they stay different, so the first difference can be found by bisection.
        num_equal = bisect_left(blocks, True, key=lambda n: self.hashes[n] != other.hashes[n])
        return num_equal * self.block_size

    def _chain(self, parent: PrefixHash, length: int) -> PrefixHash:
        return PrefixHash(xxh3_128_digest(parent + self.last_block(length)))
