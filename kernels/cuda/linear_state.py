"""The causal conv and the recurrence, in place on slots, and the copy that restores a slot.

Slot offsets are 64-bit: an arena holds more than 2^31 elements.
"""

import triton
import triton.language as tl

from warmstate.kernels.cuda.common import dot_size, find_row, first_tile
from warmstate.kernels.params import RecurrenceDims


def rule_shape(dims: RecurrenceDims) -> dict[str, int]:
    heads = {"DELTA_RULE": dims.delta_rule, "KEY_HEADS": dims.key_heads, "HEADS": dims.value_heads}
    return heads | {"KEY_DIM": dims.key_dim, "KEYS": dot_size(dims.key_dim)}


@triton.jit
def _conv_input(
    x: tl.tensor, gate: tl.tensor, x_stride: tl.tensor, window: tl.tensor, channels: tl.tensor, at: tl.tensor,
    wanted: tl.tensor, warm: tl.tensor, CONV_KERNEL: tl.constexpr, GATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads the row's inputs at these times. Negative ones come from its window, or are zero when cold."""
    offset, is_fresh = at.to(tl.int64) * x_stride, wanted & (at >= 0)
    is_past = wanted & (at < 0) & (at >= -CONV_KERNEL * warm)
    past = tl.load(window + (at + CONV_KERNEL - 1) * channels, mask=is_past, other=0)
    fresh = tl.load(x + offset, mask=is_fresh, other=0).to(tl.float32)
    if GATED:
        fresh *= tl.load(gate + offset, mask=is_fresh, other=0).to(tl.float32)
        fresh = fresh.to(past.dtype).to(tl.float32)  # as the window will round it
    return fresh + past.to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def causal_conv(
    y: tl.tensor, x: tl.tensor, in_gate: tl.tensor, out_gate: tl.tensor, x_stride: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, windows: tl.tensor, slot_stride: tl.tensor, starts: tl.tensor, slots: tl.tensor,
    has_initial_state: tl.tensor, kept_lengths: tl.tensor, snapshot_slots: tl.tensor, channels: tl.tensor,
    rows: tl.tensor, CONV_KERNEL: tl.constexpr, BIAS: tl.constexpr, GATED: tl.constexpr, SILU: tl.constexpr,
    KEPT: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tiles of tokens, channel blocks. Only a row's first tile touches its window."""
    row, first = tl.program_id(0), 0
    if TOKENS > 1:
        row = find_row(starts, rows, tl.program_id(0), TOKENS)
        first = (tl.program_id(0) - first_tile(tl.load(starts + row), row, TOKENS)) * TOKENS
    start = tl.load(starts + row).to(tl.int64)
    length = (tl.load(starts + row + 1) - start).to(tl.int32)
    if first >= length:
        return
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    at = first + tl.arange(0, TOKENS)[:, None]
    wanted = (channel < channels) & (at < length)
    warm = tl.load(has_initial_state + row)
    inputs, gates = x + start * x_stride + channel, in_gate + start * x_stride + channel
    window = windows + tl.load(slots + row).to(tl.int64) * slot_stride + channel
    snapshot_slot = tl.load(snapshot_slots + start + at, mask=at < length, other=-1).to(tl.int64)
    snapshot = windows + snapshot_slot * slot_stride + channel

    total = tl.zeros((TOKENS, CHANNELS), tl.float32)
    if BIAS:
        total += tl.load(bias + channel, mask=channel < channels, other=0)
    for j in tl.static_range(CONV_KERNEL):
        time = at - (CONV_KERNEL - 1 - j)
        value = _conv_input(inputs, gates, x_stride, window, channels, time, wanted, warm, CONV_KERNEL, GATED)
        total += value * tl.load(weight + j * channels + channel, mask=channel < channels, other=0)
        if j > 0:
            tl.store(snapshot + (j - 1) * channels, value, mask=wanted & (snapshot_slot >= 0))
    if GATED:
        total *= tl.load(out_gate + (start + at) * x_stride + channel, mask=wanted, other=0).to(tl.float32)
    elif SILU:
        total *= tl.sigmoid(total)
    tl.store(y + (start + at) * channels + channel, total, mask=wanted)

    kept_length = tl.load(kept_lengths + row)
    if (first == 0) & (kept_length > 0):
        place = tl.arange(0, KEPT)[:, None]
        kept = (channel < channels) & (place < CONV_KERNEL - 1)
        last_times = kept_length - (CONV_KERNEL - 1) + place
        last = _conv_input(inputs, gates, x_stride, window, channels, last_times, kept, warm, CONV_KERNEL, GATED)
        tl.debug_barrier()  # every thread has read the old window
        tl.store(window + place * channels, last, mask=kept)


@triton.jit
def step_size(gate: tl.tensor, bias: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Gives dt: a softplus, within its limits."""
    dt = gate.to(tl.float32) + bias
    dt = tl.maximum(dt, 0) + tl.log(1 + tl.exp(-tl.abs(dt)))
    return tl.where(dt < least, least, tl.where(dt > most, most, dt))


@triton.jit
def channel_log_decay(
    gate: tl.tensor, decay: tl.tensor, size: tl.tensor, floor: tl.tensor, is_key: tl.tensor
) -> tl.tensor:
    """KDA's. `decay` points to these channels' rates, and their biases lie `size` further on."""
    rate, bias = tl.load(decay, mask=is_key, other=0), tl.load(decay + size, mask=is_key, other=0)
    if floor < 0:
        log_decay = floor * tl.sigmoid(-rate * (gate.to(tl.float32) + bias))
    else:
        log_decay = rate * step_size(gate, bias, 0.0, float("inf"))
    return log_decay


@triton.jit(do_not_specialize=["longest", "channels_stride"])
def recurrence(
    y: tl.tensor, qkv: tl.tensor, stride: tl.tensor, gates: tl.tensor, gates_stride: tl.tensor, channels: tl.tensor,
    channels_stride: tl.tensor, decay: tl.tensor, beta_scale: tl.tensor, min_dt: tl.tensor, max_dt: tl.tensor,
    floor: tl.tensor, skip: tl.tensor, states: tl.tensor, slot_stride: tl.tensor, starts: tl.tensor, slots: tl.tensor,
    has_initial_state: tl.tensor, kept_lengths: tl.tensor, snapshot_slots: tl.tensor, longest: tl.tensor,
    DELTA_RULE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows, heads, strips of the state's columns. Rows of more than `longest` tokens are left alone."""
    row, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    if (end == start) | (end - start > longest):
        return
    key, column = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_column = key < KEY_DIM, column < VALUE_DIM
    inside = is_key[:, None] & is_column[None, :]
    within = (head * KEY_DIM + key[:, None]) * VALUE_DIM + column[None, :]
    place = states + tl.load(slots + row).to(tl.int64) * slot_stride + within
    state = tl.load(place, mask=inside & (key[:, None] < KEY_DIM * tl.load(has_initial_state + row)), other=0)
    rate, dt_bias = tl.load(decay + head), tl.load(decay + HEADS + head)

    q_at = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + key
    v_at = qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column
    last_kept = start + tl.load(kept_lengths + row) - 1
    for token in tl.range(start.to(tl.int64), end.to(tl.int64), num_stages=3):  # loads run ahead of the chain of states
        q = tl.load(q_at + token * stride, mask=is_key, other=0).to(tl.float32)
        k = tl.load(q_at + token * stride + KEY_HEADS * KEY_DIM, mask=is_key, other=0).to(tl.float32)
        v = tl.load(v_at + token * stride, mask=is_column, other=0).to(tl.float32)
        gate_at = gates + token * gates_stride + head
        if channels is None:
            dt = step_size(tl.load(gate_at + HEADS if DELTA_RULE else gate_at), dt_bias, min_dt, max_dt)
            state *= tl.exp(rate * dt)
        else:
            channel = head * KEY_DIM + key
            gate = tl.load(channels + token * channels_stride + channel, mask=is_key, other=0)
            state *= tl.exp(channel_log_decay(gate, decay + channel, HEADS * KEY_DIM, floor, is_key))[:, None]
        if DELTA_RULE:
            q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
            k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
            beta = beta_scale * tl.sigmoid(tl.load(gate_at).to(tl.float32))
            update = beta * (v - tl.sum(state * k[:, None], 0))
        else:
            update = dt * v
        state += k[:, None] * update[None, :]
        out = tl.sum(state * q[:, None], 0)
        if not DELTA_RULE:
            out += tl.load(skip + head) * v
        tl.store(y + (token * HEADS + head) * VALUE_DIM + column, out, mask=is_column)
        snapshot_slot = tl.load(snapshot_slots + token)
        if snapshot_slot >= 0:
            tl.store(states + snapshot_slot.to(tl.int64) * slot_stride + within, state, mask=inside)
        if token == last_kept:
            tl.store(place, state, mask=inside)


@triton.jit
def copy_slots(
    pairs: tl.tensor, state: tl.tensor, layer_stride: tl.tensor, slot_stride: tl.tensor, size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of one layer's state, layers, pairs. `pairs` is int64."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    layer = state + tl.program_id(1).to(tl.int64) * layer_stride
    source, target = tl.load(pairs + 2 * tl.program_id(2)), tl.load(pairs + 2 * tl.program_id(2) + 1)
    values = tl.load(layer + source * slot_stride + at, mask=at < size)
    tl.store(layer + target * slot_stride + at, values, mask=at < size)
