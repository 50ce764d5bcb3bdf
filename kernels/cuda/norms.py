"""RMS norms, fused with what comes before or after them."""

import triton
import triton.language as tl


@triton.jit
def inverse_rms(x: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x) / width + eps)


@triton.jit
def add_rms_norm(
    y: tl.tensor, residual: tl.tensor, delta: tl.tensor, weight: tl.tensor, eps: tl.tensor, width: tl.tensor,
    ADD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    x = tl.load(residual + at, mask=inside, other=0).to(tl.float32)
    if ADD:
        x += tl.load(delta + at, mask=inside, other=0).to(tl.float32)
        tl.store(residual + at, x, mask=inside)
    tl.store(y + at, x * inverse_rms(x, width, eps) * tl.load(weight + column, mask=inside), mask=inside)


@triton.jit
def gated_rms_norm(
    y: tl.tensor, x: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, heads."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, within = column < width, tl.program_id(1) * width + column
    at = token * tl.num_programs(1) * width + within
    head = tl.load(x + at, mask=inside, other=0).to(tl.float32)
    z = tl.load(gate + token * gate_stride + within, mask=inside, other=0).to(tl.float32)
    normed = head * inverse_rms(head, width, eps) * tl.load(weight + column, mask=inside)
    tl.store(y + at, normed * z * tl.sigmoid(z), mask=inside)


@triton.jit
def silu_mul(y: tl.tensor, gate_up: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Grid: tokens, column blocks."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * token * width + column, mask=column < width, other=0).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * width + column, mask=column < width, other=0).to(tl.float32)
    tl.store(y + token * width + column, gate * tl.sigmoid(gate) * up, mask=column < width)
