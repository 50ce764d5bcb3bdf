"""The recurrence of long rows, a chunk of tokens at a time, in place on slots.

No library's kernel can take a snapshot, or find its rows in a graph without copying every row's state.

Within a chunk that starts from S, with g the sum of the log decays so far and u what each token writes:

    u = solved (v - exp(g) k S)                    for the delta rule. Mamba-2's u is v
    y = exp(g) q S + scores u
    S after token p = exp(g[p]) S + sum over j <= p of exp(g[p] - g[j]) k[j] u[j]

`solved` and `scores` do not depend on S, so `prepare` makes them for all chunks at once. q and k go into products
as they are stored, and their factors are applied to the results: inverse lengths, or Mamba-2's dt.

KDA has a g for each key channel, so its decays go into the products with q and k. No exponent is ever above zero.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.kernels.cuda.common import ROWS_AT_ONCE, Launch, find_row, first_tile, or_unread
from warmstate.kernels.cuda.linear_state import channel_log_decay, rule_shape, step_size
from warmstate.kernels.interface import Batch
from warmstate.kernels.params import Recurrence, RecurrenceDims

LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(1 << LEVELS.value)  # a row with fewer tokens is left alone
FACTORS = tl.constexpr(3)  # for each token and head: g, q's factor and k's
FORGOTTEN = tl.constexpr(-20.0)  # a lower log decay leaves no less in float32, and would cost g its precision


def run(
    launch: Launch,
    y: Tensor,
    qkv: Tensor,
    decaying: Sequence[object],
    rule: Recurrence,
    state: Tensor,
    batch: Batch,
    dims: RecurrenceDims,
) -> None:
    """Writes the results of the long rows. The grids depend only on the batch's size, so a graph can hold them."""
    tokens, heads, rows, size = len(qkv), dims.value_heads, batch.num_rows, CHUNK.value
    scores = qkv.new_empty(tokens, heads, size)
    solved = qkv.new_empty(tokens, heads, 2, size) if dims.delta_rule else scores
    factors = qkv.new_empty(tokens, heads, FACTORS.value, dtype=torch.float32)
    channel_g = factors.new_empty(tokens, heads, dims.key_dim) if dims.channel_decay else None
    faded = qkv.new_empty(tokens, heads, 3, dims.key_dim) if dims.channel_decay else None
    inputs = scores, solved, factors, channel_g, faded, qkv, qkv.stride(0)
    launch(
        prepare,
        (rows + tokens // size, heads),
        *(*inputs, *decaying, batch.query_starts, rows),
        **rule_shape(dims) | {"KEYS": 16 if dims.channel_decay else 32},
    )
    launch(
        scan,
        (triton.cdiv(dims.value_dim, 32), heads, min(rows, tokens // size)),
        *(y, *inputs, or_unread(rule.skip, rule.decay), state, state.stride(0)),
        *(batch.query_starts, batch.slots, batch.has_initial_state, batch.snapshot_slots, rows),
        **rule_shape(dims),
        VALUE_DIM=dims.value_dim,
        COLUMNS=32,
        num_warps=8,
        num_stages=2,
    )


@triton.jit
def _fine_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiplies float32 of moderate size to 20 bits, as two halves each. TF32's would not fit in registers."""
    a_high, b_high = a.to(tl.float16), b.to(tl.float16)
    total = tl.dot((a - a_high.to(tl.float32)).to(tl.float16), b_high)
    total = tl.dot(a_high, b_high, total)
    return tl.dot(a_high, (b - b_high.to(tl.float32)).to(tl.float16), total)


@triton.jit
def _unit_lower_inverse(below: tl.tensor) -> tl.tensor:
    """Inverts I + `below`, by joining the inverses of ever larger blocks. A power series would cancel badly."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -below, 0.0))
    for level in range(1, LEVELS):
        inverse -= _fine_dot(_fine_dot(inverse, tl.where((i ^ j) >> level == 1, below, 0.0)), inverse)
    return inverse


@triton.jit
def _add_faded_products(
    products: tl.tensor, overlaps: tl.tensor, q: tl.tensor, k: tl.tensor, g: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Adds the sums over channels of q[i] k[j] exp(g[i] - g[j]) for j <= i, and the like of k[i] k[j] for j < i.

    exp(-g[j]) may overflow. So each block is halved, and the decay from its first half to its second is split there.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    products += tl.where(i == j, tl.dot(q, tl.trans(k), input_precision="ieee"), 0)
    for level in range(LEVELS):
        middle = tl.broadcast_to((i >> (level + 1) << (level + 1)) + (1 << level) - 1, g.shape)
        fades = tl.exp(-tl.abs(g - tl.gather(g, middle, 0)))
        faded_q, faded_k, is_across = (q * fades).to(q.dtype), k * fades, ((i ^ j) >> level == 1) & (i > j)
        products += tl.where(is_across, tl.dot(faded_q, tl.trans(faded_k.to(k.dtype)), input_precision="ieee"), 0)
        overlaps += tl.where(is_across, _fine_dot(faded_k, tl.trans(faded_k)), 0)
    return products, overlaps


@triton.jit(do_not_specialize=["rows", "channels_stride"])
def prepare(
    scores: tl.tensor, solved: tl.tensor, factors: tl.tensor, channel_g: tl.tensor, faded: tl.tensor, qkv: tl.tensor,
    stride: tl.tensor, gates: tl.tensor, gates_stride: tl.tensor, channels: tl.tensor, channels_stride: tl.tensor,
    decay: tl.tensor, beta_scale: tl.tensor, min_dt: tl.tensor, max_dt: tl.tensor, floor: tl.tensor, starts: tl.tensor,
    rows: tl.tensor, DELTA_RULE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: chunks, heads. `scores` is [tokens, heads, CHUNK], and `solved` is [tokens, heads, 2, CHUNK].

    Its second half is what rounding has left of the first. In a run of like keys, those errors would all add up.
    KDA's g goes to `channel_g` [tokens, heads, KEY_DIM], and that among its `factors` is zero.
    Its `faded` [tokens, heads, 3, KEY_DIM] has exp(g) q, exp(g) k, and k as it has decayed by the chunk's end.
    """
    row, head = find_row(starts, rows, tl.program_id(0), CHUNK), tl.program_id(1)
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    first = start + (tl.program_id(0) - first_tile(start, row, CHUNK)) * CHUNK
    if (end - start < CHUNK) | (first >= end):
        return
    place = tl.arange(0, CHUNK)
    token, is_token = first.to(tl.int64) + place, first + place < end
    products, overlaps = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    q_squares, k_squares = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for base in range(0, KEY_DIM, KEYS):
        key = base + tl.arange(0, KEYS)[None, :]
        q_at = qkv + token[:, None] * stride + head // (HEADS // KEY_HEADS) * KEY_DIM + key
        q = tl.load(q_at, mask=is_token[:, None] & (key < KEY_DIM), other=0)
        k = tl.load(q_at + KEY_HEADS * KEY_DIM, mask=is_token[:, None] & (key < KEY_DIM), other=0)
        if channels is None:
            products = tl.dot(q, tl.trans(k), products, input_precision="ieee")
            if DELTA_RULE:
                overlaps = tl.dot(k, tl.trans(k), overlaps, input_precision="ieee")
        else:
            channel, inside = head * KEY_DIM + key, is_token[:, None] & (key < KEY_DIM)
            gate = tl.load(channels + token[:, None] * channels_stride + channel, mask=inside, other=0)
            log_decay = channel_log_decay(gate, decay + channel, HEADS * KEY_DIM, floor, key < KEY_DIM)
            sums = tl.cumsum(tl.where(inside, tl.maximum(log_decay, FORGOTTEN, tl.PropagateNan.ALL), 0), 0)
            tl.store(channel_g + token[:, None] * (HEADS * KEY_DIM) + channel, sums, mask=inside)
            faded_at = faded + (token[:, None] * HEADS + head) * (3 * KEY_DIM) + key
            whole = tl.sum(tl.where(place[:, None] == CHUNK - 1, sums, 0), 0)[None, :]
            tl.store(faded_at, q * tl.exp(sums), mask=inside)
            tl.store(faded_at + KEY_DIM, k * tl.exp(sums), mask=inside)
            tl.store(faded_at + 2 * KEY_DIM, k * tl.exp(whole - sums), mask=inside)
            products, overlaps = _add_faded_products(products, overlaps, q, k, sums)
        if DELTA_RULE:
            q_squares += tl.sum(q.to(tl.float32) * q.to(tl.float32), 1)
            k_squares += tl.sum(k.to(tl.float32) * k.to(tl.float32), 1)
    gate_at = gates + token * gates_stride + head
    if channels is None:
        dt = tl.load(gate_at + HEADS if DELTA_RULE else gate_at, mask=is_token, other=0)
        dt = step_size(dt, tl.load(decay + HEADS + head), min_dt, max_dt)
        g = tl.cumsum(tl.where(is_token, tl.load(decay + head) * dt, 0), 0)
    else:
        g = tl.zeros((CHUNK,), tl.float32)
    if DELTA_RULE:
        q_factor = tl.rsqrt((q_squares + 1e-6) * KEY_DIM)
        k_factor = tl.rsqrt(k_squares + 1e-6)
    else:
        q_factor, k_factor = tl.full((CHUNK,), 1, tl.float32), dt
    own = token * HEADS + head
    tl.store(factors + own * FACTORS, g, mask=is_token)
    tl.store(factors + own * FACTORS + 1, q_factor, mask=is_token)
    tl.store(factors + own * FACTORS + 2, k_factor, mask=is_token)

    square = own[:, None] * CHUNK + place[None, :]
    fades = tl.exp(tl.where(place[:, None] >= place[None, :], g[:, None] - g[None, :], -float("inf")))
    fades *= k_factor[None, :]
    tl.store(scores + square, products * q_factor[:, None] * fades, mask=is_token[:, None])
    if DELTA_RULE:
        beta = beta_scale * tl.sigmoid(tl.load(gate_at, mask=is_token, other=0).to(tl.float32))
        overlaps *= (beta * k_factor)[:, None] * fades
        inverse = _unit_lower_inverse(tl.where(place[:, None] > place[None, :], overlaps, 0))
        inverse *= beta[None, :]
        rounded, solved_at = inverse.to(solved.dtype.element_ty), solved + square + own[:, None] * CHUNK
        tl.store(solved_at, rounded, mask=is_token[:, None])
        tl.store(solved_at + CHUNK, inverse - rounded.to(tl.float32), mask=is_token[:, None])


@triton.jit
def _long_row(starts: tl.tensor, rows: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Gives the row that has `index` long rows before it and is long itself, or else `rows`."""
    found, before = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for base in range(0, rows, ROWS_AT_ONCE):
        row = base + tl.arange(0, ROWS_AT_ONCE)
        length = tl.load(starts + row + 1, mask=row < rows, other=0) - tl.load(starts + row, mask=row < rows, other=0)
        is_long = (length >= CHUNK).to(tl.int32)
        found += tl.sum(((row < rows) & (before + tl.cumsum(is_long, 0) <= index)).to(tl.int32))
        before += tl.sum(is_long)
    return found


@triton.jit
def _state_after(last: tl.tensor, state: tl.tensor, k: tl.tensor, writes: tl.tensor, g: tl.tensor) -> tl.tensor:
    """Gives the state after the token at place `last` of a chunk."""
    place = tl.arange(0, CHUNK)
    g_last = tl.sum(tl.where(place == last, g, 0))
    faded = writes * tl.exp(tl.where(place <= last, g_last - g, -float("inf")))[:, None]
    return tl.dot(tl.trans(k), faded.to(k.dtype), state * tl.exp(g_last), input_precision="ieee")


@triton.jit
def _kda_state(state: tl.tensor, g_at: tl.tensor, is_key: tl.tensor, k: tl.tensor, writes: tl.tensor) -> tl.tensor:
    """Gives the state after the token whose g lies at `g_at`. `k` has decayed up to there."""
    kept = state * tl.exp(tl.load(g_at, mask=is_key, other=0))[:, None]
    return tl.dot(tl.trans(k), writes.to(k.dtype), kept, input_precision="ieee")


@triton.jit(do_not_specialize=["rows"])
def scan(
    y: tl.tensor, scores: tl.tensor, solved: tl.tensor, factors: tl.tensor, channel_g: tl.tensor, faded: tl.tensor,
    qkv: tl.tensor, stride: tl.tensor, skip: tl.tensor, states: tl.tensor, slot_stride: tl.tensor, starts: tl.tensor,
    slots: tl.tensor, has_initial_state: tl.tensor, snapshot_slots: tl.tensor, rows: tl.tensor,
    DELTA_RULE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: strips of the state's columns, heads, long rows. Such a row keeps all its tokens."""
    row, head = _long_row(starts, rows, tl.program_id(2)), tl.program_id(1)
    if row >= rows:
        return
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    place, key = tl.arange(0, CHUNK), tl.arange(0, KEYS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (key[:, None] < KEY_DIM) & (column < VALUE_DIM)
    within = (head * KEY_DIM + key[:, None]) * VALUE_DIM + column
    slot = states + tl.load(slots + row).to(tl.int64) * slot_stride
    state = tl.load(slot + within, mask=inside & (key[:, None] < KEY_DIM * tl.load(has_initial_state + row)), other=0)

    for first in range(start, end, CHUNK):
        token, is_token = (first + place).to(tl.int64), first + place < end
        own, vectors = token * HEADS + head, qkv + token[:, None] * stride
        is_key, is_value = is_token[:, None] & (key[None, :] < KEY_DIM), is_token[:, None] & (column < VALUE_DIM)
        q_at, square = vectors + head // (HEADS // KEY_HEADS) * KEY_DIM + key[None, :], own[:, None] * CHUNK + place
        if faded is None:
            q, k = tl.load(q_at, mask=is_key, other=0), tl.load(q_at + KEY_HEADS * KEY_DIM, mask=is_key, other=0)
        else:
            faded_at = faded + own[:, None] * (3 * KEY_DIM) + key[None, :]
            q, k = tl.load(faded_at, mask=is_key, other=0), tl.load(faded_at + KEY_DIM, mask=is_key, other=0)
        v = tl.load(vectors + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column, mask=is_value, other=0)
        g = tl.load(factors + own * FACTORS, mask=is_token, other=0)
        q_factor = tl.load(factors + own * FACTORS + 1, mask=is_token, other=0)
        k_factor = tl.load(factors + own * FACTORS + 2, mask=is_token, other=0)

        narrow, u = state.to(k.dtype), v.to(tl.float32)
        out = tl.dot(q, narrow, input_precision="ieee") * (tl.exp(g) * q_factor)[:, None]
        if DELTA_RULE:
            u -= tl.dot(k, narrow, input_precision="ieee") * (tl.exp(g) * k_factor)[:, None]
            errors, solved_at = u.to(k.dtype), solved + square + own[:, None] * CHUNK
            u = tl.dot(tl.load(solved_at + CHUNK, mask=is_token[:, None], other=0), errors, input_precision="ieee")
            u = tl.dot(tl.load(solved_at, mask=is_token[:, None], other=0), errors, u, input_precision="ieee")
        else:
            out += tl.load(skip + head) * u
        own_scores = tl.load(scores + square, mask=is_token[:, None], other=0)
        out = tl.dot(own_scores, u.to(k.dtype), out, input_precision="ieee")
        tl.store(y + own[:, None] * VALUE_DIM + column, out, mask=is_value)

        writes = u * k_factor[:, None]
        is_saved = tl.load(snapshot_slots + token, mask=is_token, other=-1) >= 0
        last = tl.min(tl.where(is_saved, place, CHUNK))
        while last < CHUNK:
            snapshot = states + tl.load(snapshot_slots + first + last).to(tl.int64) * slot_stride
            if faded is None:
                saved = _state_after(last, state, k, writes, g)
            else:
                g_last = channel_g + ((first + last).to(tl.int64) * HEADS + head) * KEY_DIM + key
                is_before = is_key & (place <= last)[:, None]
                fades = tl.load(g_last, mask=key < KEY_DIM, other=0)[None, :]
                fades -= tl.load(channel_g + own[:, None] * KEY_DIM + key[None, :], mask=is_before, other=0)
                keys = tl.load(q_at + KEY_HEADS * KEY_DIM, mask=is_before, other=0) * tl.exp(fades)
                saved = _kda_state(state, g_last, key < KEY_DIM, keys.to(k.dtype), writes)
            tl.store(snapshot + within, saved, mask=inside)
            last = tl.min(tl.where(is_saved & (place > last), place, CHUNK))
        last = tl.minimum(end - first, CHUNK) - 1
        if faded is None:
            state = _state_after(last, state, k, writes, g)
        else:
            g_end = channel_g + ((first + last).to(tl.int64) * HEADS + head) * KEY_DIM + key
            k = tl.load(faded_at + 2 * KEY_DIM, mask=is_key, other=0)
            state = _kda_state(state, g_end, key < KEY_DIM, k, writes)
    tl.store(slot + within, state, mask=inside)
