"""The Gated DeltaNet's recurrences, in place on slots, and the restore.

Slot offsets are 64-bit: an arena holds more than 2^31 elements.
"""

import triton
import triton.language as tl


@triton.jit
def _conv_input(
    x: tl.tensor, x_stride: tl.tensor, window: tl.tensor, channels: tl.tensor, at: tl.tensor, wanted: tl.tensor,
    warm: tl.tensor, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The row's inputs at these times. Negative ones come from its window, or are zero when cold."""
    fresh = tl.load(x + at.to(tl.int64) * x_stride, mask=wanted & (at >= 0), other=0).to(tl.float32)
    past = tl.load(window + (at + TAPS - 1) * channels, mask=wanted & (at < 0) & (at >= -TAPS * warm), other=0).to(
        tl.float32
    )
    return fresh + past


@triton.jit
def causal_conv(
    y: tl.tensor, x: tl.tensor, x_stride: tl.tensor, taps: tl.tensor, windows: tl.tensor, slot_stride: tl.tensor,
    starts: tl.tensor, slots: tl.tensor, has_initial_state: tl.tensor, channels: tl.tensor, TAPS: tl.constexpr,
    KEPT: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows, channel blocks, token blocks. Only a row's first token block touches its window."""
    row, first = tl.program_id(0), tl.program_id(2) * TOKENS
    start = tl.load(starts + row).to(tl.int64)
    length = (tl.load(starts + row + 1) - start).to(tl.int32)
    if first >= length:
        return
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    at = first + tl.arange(0, TOKENS)[:, None]
    wanted = (channel < channels) & (at < length)
    warm = tl.load(has_initial_state + row)
    inputs = x + start * x_stride + channel
    window = windows + tl.load(slots + row).to(tl.int64) * slot_stride + channel

    total = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for j in tl.static_range(TAPS):
        tap = tl.load(taps + j * channels + channel, mask=channel < channels, other=0)
        total += tap * _conv_input(inputs, x_stride, window, channels, at - (TAPS - 1 - j), wanted, warm, TAPS)
    tl.store(y + (start + at) * channels + channel, total * tl.sigmoid(total), mask=wanted)

    if first == 0:
        place = tl.arange(0, KEPT)[:, None]
        kept = (channel < channels) & (place < TAPS - 1)
        last = _conv_input(inputs, x_stride, window, channels, length - (TAPS - 1) + place, kept, warm, TAPS)
        tl.debug_barrier()  # every thread has read the old window
        tl.store(window + place * channels, last, mask=kept)


@triton.jit
def gated_delta(
    y: tl.tensor, qkv: tl.tensor, stride: tl.tensor, ba: tl.tensor, ba_stride: tl.tensor, decay: tl.tensor,
    states: tl.tensor, slot_stride: tl.tensor, starts: tl.tensor, slots: tl.tensor, has_initial_state: tl.tensor,
    longest: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows, heads, strips of the state's columns. Rows of more than `longest` tokens are left alone."""
    row, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    if end - start > longest:
        return
    key, column = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_column = key < KEY_WIDTH, column < VALUE_WIDTH
    inside = is_key[:, None] & is_column[None, :]
    place = states + tl.load(slots + row).to(tl.int64) * slot_stride
    place += (head * KEY_WIDTH + key[:, None]) * VALUE_WIDTH + column[None, :]
    state = tl.load(place, mask=inside & (key[:, None] < KEY_WIDTH * tl.load(has_initial_state + row)), other=0)
    rate, bias = tl.load(decay + head), tl.load(decay + HEADS + head)

    first = start.to(tl.int64)
    q_at = qkv + first * stride + head // (HEADS // KEY_HEADS) * KEY_WIDTH + key
    v_at = qkv + first * stride + 2 * KEY_HEADS * KEY_WIDTH + head * VALUE_WIDTH + column
    b_at = ba + first * ba_stride + head
    y_at = y + (first * HEADS + head) * VALUE_WIDTH + column
    for _ in range(start, end):
        q = tl.load(q_at, mask=is_key, other=0).to(tl.float32)
        k = tl.load(q_at + KEY_HEADS * KEY_WIDTH, mask=is_key, other=0).to(tl.float32)
        v = tl.load(v_at, mask=is_column, other=0).to(tl.float32)
        q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_WIDTH)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        dt = tl.load(b_at + HEADS).to(tl.float32) + bias
        state *= tl.exp(rate * (tl.maximum(dt, 0) + tl.log(1 + tl.exp(-tl.abs(dt)))))
        delta = (v - tl.sum(state * k[:, None], 0)) * tl.sigmoid(tl.load(b_at).to(tl.float32))
        state += k[:, None] * delta[None, :]
        tl.store(y_at, tl.sum(state * q[:, None], 0), mask=is_column)
        q_at += stride
        v_at += stride
        b_at += ba_stride
        y_at += HEADS * VALUE_WIDTH
    tl.store(place, state, mask=inside)


@triton.jit
def _copy(
    data: tl.tensor, slot_stride: tl.tensor, source: tl.tensor, target: tl.tensor, at: tl.tensor, size: tl.tensor,
) -> None:  # fmt: skip
    tl.store(
        data + target * slot_stride + at, tl.load(data + source * slot_stride + at, mask=at < size), mask=at < size
    )


@triton.jit
def copy_slots(
    pairs: tl.tensor, conv: tl.tensor, conv_layer_stride: tl.tensor, conv_slot_stride: tl.tensor, conv_size: tl.tensor,
    ssm: tl.tensor, ssm_layer_stride: tl.tensor, ssm_slot_stride: tl.tensor, ssm_size: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of one layer's state, layers, pairs."""
    at, layer = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    source, target = tl.load(pairs + 2 * tl.program_id(2)), tl.load(pairs + 2 * tl.program_id(2) + 1)
    _copy(conv + layer * conv_layer_stride, conv_slot_stride, source, target, at, conv_size)
    _copy(ssm + layer * ssm_layer_stride, ssm_slot_stride, source, target, at, ssm_size)
