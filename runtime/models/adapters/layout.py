"""Finds which rows of which projections each packed weight holds.

Mixers cut, reorder, shard and join their matrices as they load. So that no mixer has to say so twice, they are built
once more, from matrices whose rows hold labels. The rows are in the same order whatever format the model's files have.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warmstate.kernels.deltas import Piece
from warmstate.kernels.formats import Quantization
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.params import Activation, Weight
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.decoder import HEAD, build_blocks
from warmstate.runtime.models.loader import Loader
from warmstate.runtime.models.parallel import WHOLE, Shard
from warmstate.runtime.models.parallel.collectives import Collectives, VocabShard
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.weights.inventory import TensorInfo
from warmstate.runtime.weights.source import WeightSource


class Projection(NamedTuple):
    """A matrix of transformers' text-only model, which an adapter may change."""

    name: str  # of its tensor
    experts: int  # 0 unless it holds all of a layer's experts
    outputs: int
    inputs: int


@dataclass(frozen=True)
class LabelledWeight(Weight):
    """Each row of its `data` is: an index into `Layout.projections`, a row there, and whether the inputs are sliced."""

    head_rows: int = 0  # if not 0, each run of so many rows is one head's matrix
    transposed: bool = False  # each of those

    def arranged(self, piece: Piece) -> Piece:
        """Turns what an adapter adds to the labelled rows into what it adds to the packed weight."""
        if not self.head_rows:
            return piece
        b = piece.b[0].unflatten(0, (-1, self.head_rows))
        a = piece.a.expand(len(b), -1, -1)
        a, b = (b.mT, a.mT) if self.transposed else (a, b)
        return Piece(torch.arange(b.shape[1]), a, b)


class Layout:
    """`blocks`, `read_out` and `head` are as a loaded model's, with a `LabelledWeight` for each weight."""

    def __init__(self, dims: Dims, shard: Shard = WHOLE, quantization: Quantization | None = None) -> None:
        source, collectives = _Labels(), Collectives(shard)
        kernels = Kernels(torch.device("cpu"), torch.float32, quantization)
        load = _LabelLoader(source, kernels, lambda warning: None, collectives)
        self.blocks, self.read_out = build_blocks(load, dims)
        self.head = load.pack(
            [VocabShard(dims.vocab, collectives).own_rows(load.matrix(HEAD, dims.vocab, dims.hidden))]
        )
        self.projections = source.projections


class _Labels(WeightSource):
    """Stands for a checkpoint in transformers' own layout, in which experts are fused."""

    def __init__(self) -> None:
        super().__init__({}, lambda share: None)
        self.projections: list[Projection] = []

    def __contains__(self, name: str) -> bool:
        return name.endswith("experts.down_proj")

    def matrix(self, name: str, *shape: int) -> Matrix:
        *experts, outputs, inputs = shape
        labels = torch.zeros(outputs, 3, dtype=torch.int32)
        labels[:, 0], labels[:, 1] = len(self.projections), torch.arange(outputs)
        self.projections.append(Projection(name, sum(experts), outputs, inputs))
        return Matrix(labels)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return torch.ones(shape, dtype=torch.int64)  # which passes for weights, sizes and offsets alike

    def mapped(self, at: str, width: int) -> Matrix:
        return Matrix(torch.zeros(width).expand(1 << 31, -1))

    def shape(self, name: str) -> tuple[int, ...]:
        raise KeyError(name)

    def inventory(self) -> dict[str, TensorInfo]:
        return {}

    def finish(self) -> None:
        pass


class _LabelLoader(Loader):
    def own_inputs(self, matrix: Matrix) -> Matrix:
        return Matrix(_labels([matrix]) + torch.tensor([0, 0, 1], dtype=torch.int32))

    def pack(
        self, parts: Sequence[Matrix], activation: Activation = Activation.NONE, sensitive: bool = False
    ) -> Weight:
        return LabelledWeight(_labels(parts), 0, 0, activation)

    def pack_gates(self, parts: Sequence[Matrix]) -> Weight:
        return self.pack(parts)

    def pack_by_head(self, matrix: Matrix, rows: int, transposed: bool = False) -> Weight:
        return LabelledWeight(_labels([matrix]), 0, 0, Activation.NONE, rows, transposed)


def _labels(matrices: Sequence[Matrix]) -> Tensor:
    return torch.cat([part.values for part in Matrix.join(matrices).parts])
