"""Products that cuBLAS does not do: on FP8 weights, and grouped by expert."""

import triton
import triton.language as tl

from warmstate.kernels.interface import FP8_BLOCK

SCALE_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit
def _times(
    total: tl.tensor, x: tl.tensor, weights: tl.tensor, scales: tl.tensor, output: tl.tensor, is_output: tl.tensor,
    base: tl.tensor, INPUTS: tl.constexpr, FP8: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds x times one slab of the weights. FP8 is widened here, and scaled after the product."""
    depth = base + tl.arange(0, DEPTH)[:, None]
    w = tl.load(weights + output[None, :] * INPUTS + depth, mask=is_output[None, :] & (depth < INPUTS), other=0.0)
    if FP8:
        scale = tl.load(scales + output * tl.cdiv(INPUTS, SCALE_BLOCK) + base // SCALE_BLOCK, mask=is_output, other=0)
        total += tl.dot(x, w.to(x.dtype), input_precision="ieee") * scale[None, :]
    else:
        total = tl.dot(x, w, total, input_precision="ieee")
    return total


@triton.jit
def product(
    y: tl.tensor, x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    tile_experts: tl.tensor, tile_rows: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr,
    FP8: tl.constexpr, GROUPED: tl.constexpr, ROWS_PER_INPUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tiles of rows, blocks of outputs. A grouped tile names its expert and its rows."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output = column.to(tl.int64)
    if GROUPED:
        if tl.load(tile_rows + tl.program_id(0) * ROWS) >= rows:
            return
        row = tl.load(tile_rows + row)
        output += tl.load(tile_experts + tl.program_id(0)).to(tl.int64) * (OUTPUTS * (1 + GATED))
    is_row, is_output = (row < rows)[:, None], column < OUTPUTS
    inputs = x + (row // ROWS_PER_INPUT).to(tl.int64)[:, None] * x_stride
    total, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for base in range(0, INPUTS, DEPTH):
        depth = base + tl.arange(0, DEPTH)[None, :]
        part = tl.load(inputs + depth, mask=is_row & (depth < INPUTS), other=0)
        total = _times(total, part, weights, scales, output, is_output, base, INPUTS, FP8, DEPTH)
        if GATED:
            up = _times(up, part, weights, scales, output + OUTPUTS, is_output, base, INPUTS, FP8, DEPTH)
    if GATED:
        total *= tl.sigmoid(total) * up
    tl.store(y + row.to(tl.int64)[:, None] * OUTPUTS + column[None, :], total, mask=is_row & is_output[None, :])


@triton.jit
def choose_experts(
    shares: tl.tensor, chosen: tl.tensor, places: tl.tensor, counts: tl.tensor, logits: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens. Each choice takes the next place in its expert's queue."""
    token, expert, pick = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, PICKS)
    x = tl.load(logits + token * (EXPERTS + 1) + expert, mask=expert < EXPERTS, other=-float("inf")).to(tl.float32)
    odds = tl.exp(x - tl.max(x))
    total = tl.sum(odds)
    odds = tl.where(expert < EXPERTS, tl.where(odds >= 0, odds, 0), -1)  # even NaN must choose real experts
    picked, picked_odds = tl.zeros((PICKS,), tl.int32), tl.zeros((PICKS,), tl.float32)
    for i in tl.static_range(TOP_K):
        best, which = tl.max(odds, 0, return_indices=True)
        picked, picked_odds = tl.where(pick == i, which, picked), tl.where(pick == i, best, picked_odds)
        odds = tl.where(expert == which, -1, odds)
    if RENORMALIZE:
        total = tl.sum(picked_odds)
    at, real = token * TOP_K + pick, pick < TOP_K
    tl.store(shares + at, picked_odds / total, mask=real)
    tl.store(chosen + at, picked, mask=real)
    tl.store(places + at, tl.atomic_add(counts + picked, 1, mask=real), mask=real)


@triton.jit
def fill_tiles(
    tile_experts: tl.tensor, tile_rows: tl.tensor, chosen: tl.tensor, places: tl.tensor, counts: tl.tensor,
    rows: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: spans of choices. Lays the queues end to end, each padded to whole tiles."""
    row, expert = tl.program_id(0) * SPAN + tl.arange(0, SPAN), tl.arange(0, BLOCK)
    own = tl.load(chosen + row, mask=row < rows, other=0)
    tiles = tl.cdiv(tl.load(counts + expert, mask=expert < EXPERTS, other=0), ROWS)
    before = tl.sum(tl.where(expert[None, :] < own[:, None], tiles[None, :], 0), 1)
    at = before * ROWS + tl.load(places + row, mask=row < rows, other=0)
    tl.store(tile_rows + at, row, mask=row < rows)
    tl.store(tile_experts + at // ROWS, own, mask=row < rows)


@triton.jit
def mix_experts(
    y: tl.tensor, results: tl.tensor, shares: tl.tensor, shared: tl.tensor, logits: tl.tensor, width: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, column blocks."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.sigmoid(tl.load(logits + token * (EXPERTS + 1) + EXPERTS).to(tl.float32))
    total = gate * tl.load(shared + token * width + column, mask=column < width, other=0).to(tl.float32)
    for i in tl.static_range(TOP_K):
        result = tl.load(results + (token * TOP_K + i) * width + column, mask=column < width, other=0)
        total += tl.load(shares + token * TOP_K + i) * result.to(tl.float32)
    tl.store(y + token * width + column, total, mask=column < width)
