"""Paged attention for prefills and decodes together, and the rotation that precedes it."""

import triton
import triton.language as tl

from warmstate.kernels.cuda.norms import inverse_rms

FLOOR = tl.constexpr(-1e30)  # stands in for minus infinity, which would give NaN in an empty split


@triton.jit
def rotate_and_store(
    q: tl.tensor, qkv: tl.tensor, stride: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor,
    frequencies: tl.tensor, scale: tl.tensor, kv: tl.tensor, page_stride: tl.tensor, positions: tl.tensor,
    places: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr,
    PAGE: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, then the heads of q, k and v."""
    token, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    inside, source = column < WIDTH, qkv + token * stride + head * WIDTH
    x = tl.load(source + column, mask=inside, other=0).to(tl.float32)
    if head < HEADS + KV_HEADS:
        if NORM:
            weight = q_norm if head < HEADS else k_norm
            factor = inverse_rms(x, WIDTH, eps)
            x *= factor * tl.load(weight + column, mask=inside, other=0)
        if PAIRS > 0:
            turns = column < 2 * PAIRS
            mate = (column + PAIRS) % (2 * PAIRS)
            other = tl.load(source + mate, mask=turns, other=0).to(tl.float32)
            if NORM:
                other *= factor * tl.load(weight + mate, mask=turns, other=0)
            angle = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + column % PAIRS)
            turned = x * tl.cos(angle) + tl.where(column < PAIRS, -other, other) * tl.sin(angle)
            x = tl.where(turns, turned * scale, x)
    if head < HEADS:
        tl.store(q + (token * HEADS + head) * WIDTH + column, x, mask=inside)
    else:
        place = tl.load(places + token).to(tl.int64)
        tl.store(
            kv + place // PAGE * page_stride + ((head - HEADS) * PAGE + place % PAGE) * WIDTH + column, x, mask=inside
        )


@triton.jit
def _store_gated(y: tl.tensor, gate: tl.tensor, values: tl.tensor, mask: tl.tensor, GATED: tl.constexpr) -> None:
    if GATED:
        values *= tl.sigmoid(tl.load(gate, mask=mask, other=0).to(tl.float32))
    tl.store(y, values, mask=mask)


@triton.jit
def attend(
    y: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, q: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    kv: tl.tensor, page_stride: tl.tensor, starts: tl.tensor, lengths: tl.tensor, page_starts: tl.tensor,
    pages: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    PAGE: tl.constexpr, GATED: tl.constexpr, SPLITS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    SKIPS_FIRST_KEY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of a row's queries, rows, KV heads times splits of the context.

    Queries are numbered token by token, and within a token by the heads that share a KV head.
    With one split the result is final. With more it is left for `merge_splits`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row, kv_head, split = tl.program_id(1), tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    start = tl.load(starts + row)
    tokens, first = tl.load(starts + row + 1) - start, tl.program_id(0) * QUERIES
    if first >= tokens * GROUP:
        return
    query, column = first + tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    is_query, past = query < tokens * GROUP, tl.load(lengths + row) - tokens
    token, head = (start + query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    at, inside = (token * HEADS + head)[:, None] * WIDTH + column, is_query[:, None] & (column < WIDTH)
    queries = tl.load(q + at, mask=inside, other=0)

    visible = past + tl.minimum((first + QUERIES - 1) // GROUP + 1, tokens)
    span = tl.cdiv(visible, SPLITS * KEYS) * KEYS
    end = tl.minimum(visible, (split + 1) * span)
    row_pages = pages + tl.load(page_starts + row)
    top = tl.full((QUERIES,), FLOOR, tl.float32)
    total, mixed = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, BLOCK), tl.float32)
    for base in range(split * span, end, KEYS):
        # What lies past the end may be an old state, so it is masked by not being loaded.
        key = base + tl.arange(0, KEYS)
        held = (key < end)[:, None] & (column < WIDTH)
        page = tl.load(row_pages + key // PAGE, mask=key < end, other=0).to(tl.int64)
        keys_at = kv + (page * page_stride + (kv_head * PAGE + key % PAGE) * WIDTH)[:, None] + column
        scores = tl.dot(queries, tl.trans(tl.load(keys_at, mask=held, other=0)), input_precision="ieee") * scale
        seen = (key < end)[None, :] & (key[None, :] <= (past + query // GROUP)[:, None])
        if SKIPS_FIRST_KEY:
            seen &= (key > 0)[None, :] | (past + query // GROUP == 0)[:, None]
        new_top = tl.maximum(top, tl.max(tl.where(seen, scores, FLOOR), 1))
        weights, fade = tl.where(seen, tl.exp(scores - new_top[:, None]), 0), tl.exp(top - new_top)
        values = tl.load(keys_at + KV_HEADS * PAGE * WIDTH, mask=held, other=0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        total, top = total * fade + tl.sum(weights, 1), new_top

    total = tl.maximum(total, 1e-30)
    if SPLITS == 1:
        gates = gate + (token * gate_stride + head * WIDTH)[:, None] + column
        _store_gated(y + at, gates, mixed / total[:, None], inside, GATED)
    else:
        part = (token * HEADS + head) * SPLITS + split
        tl.store(partials + part[:, None] * WIDTH + column, mixed / total[:, None], mask=inside)
        tl.store(log_totals + part, top + tl.log(total), mask=is_query)


@triton.jit
def merge_splits(
    y: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    WIDTH: tl.constexpr, GATED: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, heads."""
    token, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    query = token * tl.num_programs(1) + head
    part = query * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + part)
    weights = tl.exp(logs - tl.max(logs))
    values = tl.load(partials + part[:, None] * WIDTH + column[None, :], mask=column[None, :] < WIDTH, other=0)
    mixed = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    _store_gated(
        y + query * WIDTH + column, gate + token * gate_stride + head * WIDTH + column, mixed, column < WIDTH, GATED
    )
