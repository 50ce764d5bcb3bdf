"""Attention over a sliding window, whose past lies in a slot's ring. reference/windows.py describes the layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.kernels.cuda.attention import FLOOR, LOG2_E, head_shape
from warmstate.kernels.cuda.common import Launch, find_row, first_tile
from warmstate.kernels.interface import Batch

FEW_QUERIES, MANY_QUERIES = 16, 64  # in a tile: for decodes, and for longer rows
ENTRIES = 16  # of a ring, for one program
TOKENS_AT_ONCE = tl.constexpr(256)  # that are searched for snapshots


def attend(
    launch: Launch, q: Tensor, gate: Tensor | None, scale: float, fresh: Tensor, rings: Tensor, batch: Batch
) -> Tensor:
    _, _, kv_heads, window, width = rings.shape
    y, heads = torch.empty_like(q), q.shape[1] // width
    group, is_wide = heads // kv_heads, width * q.itemsize > 256
    queries = max(FEW_QUERIES if batch.max_query_length == 1 else MANY_QUERIES, triton.next_power_of_2(group))
    launch(
        attend_window,
        (len(q) // (queries // group) + batch.num_rows, kv_heads),
        *(y, q, *((q, 0) if gate is None else (gate, gate.stride(0))), scale, *_rows(fresh, rings, batch)),
        batch.num_rows,
        **head_shape(heads, fresh),
        WINDOW=window,
        GATE_SPAN=0 if gate is None else q.shape[1] // gate.shape[1],
        QUERIES=queries,
        KEYS=16 if is_wide else 32,
        num_warps=8,
        num_stages=1 if is_wide else 2,
    )
    return y


def advance(launch: Launch, fresh: Tensor, rings: Tensor, batch: Batch) -> None:
    _, _, kv_heads, window, _ = rings.shape
    grid = batch.num_rows, 2 * kv_heads, triton.cdiv(window, ENTRIES)
    arguments = *_rows(fresh, rings, batch), batch.kept_lengths, batch.snapshot_slots
    launch(advance_windows, grid, *arguments, **head_shape(2 * kv_heads, fresh), WINDOW=window, ENTRIES=ENTRIES)


def _rows(fresh: Tensor, rings: Tensor, batch: Batch) -> tuple[Tensor | int, ...]:
    rows = batch.query_starts, batch.context_lengths, batch.slots, batch.has_initial_state
    return fresh, rings, rings.stride(0), *rows


@triton.jit
def _history(
    fresh: tl.tensor, ring: tl.tensor, head: tl.tensor, position: tl.tensor, wanted: tl.tensor, start: tl.tensor,
    past: tl.tensor, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads one head of a row's keys or values at the `wanted` positions, and zeros at the others."""
    column, token = tl.arange(0, BLOCK)[None, :], (start + position - past).to(tl.int64)
    in_fresh = fresh + ((token // PAGE * 2 * KV_HEADS + head) * PAGE + token % PAGE) * WIDTH
    at = tl.where(position < past, ring + (head * WINDOW + position % WINDOW) * WIDTH, in_fresh)
    return tl.load(at[:, None] + column, mask=wanted[:, None] & (column < WIDTH), other=0)


@triton.jit(do_not_specialize=["rows"])
def attend_window(
    y: tl.tensor, q: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, scale: tl.tensor, fresh: tl.tensor,
    rings: tl.tensor, slot_stride: tl.tensor, starts: tl.tensor, lengths: tl.tensor, slots: tl.tensor,
    has_initial_state: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr, GATE_SPAN: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tiles of tokens, KV heads."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = QUERIES // GROUP
    row, kv_head = find_row(starts, rows, tl.program_id(0), TOKENS), tl.program_id(1)
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    first = start + (tl.program_id(0) - (first_tile(start, row, TOKENS) if TOKENS > 1 else start)) * TOKENS
    if first >= end:
        return
    past, last = tl.load(lengths + row) - (end - start), tl.minimum(first + TOKENS, end) - 1
    ring = rings + tl.load(slots + row).to(tl.int64) * slot_stride
    query, column = tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    token, within = first + query // GROUP, (kv_head * GROUP + query % GROUP) * WIDTH + column
    at, inside = token.to(tl.int64) * (HEADS * WIDTH) + within, (token <= last) & (column < WIDTH)
    queries = tl.load(q + at, mask=inside, other=0)

    oldest = tl.maximum(past + first - start + 1 - WINDOW, tl.where(tl.load(has_initial_state + row) != 0, 0, past))
    newest, top = past + last - start, tl.full((QUERIES,), FLOOR, tl.float32)
    total, mixed = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, BLOCK), tl.float32)
    for base in range(oldest, newest + 1, KEYS):
        key = base + tl.arange(0, KEYS)
        held = key <= newest
        keys = _history(fresh, ring, kv_head, key, held, start, past, KV_HEADS, WIDTH, PAGE, WINDOW, BLOCK)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
        age = past + token - start - key[None, :]
        scores = tl.where((age >= 0) & (age < WINDOW), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = _history(fresh, ring, KV_HEADS + kv_head, key, held, start, past, KV_HEADS, WIDTH, PAGE, WINDOW, BLOCK)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        total, top = total * fade + tl.sum(weights, 1), new_top

    mixed /= tl.maximum(total, 1e-30)[:, None]
    if GATE_SPAN:
        gates = tl.load(gate + token.to(tl.int64) * gate_stride + within // GATE_SPAN, mask=inside, other=0)
        mixed *= tl.sigmoid(gates.to(tl.float32))
    tl.store(y + at, mixed, mask=inside)


@triton.jit
def _write_entries(
    to: tl.tensor, fresh: tl.tensor, ring: tl.tensor, start: tl.tensor, past: tl.tensor, count: tl.tensor,
    oldest_held: tl.tensor, oldest_written: tl.tensor, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    PAGE: tl.constexpr, WINDOW: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes this program's entries of a ring, as they are after `count` of the row's tokens."""
    head, column = tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    entry, newest = tl.program_id(2) * ENTRIES + tl.arange(0, ENTRIES), past + count - 1
    position = newest - (newest + WINDOW - entry) % WINDOW
    written = (entry < WINDOW) & (position >= oldest_written)
    # Positions are given a window later, so that none is negative.
    values = _history(
        fresh, ring, head, position + WINDOW, written & (position >= oldest_held), start, past + WINDOW,
        KV_HEADS, WIDTH, PAGE, WINDOW, BLOCK,
    )  # fmt: skip
    tl.store(to + ((head * WINDOW + entry) * WIDTH)[:, None] + column, values, mask=written[:, None] & (column < WIDTH))


@triton.jit
def advance_windows(
    fresh: tl.tensor, rings: tl.tensor, slot_stride: tl.tensor, starts: tl.tensor, lengths: tl.tensor, slots: tl.tensor,
    has_initial_state: tl.tensor, kept_lengths: tl.tensor, snapshot_slots: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows, the heads of k and v, runs of a ring's entries. Snapshots come before the row's own ring."""
    row = tl.program_id(0)
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    if start == end:
        return
    past, is_warm = tl.load(lengths + row) - (end - start), tl.load(has_initial_state + row) != 0
    ring = rings + tl.load(slots + row).to(tl.int64) * slot_stride
    oldest_held = tl.where(is_warm, past - WINDOW, past)
    for base in range(start, end, TOKENS_AT_ONCE):
        token = base + tl.arange(0, TOKENS_AT_ONCE)
        is_saved = tl.load(snapshot_slots + token, mask=token < end, other=-1) >= 0
        saved = base - 1
        for _ in range(tl.sum(is_saved.to(tl.int32))):
            saved = tl.min(tl.where(is_saved & (token > saved), token, end))
            to = rings + tl.load(snapshot_slots + saved).to(tl.int64) * slot_stride
            _write_entries(
                to, fresh, ring, start, past, saved + 1 - start, oldest_held, past - WINDOW,
                KV_HEADS, WIDTH, PAGE, WINDOW, ENTRIES, BLOCK,
            )  # fmt: skip
    kept = tl.load(kept_lengths + row)
    tl.debug_barrier()  # several threads may have read each entry
    if kept > 0:
        _write_entries(
            ring, fresh, ring, start, past, kept, oldest_held, tl.where(is_warm, past, past - WINDOW),
            KV_HEADS, WIDTH, PAGE, WINDOW, ENTRIES, BLOCK,
        )  # fmt: skip
