"""What cuBLAS does not do: activations, matmuls on FP8 weights, and matmuls grouped by expert."""

import triton
import triton.language as tl

from warmstate.kernels.params import FP8_BLOCK

SCALE_BLOCK = tl.constexpr(FP8_BLOCK)


@triton.jit
def activate(y: tl.tensor, x: tl.tensor, width: tl.tensor, GATED: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Grid: tokens, column blocks. SwiGLU if gated, and otherwise squared ReLU."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    if GATED:
        gate = tl.load(x + 2 * token * width + column, mask=inside, other=0).to(tl.float32)
        up = tl.load(x + (2 * token + 1) * width + column, mask=inside, other=0).to(tl.float32)
        result = gate * tl.sigmoid(gate) * up
    else:
        up = tl.load(x + token * width + column, mask=inside, other=0).to(tl.float32)
        result = tl.where(up < 0, 0, up * up)
    tl.store(y + token * width + column, result, mask=inside)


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
def tiled_matmul(
    y: tl.tensor, x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    tile_experts: tl.tensor, tile_rows: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr,
    RELU2: tl.constexpr, FP8: tl.constexpr, GROUPED: tl.constexpr, ROWS_PER_INPUT: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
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
    if RELU2:
        total = tl.where(total < 0, 0, total * total)
    tl.store(y + row.to(tl.int64)[:, None] * OUTPUTS + column[None, :], total, mask=is_row & is_output[None, :])


@triton.jit
def choose_experts(
    shares: tl.tensor, chosen: tl.tensor, places: tl.tensor, counts: tl.tensor, logits: tl.tensor, bias: tl.tensor,
    scale: tl.tensor, eps: tl.tensor, EXPERTS: tl.constexpr, LOGITS: tl.constexpr, TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens. Each choice takes the next place in its expert's queue."""
    token, expert, pick = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, PICKS)
    exists = expert < EXPERTS
    x = tl.load(logits + token * LOGITS + expert, mask=exists, other=-float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
        ranks = scores + tl.load(bias + expert, mask=exists, other=0)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
        ranks = x
    # Even NaN must choose real experts.
    ranks = tl.where(exists, tl.where(ranks > -1e30, ranks, -1e30), -float("inf"))
    picked, picked_scores = tl.zeros((PICKS,), tl.int32), tl.zeros((PICKS,), tl.float32)
    for i in tl.static_range(TOP_K):
        best = tl.argmax(ranks, 0)
        picked = tl.where(pick == i, best, picked)
        picked_scores = tl.where(pick == i, tl.sum(tl.where(expert == best, scores, 0)), picked_scores)
        ranks = tl.where(expert == best, -float("inf"), ranks)
    if RENORMALIZE:
        picked_scores /= tl.sum(picked_scores) + eps
    at, real = token * TOP_K + pick, pick < TOP_K
    tl.store(shares + at, picked_scores * scale, mask=real)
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
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, SHARED_GATE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, column blocks."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if SHARED:
        total += tl.load(shared + token * width + column, mask=column < width, other=0).to(tl.float32)
    if SHARED_GATE:
        total *= tl.sigmoid(tl.load(logits + token * (EXPERTS + 1) + EXPERTS).to(tl.float32))
    for i in tl.static_range(TOP_K):
        result = tl.load(results + (token * TOP_K + i) * width + column, mask=column < width, other=0)
        total += tl.load(shares + token * TOP_K + i) * result.to(tl.float32)
    tl.store(y + token * width + column, total, mask=column < width)
