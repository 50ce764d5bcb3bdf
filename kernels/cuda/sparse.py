"""Indexed sparse attention: the Triton kernels, and their launches. `kernels/reference/sparse.py` says what they mean.

No grid or buffer depends on a context's length. The indexer streams its scores through a buffer of fixed size,
which it cuts back to the best whenever it is full.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2 as padded

from warmstate.kernels.cuda import tiles
from warmstate.kernels.cuda.attention import FLOOR, LOG2_E, Call, store_gated
from warmstate.kernels.cuda.common import Launch, dot_size, find_row, fp8_bits, widen
from warmstate.kernels.cuda.norms import inverse_rms
from warmstate.kernels.interface import Batch
from warmstate.kernels.params import OPEN_GROUP_ROOM, Groups, Norm, Rotary

ROOM = tl.constexpr(OPEN_GROUP_ROOM)
CANDIDATES = 4096  # scores that one program ranks at once, unless a query picks more than half as many
PICKING_PROGRAMS = 1024  # in one launch. Each has a buffer of candidates
MOST_SHARES = 16  # of one token's groups
FEWEST_SPLIT_KEYS = 128  # that are worth a program


def store_index(
    launch: Launch, qk: Tensor, norms: tuple[Norm, Norm], rotary: Rotary | None, groups: Groups, keys: Tensor,
    open_groups: Tensor, batch: Batch, advances: bool,
) -> Tensor:  # fmt: skip
    """The rows' own slots are written by a second kernel, once nothing reads them."""
    _, entries, width = keys.shape
    heads = qk.shape[1] // width - 1
    q = qk.new_empty(len(qk), heads * width)
    rows = batch.query_starts, batch.slots, batch.has_initial_state, batch.positions, batch.rotary_positions
    pooling = qk, open_groups, open_groups.stride(0), *rows, groups.first
    shape = {"HEADS": heads, "WIDTH": width, "SIZE": groups.size, "BLOCK": padded(width)}
    launch(
        pool_and_store,
        (len(qk), heads + 1),
        *(*pooling, q, norms[0].weight, *norms[1], *(rotary or (qk, qk, 1.0))),
        *(keys, keys.stride(0), batch.kv_places, batch.snapshot_slots, int(advances), batch.num_rows),
        PAIRS=len(rotary.frequencies) if rotary else 0,
        ENTRIES=entries,
        **shape,
    )
    if advances:
        keep = partial(launch, keep_open_groups, (batch.num_rows,), *pooling, batch.kept_lengths, **shape)
        keep()
        batch.log_instead(keep)
    return q


