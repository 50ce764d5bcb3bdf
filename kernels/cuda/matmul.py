"""What cuBLAS does not do: activations, quantised weights, and matmuls grouped by expert.

`stored` and the constants of its format are those of a `weights.StoredRun`.
"""

import triton
import triton.language as tl

from warmstate.kernels.cuda.common import fp8_bits, widen


@triton.jit(do_not_specialize=["splits"])
def activate(
    y: tl.tensor, x: tl.tensor, width: tl.tensor, splits: tl.tensor, limit: tl.tensor, GATED: tl.constexpr,
    RELU2: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, column blocks. Adds up the products in `x` [splits, tokens, rows], and applies any activation."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, up = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        at = x + (token + split * tl.num_programs(0)) * (width * (1 + GATED)) + column
        total += tl.load(at, mask=column < width, other=0).to(tl.float32)
        if GATED:
            up += tl.load(at + width, mask=column < width, other=0).to(tl.float32)
    tl.store(y + token * width + column, _activated(total, up, limit, GATED, RELU2), mask=column < width)


@triton.jit
def _activated(
    total: tl.tensor, up: tl.tensor, limit: tl.tensor, GATED: tl.constexpr, RELU2: tl.constexpr
) -> tl.tensor:
    if GATED:
        total *= tl.sigmoid(total)
        total = tl.where(total > limit, limit, total) * tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if RELU2:
        total = tl.where(total < 0, 0, total * total)
    return total


@triton.jit(do_not_specialize=["rows"])
def round_inputs(
    y: tl.tensor, scales: tl.tensor, x: tl.tensor, stride: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr,
    SPAN: tl.constexpr, SPANS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows of `y`, groups of spans. Writes the bits of FP8, and `scales` [spans, rows of y]. Spare rows are 0."""
    row, span = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPANS + tl.arange(0, SPANS)
    column = span[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    values = tl.load(x + row * stride + column, mask=column < tl.where(row < rows, INPUTS, 0), other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / 448
    tl.store(scales + span * tl.num_programs(0) + row, scale, mask=span * SPAN < INPUTS)
    tl.store(y + row * INPUTS + column, fp8_bits(values * (1 / scale)[:, None]), mask=column < INPUTS)


@triton.jit
def _decode(
    stored: tl.tuple, levels: tl.tensor, output: tl.tensor, is_output: tl.tensor, base: tl.tensor,
    INPUTS: tl.constexpr, CODE_BITS: tl.constexpr, ZERO: tl.constexpr, SCALE_SPAN: tl.constexpr,
    FACTOR_SPAN: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives float32 [outputs, DEPTH] from codes. Scales are read once for each FACTOR_SPAN inputs."""
    values, scales, zeros, factors, mins, min_factors = stored
    row, is_row = output[:, None], is_output[:, None]
    PER_BYTE: tl.constexpr = 8 // CODE_BITS
    byte = base // PER_BYTE + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    codes = tl.load(values + row * (INPUTS // PER_BYTE) + byte, mask=is_row & (byte < INPUTS // PER_BYTE), other=0)
    if CODE_BITS == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    w = codes.to(tl.float32) - ZERO if levels is None else tl.load(levels + codes)
    w = tl.reshape(w, (output.shape[0], DEPTH // FACTOR_SPAN, FACTOR_SPAN))

    start = base + FACTOR_SPAN * tl.arange(0, DEPTH // FACTOR_SPAN)[None, :]
    inside = is_row & (start < INPUTS)
    scale_at = row * (INPUTS // SCALE_SPAN) + start // SCALE_SPAN
    factor_at = row * (INPUTS // FACTOR_SPAN) + start // FACTOR_SPAN
    scale = tl.load(scales + scale_at, mask=inside, other=0).to(tl.float32)
    if factors is not None:
        scale *= widen(tl.load(factors + factor_at, mask=inside, other=0), tl.float32)
    if zeros is not None:
        w -= tl.load(zeros + scale_at, mask=inside, other=0).to(tl.float32)[:, :, None]
    w *= scale[:, :, None]
    if mins is not None:
        minimum = tl.load(mins + scale_at, mask=inside, other=0).to(tl.float32)
        w -= (minimum * tl.load(min_factors + factor_at, mask=inside, other=0).to(tl.float32))[:, :, None]
    return tl.reshape(w, (output.shape[0], DEPTH))


@triton.jit
def add_slab(
    total: tl.tensor, x: tl.tensor, stored: tl.tuple, levels: tl.tensor, scale_stride: tl.tensor, output: tl.tensor,
    is_output: tl.tensor, base: tl.tensor, INPUTS: tl.constexpr, CODE_BITS: tl.constexpr, ZERO: tl.constexpr,
    SCALE_SPAN: tl.constexpr, FACTOR_SPAN: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds x times one slab of the weights."""
    if CODE_BITS:
        w = _decode(stored, levels, output, is_output, base, INPUTS, CODE_BITS, ZERO, SCALE_SPAN, FACTOR_SPAN, DEPTH)
        total = tl.dot(x, tl.trans(w.to(x.dtype)), total, input_precision="ieee")
    else:
        depth = base + tl.arange(0, DEPTH)[:, None]
        w = tl.load(stored[0] + output[None, :] * INPUTS + depth, mask=is_output[None, :] & (depth < INPUTS), other=0.0)
        if stored[1] is not None:
            scale = tl.load(stored[1] + base // SCALE_SPAN * scale_stride + output, mask=is_output, other=0)
            w = (widen(w, tl.float32) * scale[None, :]).to(x.dtype)
        total = tl.dot(x, w, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows", "rows_per_input", "scale_stride"])
def tiled_matmul(
    y: tl.tensor, y_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, rows_per_input: tl.tensor,
    outputs: tl.tensor, stored: tl.tuple, levels: tl.tensor, scale_stride: tl.tensor, expert_columns: tl.tensor,
    tile_experts: tl.tensor, tile_rows: tl.tensor, limit: tl.tensor, INPUTS: tl.constexpr, GATED: tl.constexpr,
    RELU2: tl.constexpr, CODE_BITS: tl.constexpr, ZERO: tl.constexpr, SCALE_SPAN: tl.constexpr,
    FACTOR_SPAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tiles of rows, blocks of outputs, splits of the inputs. A grouped tile names its expert and its rows.

    Each split writes its own rows of `y`.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output = column.to(tl.int64)
    if tile_rows is not None:
        if tl.load(tile_rows + tl.program_id(0) * ROWS) >= rows:
            return
        row = tl.load(tile_rows + row)
        expert = tl.load(tile_experts + tl.program_id(0)).to(tl.int64)
        output += expert * (outputs * (1 + GATED))
    is_row, is_output = (row < rows)[:, None], column < outputs
    inputs = x + (row // rows_per_input).to(tl.int64)[:, None] * x_stride
    total, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    slabs = tl.cdiv((INPUTS + DEPTH - 1) // DEPTH, tl.num_programs(2))
    first = tl.program_id(2) * slabs * DEPTH
    for base in range(first, tl.minimum(first + slabs * DEPTH, INPUTS), DEPTH):
        depth = base + tl.arange(0, DEPTH)[None, :]
        inside = depth < INPUTS
        if expert_columns is not None:
            depth = tl.load(expert_columns + expert * INPUTS + depth, mask=inside, other=0)
        part = tl.load(inputs + depth, mask=is_row & inside, other=0)
        total = add_slab(
            total, part, stored, levels, scale_stride, output, is_output, base,
            INPUTS, CODE_BITS, ZERO, SCALE_SPAN, FACTOR_SPAN, DEPTH,
        )  # fmt: skip
        if GATED:
            up = add_slab(
                up, part, stored, levels, scale_stride, output + outputs, is_output, base,
                INPUTS, CODE_BITS, ZERO, SCALE_SPAN, FACTOR_SPAN, DEPTH,
            )  # fmt: skip
    at = y + (tl.program_id(2) * rows + row).to(tl.int64)[:, None] * y_stride + column[None, :]
    tl.store(at, _activated(total, up, limit, GATED, RELU2), mask=is_row & is_output[None, :])


@triton.jit(do_not_specialize=["scale_stride", "first", "outputs"])
def widen_rows(
    y: tl.tensor, picked: tl.tensor, scale: tl.tensor, stored: tl.tuple, levels: tl.tensor, scale_stride: tl.tensor,
    columns: tl.tensor, first: tl.tensor, outputs: tl.tensor, INPUTS: tl.constexpr, CODE_BITS: tl.constexpr,
    ZERO: tl.constexpr, SCALE_SPAN: tl.constexpr, FACTOR_SPAN: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows of `y`, blocks of inputs. Writes the `picked` rows of the matrix, or all of them.

    It leaves out those that are not in this run, which starts at `first`.
    """
    place, base = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1) * DEPTH
    output = (place if picked is None else tl.load(picked + place).to(tl.int64)) - first
    is_output = (output >= 0) & (output < outputs)
    depth = base + tl.arange(0, DEPTH)[None, :]
    inside = is_output[:, None] & (depth < INPUTS)
    if CODE_BITS:
        w = _decode(stored, levels, output, is_output, base, INPUTS, CODE_BITS, ZERO, SCALE_SPAN, FACTOR_SPAN, DEPTH)
    else:
        w = widen(tl.load(stored[0] + output[:, None] * INPUTS + depth, mask=inside, other=0.0), tl.float32)
        if stored[1] is not None:
            w *= tl.load(stored[1] + depth // SCALE_SPAN * scale_stride + output[:, None], mask=inside, other=0)
    if columns is not None:
        depth = tl.load(columns + depth, mask=inside, other=0)
    tl.store(y + place[:, None] * INPUTS + depth, w * scale, mask=inside)


@triton.jit
def _in_best_groups(
    ranks: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives -inf to all experts but those of the groups whose two highest ranks have the highest sums."""
    sums = tl.full((BLOCK,), -float("inf"), tl.float32)  # for each expert, its group's
    for own in range(GROUPS):
        members = tl.where(group == own, ranks, -float("inf"))
        best, first = tl.max(members, 0, return_indices=True)
        second = tl.max(tl.where(tl.arange(0, BLOCK) == first, -float("inf"), members))
        sums = tl.where(group == own, best + second, sums)
    kept = tl.full((BLOCK,), -float("inf"), tl.float32)
    for _ in range(CHOSEN):
        is_best = group == tl.min(tl.where(sums == tl.max(sums), group, GROUPS))
        kept, sums = tl.where(is_best, ranks, kept), tl.where(is_best, -float("inf"), sums)
    return kept


@triton.jit
def choose_experts(
    shares: tl.tensor, chosen: tl.tensor, places: tl.tensor, counts: tl.tensor, logits: tl.tensor, bias: tl.tensor,
    scale: tl.tensor, eps: tl.tensor, EXPERTS: tl.constexpr, LOGITS: tl.constexpr, TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr, PICKS: tl.constexpr,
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
    if CHOSEN_GROUPS < GROUPS:
        ranks = _in_best_groups(ranks, expert // (EXPERTS // GROUPS), GROUPS, CHOSEN_GROUPS, BLOCK)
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


@triton.jit(do_not_specialize=["rows", "height"])
def fill_tiles(
    tile_experts: tl.tensor, tile_rows: tl.tensor, chosen: tl.tensor, places: tl.tensor, counts: tl.tensor,
    rows: tl.tensor, height: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: spans of choices. Lays the queues end to end, each padded to whole tiles. `places` follow."""
    row, expert = tl.program_id(0) * SPAN + tl.arange(0, SPAN), tl.arange(0, BLOCK)
    own = tl.load(chosen + row, mask=row < rows, other=0)
    tiles = tl.cdiv(tl.load(counts + expert, mask=expert < EXPERTS, other=0), height)
    before = tl.sum(tl.where(expert[None, :] < own[:, None], tiles[None, :], 0), 1)
    at = before * height + tl.load(places + row, mask=row < rows, other=0)
    tl.debug_barrier()  # every thread has read its place in the queue
    tl.store(places + row, at, mask=row < rows)
    tl.store(tile_rows + at, row, mask=row < rows)
    tl.store(tile_experts + at // height, own, mask=row < rows)


@triton.jit(do_not_specialize=["is_sorted"])
def mix_experts(
    y: tl.tensor, results: tl.tensor, places: tl.tensor, is_sorted: tl.tensor, shares: tl.tensor, shared: tl.tensor,
    logits: tl.tensor, width: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr,
    SHARED_GATE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, column blocks. Results are in the order of the choices, or if `is_sorted` at their `places`."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if SHARED:
        total += tl.load(shared + token * width + column, mask=column < width, other=0).to(tl.float32)
    if SHARED_GATE:
        total *= tl.sigmoid(tl.load(logits + token * (EXPERTS + 1) + EXPERTS).to(tl.float32))
    for i in tl.static_range(TOP_K):
        choice = token * TOP_K + i
        place = tl.where(is_sorted != 0, tl.load(places + choice), choice)
        result = tl.load(results + place * width + column, mask=column < width, other=0)
        total += tl.load(shares + choice) * result.to(tl.float32)
    tl.store(y + token * width + column, total, mask=column < width)
