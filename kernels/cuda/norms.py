"""RMS norms, and the residual sums and gates that are fused with them."""

import triton
import triton.language as tl


@triton.jit
def inverse_rms(x: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x) / width + eps)


@triton.jit
def add(x: tl.tensor, delta: tl.tensor, scale: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Grid: tokens, column blocks."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    total = tl.load(x + at, mask=inside, other=0).to(tl.float32)
    total += scale * tl.load(delta + at, mask=inside, other=0).to(tl.float32)
    tl.store(x + at, total, mask=inside)


@triton.jit
def rms_norm(
    x: tl.tensor, stride: tl.tensor, weight: tl.tensor, eps: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    column = tl.arange(0, BLOCK)
    at, inside = x + tl.program_id(0).to(tl.int64) * stride + column, column < width
    row = tl.load(at, mask=inside, other=0).to(tl.float32)
    tl.store(at, row * inverse_rms(row, width, eps) * tl.load(weight + column, mask=inside), mask=inside)


@triton.jit
def add_rms_norm(
    y: tl.tensor, residual: tl.tensor, delta: tl.tensor, scale: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    width: tl.tensor, ADD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    x = tl.load(residual + at, mask=inside, other=0).to(tl.float32)
    if ADD:
        x += scale * tl.load(delta + at, mask=inside, other=0).to(tl.float32)
        tl.store(residual + at, x, mask=inside)
    tl.store(y + at, x * inverse_rms(x, width, eps) * tl.load(weight + column, mask=inside), mask=inside)


@triton.jit
def gated_rms_norm(
    y: tl.tensor, x: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    width: tl.tensor, GATE_FIRST: tl.constexpr, SIGMOID: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, groups of `width` columns."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, within = column < width, tl.program_id(1) * width + column
    at = token * tl.num_programs(1) * width + within
    group = tl.load(x + at, mask=inside, other=0).to(tl.float32)
    z = tl.load(gate + token * gate_stride + within, mask=inside, other=0).to(tl.float32)
    gated = (group if SIGMOID else group * z) * tl.sigmoid(z)
    factor = inverse_rms(gated if GATE_FIRST else group, width, eps) if NORM else 1.0
    tl.store(y + at, gated * factor * tl.load(weight + within, mask=inside), mask=inside)