def pick(launch: Launch, q: Tensor, groups: Groups, keys: Tensor, batch: Batch) -> Tensor:
    """If tokens are few, several programs each find the best of a share of a token's groups."""
    (_, entries, width), top_k = keys.shape, groups.top_k
    heads, capacity, wave = q.shape[1] // width, max(CANDIDATES, 2 * padded(top_k)), min(len(q), PICKING_PROGRAMS)
    shares = min(capacity // top_k, PICKING_PROGRAMS // wave, MOST_SHARES)
    picks, candidates = batch.slots.new_empty(len(q), top_k), batch.slots.new_empty(wave * shares, 2, capacity)
    for first_token in range(0, len(q), wave):
        tokens = min(wave, len(q) - first_token)
        common = candidates, first_token, shares, batch.query_starts, batch.positions, batch.num_rows, *groups
        launch(
            find_candidates,
            (tokens, shares),
            *(*common, q, keys, keys.stride(0), batch.page_starts, batch.pages),
            HEADS=heads,
            WIDTH=width,
            ENTRIES=entries,
            QUERIES=dot_size(heads),
            KEYS=32 if q.dtype == torch.float32 else 64,
            BLOCK=dot_size(width),
            CAPACITY=capacity,
            num_warps=8,
            num_stages=2,
        )
        launch(pick_candidates, (tokens,), *common, picks, CAPACITY=capacity, num_warps=8)
    return picks


def attend(launch: Launch, call: Call, picks: Tensor, groups: Groups, longest_done: int) -> None:
    """Writes the results of the rows whose context is longer than `longest_done`."""
    y, q, gate, kv, scale, v_scale, batch, _ = call
    _, _, kv_heads, page, width = kv.shape
    heads, tile = q.shape[1] // width, tiles.FLOAT32_ATTENTION if q.dtype == torch.float32 else tiles.PICKED_KEYS
    splits = max(1, min(tile.busy_programs // (len(q) * kv_heads), groups.size * groups.top_k // FEWEST_SPLIT_KEYS))
    parts = len(q) * heads * splits if splits > 1 else 1
    results = y, *(q.new_empty(parts * size, dtype=torch.float32) for size in (width, 1))
    rows = batch.query_starts, batch.context_lengths, batch.num_rows, longest_done, splits
    common = *results, *((q, 0) if gate is None else (gate, gate.stride(0))), *rows
    shape = {"HEADS": heads, "WIDTH": width, "GATE_SPAN": int(gate is not None), "BLOCK": dot_size(width)}
    launch(
        attend_to_picks,
        (len(q), kv_heads, splits),
        *(*common, q, kv, kv.stride(0), batch.page_starts, batch.pages, batch.positions, picks, *groups[1:]),
        *(scale, v_scale),
        **shape,
        KV_HEADS=kv_heads,
        PAGE=page,
        SIZE=groups.size,
        QUERIES=max(tile.queries, padded(heads // kv_heads)),
        KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        launch(merge_splits, (len(q), heads), *common, **shape)


@triton.jit
def _place_in_group(position: tl.tensor, first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A token before the first group has -1."""
    return tl.where(position < first, -1, (position - first) % SIZE)


@triton.jit
def _group_sum(
    k: tl.tensor, slot: tl.tensor, column: tl.tensor, wanted: tl.tensor, place: tl.tensor, done: tl.tensor,
    warm: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sums a group's keys up to the one at `k`, which has `done` tokens of its row before it."""
    places = tl.where(wanted, place, -1)
    total = tl.load(slot + column, mask=places * warm > done, other=0)
    for back in tl.static_range(SIZE - 1, -1, -1):
        is_member = tl.minimum(places, done) >= back
        total += tl.load(k - back * STRIDE + column, mask=is_member, other=0).to(tl.float32)
    return total


@triton.jit
def _group_shifts(
    positions: tl.tensor, rotary_positions: tl.tensor, token: tl.tensor, saved: tl.tensor, axis: tl.tensor,
    place: tl.tensor, done: tl.tensor, warm: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Gives the RoPE shifts of the first token of this one's group."""
    places = tl.where(axis < 3, place, -1)
    is_fresh = (places >= 0) & (places <= done)
    fresh = tl.load(rotary_positions + 3 * (token - place) + axis, mask=is_fresh, other=0)
    fresh -= tl.load(positions + token) - place
    return tl.where(is_fresh, fresh.to(tl.float32), tl.load(saved + axis, mask=axis < ROOM * warm, other=0))


@triton.jit
def _save_open_group(
    to: tl.tensor, qk: tl.tensor, slot: tl.tensor, positions: tl.tensor, rotary_positions: tl.tensor,
    token: tl.tensor, done: tl.tensor, warm: tl.tensor, first: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column, axis = tl.arange(0, BLOCK), tl.arange(0, ROOM)
    place = _place_in_group(tl.load(positions + token), first, SIZE)
    k, is_open = qk + (token * (HEADS + 1) + HEADS) * WIDTH, column < tl.where(place < SIZE - 1, WIDTH, 0)
    total = _group_sum(k, slot, column, is_open, place, done, warm, (HEADS + 1) * WIDTH, SIZE)
    shifts = _group_shifts(positions, rotary_positions, token, slot + WIDTH, axis, place, done, warm)
    tl.debug_barrier()  # every thread has read the old state
    tl.store(to + column, total, mask=column < WIDTH)
    tl.store(to + WIDTH + axis, shifts)


@triton.jit(do_not_specialize=["first", "advances", "rows"])
def pool_and_store(
    qk: tl.tensor, open_groups: tl.tensor, slot_stride: tl.tensor, starts: tl.tensor, slots: tl.tensor,
    has_initial_state: tl.tensor, positions: tl.tensor, rotary_positions: tl.tensor, first: tl.tensor, q: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor, frequencies: tl.tensor, axes: tl.tensor, scale: tl.tensor,
    keys: tl.tensor, page_stride: tl.tensor, places: tl.tensor, snapshot_slots: tl.tensor, advances: tl.tensor,
    rows: tl.tensor, PAIRS: tl.constexpr, ENTRIES: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, then the heads of q and the one of k. A query is treated as a group of one."""
    token, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    if token >= tl.load(starts + rows):
        return
    row, position, place = find_row(starts, rows, token), tl.load(positions + token), tl.full((), 0, tl.int32)
    done, warm = (token - tl.load(starts + row)).to(tl.int32), tl.load(has_initial_state + row)
    slot = open_groups + tl.load(slots + row).to(tl.int64) * slot_stride
    if head == HEADS:
        place, snapshot = _place_in_group(position, first, SIZE), tl.load(snapshot_slots + token).to(tl.int64)
        if (snapshot >= 0) & (advances != 0):
            to = open_groups + snapshot * slot_stride
            _save_open_group(
                to, qk, slot, positions, rotary_positions, token, done, warm, first, HEADS, WIDTH, SIZE, BLOCK
            )
    if (head == HEADS) & (place != SIZE - 1):
        return

    inside, source = column < WIDTH, qk + (token * (HEADS + 1) + head) * WIDTH
    weight = q_norm if head < HEADS else k_norm
    x = _group_sum(source, slot, column, inside, place, done, warm, (HEADS + 1) * WIDTH, SIZE)
    factor = inverse_rms(x / (place + 1), WIDTH, eps) / (place + 1)
    x *= factor * tl.load(weight + column, mask=inside, other=0)
    if PAIRS > 0:
        turns, mate, axis = column < 2 * PAIRS, (column + PAIRS) % (2 * PAIRS), tl.load(axes + column % PAIRS)
        other = _group_sum(source, slot, mate, turns, place, done, warm, (HEADS + 1) * WIDTH, SIZE)
        other *= factor * tl.load(weight + mate, mask=turns, other=0)
        shifts = _group_shifts(positions, rotary_positions, token, slot + WIDTH, axis, place, done, warm)
        angle = (position - place + shifts) * tl.load(frequencies + column % PAIRS)
        turned = x * tl.cos(angle) + tl.where(column < PAIRS, -other, other) * tl.sin(angle)
        x = tl.where(turns, turned * scale, x)
    if head < HEADS:
        tl.store(q + (token * HEADS + head) * WIDTH + column, x, mask=inside)
    else:
        entry = tl.load(places + token).to(tl.int64) // SIZE
        at = keys + entry // ENTRIES * page_stride + entry % ENTRIES * WIDTH + column
        tl.store(at, fp8_bits(x) if keys.dtype.element_ty == tl.uint8 else x, mask=inside)


@triton.jit(do_not_specialize=["first"])
def keep_open_groups(
    qk: tl.tensor, open_groups: tl.tensor, slot_stride: tl.tensor, starts: tl.tensor, slots: tl.tensor,
    has_initial_state: tl.tensor, positions: tl.tensor, rotary_positions: tl.tensor, first: tl.tensor,
    kept_lengths: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows."""
    row = tl.program_id(0)
    start, done = tl.load(starts + row).to(tl.int64), tl.load(kept_lengths + row) - 1
    if (done >= 0) & (start < tl.load(starts + row + 1)):
        slot, warm = open_groups + tl.load(slots + row).to(tl.int64) * slot_stride, tl.load(has_initial_state + row)
        _save_open_group(
            slot, qk, slot, positions, rotary_positions, start + done, done, warm, first, HEADS, WIDTH, SIZE, BLOCK
        )


@triton.jit
def _highest(scores: tl.tensor, top_k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Marks the highest scores, and numbers them in order. Of equal scores, it takes the first.

    They are the bits of floats that are not negative, and so in the order of their values. -1 is no score.
    """
    threshold = tl.full((), 0, tl.int32)
    for bit in range(31):
        higher = threshold | (0x40000000 >> bit)
        threshold = tl.where(tl.sum((scores >= higher).to(tl.int32)) >= top_k, higher, threshold)
    is_above, is_tied = scores > threshold, scores == threshold
    is_taken = is_above | (is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= top_k - tl.sum(is_above.to(tl.int32))))
    return is_taken, tl.cumsum(is_taken.to(tl.int32), 0) - 1


@triton.jit(do_not_specialize=["first_token", "shares", "rows", "size", "top_k", "first"])
def find_candidates(
    candidates: tl.tensor, first_token: tl.tensor, shares: tl.tensor, starts: tl.tensor, positions: tl.tensor,
    rows: tl.tensor, size: tl.tensor, top_k: tl.tensor, first: tl.tensor, q: tl.tensor, keys: tl.tensor,
    page_stride: tl.tensor, page_starts: tl.tensor, pages: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, CAPACITY: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, shares of their groups. A program's buffer has scores and then their groups, the best first."""
    token, share = first_token + tl.program_id(0), tl.program_id(1)
    whole = (tl.load(positions + token) + 1 - first) // size
    if (token >= tl.load(starts + rows)) | (whole <= top_k):
        return
    buffer = candidates + (tl.program_id(0) * shares + share) * (2 * CAPACITY)
    row_pages = pages + tl.load(page_starts + find_row(starts, rows, token))
    head, column = tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    query_at = q + (token.to(tl.int64) * HEADS + head) * WIDTH + column
    queries = tl.load(query_at, mask=(head < HEADS) & (column < WIDTH), other=0)

    held, span = tl.full((), 0, tl.int32), tl.cdiv(whole, shares)
    last = tl.minimum(whole, (share + 1) * span)
    for start in range(share * span, last, CAPACITY - top_k):
        end = tl.minimum(last, start + CAPACITY - top_k)
        for base in range(start, end, KEYS):
            group = base + tl.arange(0, KEYS)
            page = tl.load(row_pages + (group + first) // ENTRIES, mask=group < end, other=0).to(tl.int64)
            keys_at = keys + (page * page_stride + (group + first) % ENTRIES * WIDTH)[:, None] + column
            own = widen(tl.load(keys_at, mask=(group < end)[:, None] & (column < WIDTH), other=0.0), queries.dtype)
            products = tl.dot(queries, tl.trans(own), input_precision="ieee")
            sums = tl.sum(tl.where(products > 0, products, 0.0), 0)
            tl.store(buffer + held + group - start, sums.to(tl.int32, bitcast=True), mask=group < end)
            tl.store(buffer + CAPACITY + held + group - start, group, mask=group < end)
        tl.debug_barrier()
        at = tl.arange(0, CAPACITY)
        scores, groups = tl.load(buffer + at, mask=at < held + end - start, other=-1), tl.load(buffer + CAPACITY + at)
        is_taken, place = _highest(scores, top_k)
        tl.debug_barrier()
        tl.store(buffer + place, scores, mask=is_taken)
        tl.store(buffer + CAPACITY + place, groups, mask=is_taken)
        held = tl.minimum(top_k, held + end - start)


@triton.jit(do_not_specialize=["first_token", "shares", "rows", "size", "top_k", "first"])
def pick_candidates(
    candidates: tl.tensor, first_token: tl.tensor, shares: tl.tensor, starts: tl.tensor, positions: tl.tensor,
    rows: tl.tensor, size: tl.tensor, top_k: tl.tensor, first: tl.tensor, picks: tl.tensor, CAPACITY: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    token, at = first_token + tl.program_id(0), tl.arange(0, CAPACITY)
    if token >= tl.load(starts + rows):
        return
    whole, own_picks = (tl.load(positions + token) + 1 - first) // size, picks + token.to(tl.int64) * top_k
    if whole <= top_k:
        tl.store(own_picks + at, tl.where(at < whole, at, -1), mask=at < top_k)
    else:
        share, rank, span = at // top_k, at % top_k, tl.cdiv(whole, shares)
        is_held = (rank < span) & (share * span + rank < whole)
        buffers = candidates + (tl.program_id(0) * shares + share) * (2 * CAPACITY) + rank
        is_taken, place = _highest(tl.load(buffers, mask=is_held, other=-1), top_k)
        tl.store(own_picks + place, tl.load(buffers + CAPACITY, mask=is_taken), mask=is_taken)


@triton.jit(do_not_specialize=["rows", "longest_done", "splits", "top_k", "first"])
def attend_to_picks(
    y: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    starts: tl.tensor, lengths: tl.tensor, rows: tl.tensor, longest_done: tl.tensor, splits: tl.tensor, q: tl.tensor,
    kv: tl.tensor, page_stride: tl.tensor, page_starts: tl.tensor, pages: tl.tensor, positions: tl.tensor,
    picks: tl.tensor, top_k: tl.tensor, first: tl.tensor, scale: tl.tensor, v_scale: tl.tensor, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, GATE_SPAN: tl.constexpr, BLOCK: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, KV heads, splits. A token's keys are numbered as if they lay end to end."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    token, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    row = find_row(starts, rows, token)
    if (token >= tl.load(starts + rows)) | (tl.load(lengths + row) <= longest_done):
        return
    head, column = kv_head * GROUP + tl.arange(0, QUERIES), tl.arange(0, BLOCK)[None, :]
    is_head = head < (kv_head + 1) * GROUP
    within, inside = head[:, None] * WIDTH + column, is_head[:, None] & (column < WIDTH)
    queries = tl.load(q + token * (HEADS * WIDTH) + within, mask=inside, other=0)

    position, row_pages = tl.load(positions + token), pages + tl.load(page_starts + row)
    first = tl.minimum(first, position)  # a skipped first key is seen by its own query
    picked = tl.minimum(top_k, (position + 1 - first) // SIZE) * SIZE
    count = picked + (position + 1 - first) % SIZE
    span = tl.cdiv(count, splits * KEYS) * KEYS
    end = tl.minimum(count, (split + 1) * span)
    top = tl.full((QUERIES,), FLOOR, tl.float32)
    total, mixed = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, BLOCK), tl.float32)
    for base in range(split * span, end, KEYS):
        number = base + tl.arange(0, KEYS)
        group = tl.maximum(tl.load(picks + token * top_k + number // SIZE, mask=number < picked, other=0), 0)
        key = tl.where(number < picked, first + group * SIZE + number % SIZE, position + 1 - count + number)
        held = (number < end)[:, None] & (column < WIDTH)
        page = tl.load(row_pages + key // PAGE, mask=number < end, other=0).to(tl.int64)
        keys_at = kv + (page * page_stride + (kv_head * PAGE + key % PAGE) * WIDTH)[:, None] + column
        keys = widen(tl.load(keys_at, mask=held, other=0.0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
        scores = tl.where((number < end)[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = widen(tl.load(keys_at + KV_HEADS * PAGE * WIDTH, mask=held, other=0.0), queries.dtype)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        total, top = total * fade + tl.sum(weights, 1), new_top

    total = tl.maximum(total, 1e-30)
    mixed = mixed / total[:, None] * v_scale
    if splits == 1:
        store_gated(y + token * (HEADS * WIDTH), gate + token * gate_stride, within, mixed, inside, GATE_SPAN)
    else:
        part = (token * HEADS + head) * splits + split
        tl.store(partials + part[:, None] * WIDTH + column, mixed, mask=inside)
        tl.store(log_totals + part, top + tl.log2(total), mask=is_head)


@triton.jit(do_not_specialize=["rows", "longest_done", "splits"])
def merge_splits(
    y: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    starts: tl.tensor, lengths: tl.tensor, rows: tl.tensor, longest_done: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, GATE_SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, heads."""
    token, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    if (token >= tl.load(starts + rows)) | (tl.load(lengths + find_row(starts, rows, token)) <= longest_done):
        return
    top, total, mixed = tl.full((), FLOOR, tl.float32), tl.full((), 0, tl.float32), tl.zeros((BLOCK,), tl.float32)
    first_part = (token * HEADS + head) * splits
    for part in tl.range(first_part, first_part + splits, num_stages=4):
        log_total = tl.load(log_totals + part)
        new_top = tl.maximum(top, log_total)
        weight, fade = tl.exp2(log_total - new_top), tl.exp2(top - new_top)
        mixed = mixed * fade + weight * tl.load(partials + part * WIDTH + column, mask=column < WIDTH, other=0)
        total, top = total * fade + weight, new_top
    y_at, gate_at = y + token * (HEADS * WIDTH), gate + token * gate_stride
    store_gated(y_at, gate_at, head * WIDTH + column, mixed / total, column < WIDTH, GATE_SPAN)
