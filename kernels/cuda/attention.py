"""Paged attention, and the rotation that precedes it.

A row's queries are numbered token by token, and within a token by the heads that share a KV head. An item
of work is one tile of them against one chunk of the row's keys. `plan` lists the items on the device,
so that one captured launch suits any mix of lengths.

In latent attention a key is its own value followed by a shared part, for which the queries lie apart.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.kernels.cuda.common import ROWS_AT_ONCE, Launch, dot_size, find_row, fp8_bits, widen
from warmstate.kernels.cuda.norms import inverse_rms
from warmstate.kernels.cuda.tiles import AttentionTile
from warmstate.kernels.interface import Batch

FLOOR = tl.constexpr(-1e30)  # stands in for minus infinity, which would give NaN in an empty split
LOG2_E = tl.constexpr(1.4426950408889634)
KEY_MULTIPLE = tl.constexpr(256)  # of a chunk's keys


class Call(NamedTuple):
    """One layer's attention, whose rows several launches may share out. `y` takes the results."""

    y: Tensor
    q: Tensor
    gate: Tensor | None  # for each column, or for each head
    kv: Tensor  # for latent attention, a view of just the values
    scale: float  # of the scores
    v_scale: float
    batch: Batch
    q_shared: Tensor | None = None


def head_shape(heads: int, kv: Tensor) -> dict[str, int]:
    _, _, kv_heads, page, width = kv.shape
    return {"HEADS": heads, "KV_HEADS": kv_heads, "WIDTH": width, "PAGE": page, "BLOCK": dot_size(width)}


