"""The data that kernels take. The operations themselves are the methods of `reference.Kernels`."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

FP8_BLOCK = 128  # input columns that share a scale
ALIGNMENT = 4  # of a batch's fields, in words: Triton compiles anew for each pattern of alignments


class BatchRow(NamedTuple):
    token_ids: Sequence[int]
    start: int  # the position of its first token
    slot: int
    has_initial_state: int
    pages: Sequence[int]


@dataclass(frozen=True)
class Batch:
    """Rows of many sequences, laid end to end with no padding. Tensors are int32, on the device."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    kv_places: Tensor  # [tokens] page * block_size + offset, where the token's KV goes
    query_starts: Tensor  # [rows + 1] row r holds tokens [query_starts[r], query_starts[r + 1])
    context_lengths: Tensor  # [rows] the sequence's length after this step
    slots: Tensor  # [rows]
    has_initial_state: Tensor  # [rows] 1: read the slot; 0: start from zero, whatever it holds
    page_starts: Tensor  # [rows] where the row's run begins in `pages`
    pages: Tensor
    query_lengths: tuple[int, ...]  # on the host

    @property
    def num_rows(self) -> int:
        return len(self.query_lengths)

    @staticmethod
    def flatten(rows: Sequence[BatchRow], block_size: int) -> Tensor:
        """All the fields in one host tensor, in order, so that they reach a device in one copy."""
        spans = [range(row.start, row.start + len(row.token_ids)) for row in rows]
        placed = zip(rows, spans, strict=True)
        flat = array("i")
        for values in (
            chain.from_iterable(row.token_ids for row in rows),
            chain.from_iterable(spans),
            (row.pages[at // block_size] * block_size + at % block_size for row, span in placed for at in span),
            accumulate(map(len, spans), initial=0),
            (span.stop for span in spans),
            (row.slot for row in rows),
            (row.has_initial_state for row in rows),
            accumulate((len(row.pages) for row in rows[:-1]), initial=0),
        ):
            flat.extend(values)
            flat.extend([0] * (-len(flat) % ALIGNMENT))
        for row in rows:
            flat.extend(row.pages)
        return torch.frombuffer(flat, dtype=torch.int32)

    @staticmethod
    def view(flat: Tensor, query_lengths: tuple[int, ...]) -> "Batch":
        tokens, rows = sum(query_lengths), len(query_lengths)
        sizes = [tokens] * 3 + [rows + 1] + [rows] * 4
        *parts, pages = flat.tensor_split(list(accumulate(size + -size % ALIGNMENT for size in sizes)))
        ids, positions, places, starts, lengths, slots, warm, firsts = (
            p[:n] for p, n in zip(parts, sizes, strict=True)
        )
        return Batch(ids, positions, places, starts, lengths, slots, warm, firsts, pages, query_lengths)

    @staticmethod
    def of(rows: Sequence[BatchRow], block_size: int, device: torch.device) -> "Batch":
        flat = Batch.flatten(rows, block_size).to(device, non_blocking=True)
        return Batch.view(flat, tuple(len(row.token_ids) for row in rows))


@dataclass(frozen=True)
class Matrix:
    """A weight as stored: [outputs, inputs], with a leading dimension for experts.

    FP8 values come with `scales` [..., outputs, inputs / FP8_BLOCK]. Every output has its own
    row of scales, so outputs can be reordered and joined freely.
    """

    values: Tensor
    scales: Tensor | None = None

    def widened(self) -> Tensor:
        if self.scales is None:
            return self.values
        return self.values.float() * self.scales.repeat_interleave(FP8_BLOCK, -1)[..., : self.values.shape[-1]]


@dataclass(frozen=True)
class Weight:
    """A matrix in the layout of the back end that packed it.

    A `gated` one holds a gate's outputs and then as many more, and yields silu(gate) * up.
    """

    data: Tensor
    outputs: int  # the width of the result
    inputs: int
    gated: bool
    scales: Tensor | None = None


class Norm(NamedTuple):
    weight: Tensor  # float32, with any "1 +" folded in
    eps: float


class Rotary(NamedTuple):
    """Rotates the first `2 * len(frequencies)` dimensions of each head, paired by halves."""

    frequencies: Tensor  # float32
    scale: float


class Experts(NamedTuple):
    gate_up: Weight
    down: Weight
    top_k: int
    renormalize: bool


class Draw(NamedTuple):
    """How to sample one row."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    key: int  # 32 bits that decide the noise, in the same way on every back end
