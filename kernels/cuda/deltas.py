"""What LoRA adapters add to a product: x times each row's A, and that times its B. `kernels/deltas.py` has the layout.

A program starts at one row. It ends there unless that is the first in its tile with its adapter and its expert,
and otherwise works for all such rows of the tile. So a grid depends only on sizes, and a graph can hold it.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.kernels import deltas
from warmstate.kernels.cuda.common import Launch
from warmstate.kernels.cuda.matmul import apply_activation
from warmstate.kernels.params import Activation, Weight

STRIP = tl.constexpr(deltas.STRIP)
ROWS = tl.constexpr(16)  # in a tile
RANKS = tl.constexpr(16)  # at a time
SPLITS = tl.constexpr(4)  # of the inputs, whose sums `expand` adds up: a decode would leave most of a GPU idle


def bare(weight: Weight) -> Weight:
    """Gives a weight without its deltas and its activation."""
    return replace(weight, outputs=weight.rows, activation=Activation.NONE, deltas=None)


def finish(
    launch: Launch, y: Tensor, x: Tensor, weight: Weight, experts: Tensor | None = None, rows_per_token: int = 1
) -> Tensor:
    """Adds each row's delta to the product of `x` with the bare weight, and then applies the activation."""
    assert weight.deltas
    table, (rows, outputs) = weight.deltas.table, y.shape
    blocks = triton.cdiv(weight.deltas.most_rank, RANKS.value)
    splits, width = SPLITS.value, blocks * RANKS.value
    low = y.new_empty(rows, splits, width, dtype=torch.float32)
    selection = table, table.stride(0), weight.deltas.selection.places, experts, rows, rows_per_token
    inputs = x, x.stride(0), rows // len(x)
    launch(shrink, (rows, blocks, splits), low, *inputs, *selection, width, x.shape[1], DEPTH=128)
    launch(expand, (rows, triton.cdiv(outputs, 256)), y, outputs, low, *selection, width, COLUMNS=256)
    return apply_activation(launch, y, weight)


@triton.jit
def _group(places: tl.tensor, experts: tl.tensor, rows: tl.tensor, rows_per_token: tl.tensor) -> tl.tuple:
    """Gives the tile's rows, which of them this program works for, their adapter's place, and their expert."""
    leader = tl.program_id(0)
    row = leader // ROWS * ROWS + tl.arange(0, ROWS)
    place = tl.load(places + leader // rows_per_token)
    is_own = tl.load(places + row // rows_per_token, mask=row < rows, other=-1) == place
    expert = tl.zeros((), tl.int32)
    if experts is not None:
        expert = tl.load(experts + leader)
        is_own &= tl.load(experts + row, mask=row < rows, other=-1) == expert
    is_first = tl.sum((is_own & (row < leader)).to(tl.int32)) == 0
    return row.to(tl.int64), is_own[:, None], tl.where(is_first, place, 0), expert.to(tl.int64)


@triton.jit(do_not_specialize=["table_stride", "rows", "rows_per_token", "rows_per_input"],
            do_not_specialize_on_alignment=["table"])  # fmt: skip
def shrink(
    low: tl.tensor, x: tl.tensor, x_stride: tl.tensor, rows_per_input: tl.tensor, table: tl.tensor,
    table_stride: tl.tensor, places: tl.tensor, experts: tl.tensor, rows: tl.tensor, rows_per_token: tl.tensor,
    width: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows, blocks of ranks, splits. Writes float32 `low` [rows, SPLITS, width]."""
    row, is_own, place, expert = _group(places, experts, rows, rows_per_token)
    entry = table + place * table_stride
    rank, first = tl.load(entry + 3), tl.program_id(1) * RANKS
    if first >= rank:
        return
    own_rank = first + tl.arange(0, RANKS)[None, :]
    a = tl.load(entry).to(tl.pointer_type(x.dtype.element_ty))
    a += (expert * rank + own_rank) * ((INPUTS + STRIP - 1) // STRIP * STRIP)
    inputs = x + (row // rows_per_input)[:, None] * x_stride
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for base in range(tl.program_id(2) * DEPTH, INPUTS, SPLITS * DEPTH):
        depth = base + tl.arange(0, DEPTH)
        part = tl.load(inputs + depth[None, :], mask=is_own & (depth < INPUTS)[None, :], other=0)
        factor = tl.load(a + depth[:, None], mask=(own_rank < rank) & (depth < INPUTS)[:, None], other=0)
        total = tl.dot(part, factor, total, input_precision="ieee")
    tl.store(low + (row[:, None] * SPLITS + tl.program_id(2)) * width + own_rank, total, mask=is_own)


@triton.jit(do_not_specialize=["outputs", "table_stride", "rows", "rows_per_token"],
            do_not_specialize_on_alignment=["table"])  # fmt: skip
def expand(
    y: tl.tensor, outputs: tl.tensor, low: tl.tensor, table: tl.tensor, table_stride: tl.tensor, places: tl.tensor,
    experts: tl.tensor, rows: tl.tensor, rows_per_token: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows, blocks of outputs. Adds to the contiguous `y`."""
    row, is_own, place, expert = _group(places, experts, rows, rows_per_token)
    entry = table + place * table_stride
    depth = tl.load(entry + 4).to(tl.int32)
    if depth == 0:
        return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_output, strip = column < outputs, column // STRIP
    starts = tl.load(entry + 2).to(tl.pointer_type(tl.int32))
    start = tl.load(starts + tl.minimum(column, outputs - 1) // STRIP)
    b = tl.load(entry + 1).to(tl.pointer_type(y.dtype.element_ty))
    b += (expert * tl.cdiv(outputs, STRIP) + strip) * depth * STRIP + column % STRIP
    total, end = tl.zeros((ROWS, COLUMNS), tl.float32), tl.max(start) + depth
    for first in range(tl.min(start), end, RANKS):
        rank = first + tl.arange(0, RANKS)
        part = tl.zeros((ROWS, RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            at = (row[:, None] * SPLITS + split) * width + rank[None, :]
            part += tl.load(low + at, mask=is_own & (rank < end)[None, :], other=0)
        kept = rank[:, None] - start[None, :]
        factor = tl.load(b[None, :] + kept * STRIP, mask=is_output[None, :] & (kept >= 0) & (kept < depth), other=0)
        total = tl.dot(part.to(factor.dtype), factor, total, input_precision="ieee")
    results, inside = y + row[:, None] * outputs + column[None, :], is_own & is_output[None, :]
    tl.store(results, tl.load(results, mask=inside, other=0).to(tl.float32) + total, mask=inside)