def run(launch: Launch, call: Call, tile: AttentionTile, skips_first_key: bool = False) -> None:
    """Writes the results of the rows that this tile is for."""
    y, q, gate, kv, scale, v_scale, batch, q_shared = call
    if batch.max_query_length < tile.fewest_tokens:
        return
    kv_heads, width, rows = kv.shape[2], kv.shape[4], batch.num_rows
    heads = q.shape[1] // width
    group, wanted_items = heads // kv_heads, triton.cdiv(tile.busy_programs, kv_heads)
    item_starts, part_starts, chunk_keys = (batch.slots.new_empty(size) for size in (rows + 1, rows + 1, 1))
    planned = part_starts, chunk_keys, batch.query_starts, batch.context_lengths, rows
    launch(plan, (1,), item_starts, *planned, tile.fewest_tokens, tile.most_tokens, group, tile.queries, wanted_items)

    partial_rows = 2 * wanted_items * kv_heads * tile.queries
    results = y, *(q.new_empty(partial_rows * size, dtype=torch.float32) for size in (width, 1))
    gating = (q, 0) if gate is None else (gate, gate.stride(0))
    shared = 0 if q_shared is None else q_shared.shape[1] // heads
    shape = head_shape(heads, kv) | {"GATE_SPAN": 0 if gate is None else q.shape[1] // gate.shape[1]}
    launch(
        attend,
        (wanted_items + tile.most_tiles(batch, group), kv_heads),
        *(*results, q, *gating, kv, kv.stride(0), batch.page_starts, batch.pages, scale, v_scale),
        *(item_starts, *planned, q_shared, 0 if q_shared is None else q_shared.stride(0)),
        **shape,
        SKIPS_FIRST_KEY=skips_first_key,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        SHARED=shared,
        SHARED_BLOCK=dot_size(shared),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    del shape["PAGE"]
    launch(merge_chunks, (len(q), heads), *results, *gating, *planned, tile.queries, **shape, CHUNKS=16)


@triton.jit
def rotate_and_store(
    q: tl.tensor, qkv: tl.tensor, stride: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor,
    frequencies: tl.tensor, axes: tl.tensor, scale: tl.tensor, kv: tl.tensor, page_stride: tl.tensor,
    positions: tl.tensor, places: tl.tensor, k_factor: tl.tensor, v_factor: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr, PAGE: tl.constexpr, NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, then the heads of q, k and v. A token has three positions, one on each axis."""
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
            position = tl.load(positions + 3 * token + tl.load(axes + column % PAIRS))
            angle = position.to(tl.float32) * tl.load(frequencies + column % PAIRS)
            turned = x * tl.cos(angle) + tl.where(column < PAIRS, -other, other) * tl.sin(angle)
            x = tl.where(turns, turned * scale, x)
    if head < HEADS:
        tl.store(q + (token * HEADS + head) * WIDTH + column, x, mask=inside)
    else:
        x *= tl.where(head < HEADS + KV_HEADS, k_factor, v_factor)
        place = tl.load(places + token).to(tl.int64)
        at = kv + place // PAGE * page_stride + ((head - HEADS) * PAGE + place % PAGE) * WIDTH + column
        tl.store(at, fp8_bits(x) if kv.dtype.element_ty == tl.uint8 else x, mask=inside)


@triton.jit
def store_gated(
    y: tl.tensor, gate: tl.tensor, within: tl.tensor, values: tl.tensor, mask: tl.tensor, GATE_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """`y` and `gate` point to tokens. A gate serves GATE_SPAN columns, and with 0 there is none."""
    y += within  # before the gate is read, which spills fewer registers
    if GATE_SPAN:
        values *= tl.sigmoid(tl.load(gate + within // GATE_SPAN, mask=mask, other=0).to(tl.float32))
    tl.store(y, values, mask=mask)


@triton.jit
def _tiles_and_lengths(
    starts: tl.tensor, lengths: tl.tensor, row: tl.tensor, rows: tl.tensor, fewest: tl.tensor, most: tl.tensor,
    group: tl.tensor, queries: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    tokens = tl.load(starts + row + 1, mask=row < rows, other=0) - tl.load(starts + row, mask=row < rows, other=0)
    tiles = tl.where((tokens >= fewest) & (tokens <= most), tl.cdiv(tokens * group, queries), 0)
    return tiles, tl.load(lengths + row, mask=row < rows, other=0)


@triton.jit(do_not_specialize=["rows", "fewest", "most", "group", "queries", "wanted_items"])
def plan(
    item_starts: tl.tensor, part_starts: tl.tensor, chunk_keys: tl.tensor, starts: tl.tensor, lengths: tl.tensor,
    rows: tl.tensor, fewest: tl.tensor, most: tl.tensor, group: tl.tensor, queries: tl.tensor, wanted_items: tl.tensor,
) -> None:  # fmt: skip
    """Grid: one program. Cuts the work of the rows with `fewest` to `most` tokens into chunks of one length.

    That gives at most `wanted_items` items, and one more for each tile. The items of a row with several
    chunks also get a part of the scratch memory, and there are at most twice `wanted_items` of those.
    """
    work = tl.full((), 1, tl.int64)
    for base in range(0, rows, ROWS_AT_ONCE):
        row = base + tl.arange(0, ROWS_AT_ONCE)
        tiles, length = _tiles_and_lengths(starts, lengths, row, rows, fewest, most, group, queries)
        work += tl.sum(tiles.to(tl.int64) * length)
    chunk = tl.minimum(tl.cdiv(work, wanted_items * KEY_MULTIPLE) * KEY_MULTIPLE, 1 << 30).to(tl.int32)
    tl.store(chunk_keys, chunk)

    items_before, parts_before = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for base in range(0, rows + 1, ROWS_AT_ONCE):
        row = base + tl.arange(0, ROWS_AT_ONCE)
        tiles, length = _tiles_and_lengths(starts, lengths, row, rows, fewest, most, group, queries)
        items = tiles * tl.cdiv(length, chunk)
        parts = tl.where(length > chunk, items, 0)
        tl.store(item_starts + row, items_before + tl.cumsum(items, 0) - items, mask=row <= rows)
        tl.store(part_starts + row, parts_before + tl.cumsum(parts, 0) - parts, mask=row <= rows)
        items_before += tl.sum(items)
        parts_before += tl.sum(parts)


@triton.jit
def _query_places(
    start: tl.tensor, tokens: tl.tensor, first: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Gives a tile's tokens, its columns within a token's heads, and which of those exist."""
    query, column = first + tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    within = (kv_head * GROUP + query % GROUP) * WIDTH + column
    return (start + query // GROUP).to(tl.int64), within, (query < tokens * GROUP) & (column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def attend(
    y: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, q: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    kv: tl.tensor, page_stride: tl.tensor, page_starts: tl.tensor, pages: tl.tensor, scale: tl.tensor,
    v_scale: tl.tensor, item_starts: tl.tensor, part_starts: tl.tensor, chunk_keys: tl.tensor, starts: tl.tensor,
    lengths: tl.tensor, rows: tl.tensor, q_shared: tl.tensor, shared_stride: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, GATE_SPAN: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, SKIPS_FIRST_KEY: tl.constexpr, BLOCK: tl.constexpr, SHARED: tl.constexpr,
    SHARED_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: items, KV heads. A row with one chunk gets its result here, and any other from `merge_chunks`."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    item, kv_head = tl.program_id(0), tl.program_id(1)
    if item >= tl.load(item_starts + rows):
        return
    row = find_row(item_starts, rows, item)
    start, length, chunk = tl.load(starts + row), tl.load(lengths + row), tl.load(chunk_keys)
    tokens, chunks = tl.load(starts + row + 1) - start, tl.cdiv(length, chunk)
    item -= tl.load(item_starts + row)
    first, first_key = item // chunks * QUERIES, item % chunks * chunk

    column, position = tl.arange(0, BLOCK)[None, :], length - tokens + (first + tl.arange(0, QUERIES)) // GROUP
    token, within, inside = _query_places(start, tokens, first, kv_head, GROUP, WIDTH, QUERIES, BLOCK)
    queries = tl.load(q + token * (HEADS * WIDTH) + within, mask=inside, other=0)
    if SHARED:
        token, places, exists = _query_places(start, tokens, first, kv_head, GROUP, SHARED, QUERIES, SHARED_BLOCK)
        shared_queries = tl.load(q_shared + token * shared_stride + places, mask=exists, other=0)

    end = tl.minimum(first_key + chunk, tl.minimum(length, length - tokens + (first + QUERIES - 1) // GROUP + 1))
    row_pages = pages + tl.load(page_starts + row)
    top = tl.full((QUERIES,), FLOOR, tl.float32)
    total, mixed = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, BLOCK), tl.float32)
    for base in range(first_key, end, KEYS):
        # What lies past the end may be an old state, so it is masked by not being loaded.
        key = base + tl.arange(0, KEYS)
        held = (key < end)[:, None] & (column < WIDTH)
        page = tl.load(row_pages + key // PAGE, mask=key < end, other=0).to(tl.int64)
        keys_at = kv + (page * page_stride + (kv_head * PAGE + key % PAGE) * (WIDTH + SHARED))[:, None]
        keys = widen(tl.load(keys_at + column, mask=held, other=0.0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if SHARED:
            rest = tl.arange(0, SHARED_BLOCK)[None, :]
            shared = tl.load(keys_at + WIDTH + rest, mask=(key < end)[:, None] & (rest < SHARED), other=0.0)
            scores = tl.dot(shared_queries, tl.trans(widen(shared, queries.dtype)), scores, input_precision="ieee")
        scores *= scale * LOG2_E
        seen = key[None, :] <= position[:, None]
        if SKIPS_FIRST_KEY:
            seen &= (key > 0)[None, :] | (position == 0)[:, None]
        scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = keys
        if not SHARED:
            values = widen(tl.load(keys_at + column + KV_HEADS * PAGE * WIDTH, mask=held, other=0.0), queries.dtype)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        total, top = total * fade + tl.sum(weights, 1), new_top

    total = tl.maximum(total, 1e-30)
    mixed = mixed / total[:, None] * v_scale
    # Read again, so that none of these is held in registers through the loop.
    item = tl.program_id(0) - tl.load(item_starts + row, volatile=True)
    start = tl.load(starts + row, volatile=True)
    tokens = tl.load(starts + row + 1, volatile=True) - start
    chunks = tl.cdiv(tl.load(lengths + row, volatile=True), tl.load(chunk_keys, volatile=True))
    token, within, inside = _query_places(
        start, tokens, item // chunks * QUERIES, kv_head, GROUP, WIDTH, QUERIES, BLOCK
    )
    if chunks == 1:
        store_gated(y + token * (HEADS * WIDTH), gate + token * gate_stride, within, mixed, inside, GATE_SPAN)
    else:
        part = ((tl.load(part_starts + row) + item) * KV_HEADS + kv_head) * QUERIES + tl.arange(0, QUERIES)
        tl.store(partials + part[:, None] * WIDTH + column, mixed, mask=inside)
        tl.store(log_totals + part, top + tl.log2(total))


@triton.jit(do_not_specialize=["rows", "queries"])
def merge_chunks(
    y: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    part_starts: tl.tensor, chunk_keys: tl.tensor, starts: tl.tensor, lengths: tl.tensor, rows: tl.tensor,
    queries: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, GATE_SPAN: tl.constexpr,
    CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, heads."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    token, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    if (tl.load(part_starts + rows) == 0) | (token >= tl.load(starts + rows)):
        return
    row = find_row(starts, rows, token)
    if tl.load(part_starts + row) == tl.load(part_starts + row + 1):
        return
    chunks = tl.cdiv(tl.load(lengths + row), tl.load(chunk_keys))
    query = (token - tl.load(starts + row)) * GROUP + head % GROUP
    first_part = tl.load(part_starts + row) + query // queries * chunks

    top, total, mixed = tl.full((), FLOOR, tl.float32), tl.full((), 0, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for base in range(0, chunks, CHUNKS):
        chunk = base + tl.arange(0, CHUNKS)
        part = ((first_part + chunk) * KV_HEADS + head // GROUP) * queries + query % queries
        logs = tl.load(log_totals + part, mask=chunk < chunks, other=-float("inf"))
        held = (chunk < chunks)[:, None] & (column < WIDTH)[None, :]
        values = tl.load(partials + part[:, None] * WIDTH + column[None, :], mask=held, other=0)
        new_top = tl.maximum(top, tl.max(logs))
        weights, fade = tl.exp2(logs - new_top), tl.exp2(top - new_top)
        mixed = mixed * fade + tl.sum(values * weights[:, None], 0)
        total, top = total * fade + tl.sum(weights), new_top
    y_at, gate_at = y + token.to(tl.int64) * HEADS * WIDTH, gate + token.to(tl.int64) * gate_stride
    store_gated(y_at, gate_at, head * WIDTH + column, mixed / total, column < WIDTH, GATE_SPAN)
