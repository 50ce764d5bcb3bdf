"""What a family declares so that its GGUF files can be read. It imports neither PyTorch nor the gguf package."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.runtime.protocol.values import Json

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.runtime.weights.gguf.file import GgufFile

EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
Order = NDArray[np.intp]


class Piece(NamedTuple):
    """One of transformers' tensors, and what llama.cpp's converter did to it."""

    name: str
    rows: Order | None = None  # the stored row of each output, if they have moved or are not all
    columns: Order | None = None  # the same for a matrix's inputs, or a vector's items
    restore: Callable[[Tensor], Tensor] | None = None  # undoes what was done to the values
    transposed: bool = False  # in its last two dimensions


# A stored tensor's name, and transformers' name for it or for each of its pieces. With no pieces it is passed over.
# A ".weight" may be left off the key, and is then added to the names. Stored tensors that have the same name in
# transformers are put one above another, in this table's order. Dimensions of 1 count for nothing.
Names = Mapping[str, str | Piece | list[Piece]]


class Keys:
    """A file's metadata under its architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file

    def __getitem__(self, key: str) -> Any:
        return as_written(self.file.require(f"{self.file.architecture}.{key}"))

    def get(self, key: str, default: Any = None) -> Any:
        return as_written(self.file.metadata.get(f"{self.file.architecture}.{key}", default))

    @property
    def layers(self) -> int:
        """Counts the blocks that are not a draft head's."""
        return int(self["block_count"] - self.get("nextn_predict_layers", 0))

    def by_layer(self, key: str) -> list[Any]:
        """Gives a value that may be stored once or for each block."""
        value = self[key]
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def widest(self, key: str) -> int:
        """Gives a size that may be stored for each block, with 0 for those that lack the part."""
        return int(max(self.by_layer(key)))

    def shape(self, depth: int, name: str) -> tuple[int, ...]:
        """Gives the shape of a layer's tensor, which is empty if there is none."""
        stored = self.file.tensors.get(f"blk.{depth}.{name}")
        return stored.shape if stored else ()


@dataclass(frozen=True)
class Architecture:
    name: str  # as in `general.architecture`
    model_type: str
    config: Callable[[Keys], Json]  # the rest of a config.json, whose bytes are in the disk cache's identity
    layer: Callable[[Json, int], Names]  # from that config and a depth; within "blk.N." and "model.layers.N."
    outside: Names | Callable[[Json], Names]  # the tensors of no block
    # The tensors in blocks after the layers that are no part of "mtp.layers.N". Without it those blocks are not read.
    draft_head: Callable[[Json], Names] | None = None
    unread: tuple[str, ...] = ()  # how the names of tensors start that are passed over


def stacked(orders: Mapping[str, Order]) -> list[Piece]:
    """Separates matrices that lie one above another. Each comes with the order of its own rows."""
    starts = np.cumsum([0, *map(len, orders.values())])
    return [Piece(name, start + rows) for start, (name, rows) in zip(starts, orders.items(), strict=False)]


def interleaved(groups: int, sizes: Sequence[int]) -> list[Order]:
    """Gives the rows of each part of a matrix in which every group has a run of each size."""
    rows = np.arange(groups * sum(sizes)).reshape(groups, -1)
    return [part.flatten() for part in np.split(rows, np.cumsum(sizes)[:-1], axis=1)]


def as_written(value: Any) -> Any:
    """Gives a float32 as the shortest decimal that rounds to it: 0.95, where the file has 0.949999988."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
