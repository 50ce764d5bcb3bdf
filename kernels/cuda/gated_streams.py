"""Several residual streams, side by side in a token's row."""

import triton
import triton.language as tl

from warmstate.kernels.cuda.norms import inverse_rms

MIXED_COLUMNS = 512  # for each program of `mix_streams`


@triton.jit
def write_streams(
    y: tl.tensor, streams: tl.tensor, delta: tl.tensor, gates: tl.tensor, gates_stride: tl.tensor, weight: tl.tensor,
    eps: tl.tensor, width: tl.tensor, ADD: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, streams of `width` columns."""
    token, stream, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    at, inside = (token * tl.num_programs(1) + stream) * width + column, column < width
    x = tl.load(streams + at, mask=inside, other=0).to(tl.float32)
    if ADD:
        share = 2 * tl.sigmoid(tl.load(gates + token * gates_stride + stream).to(tl.float32))
        x += share * tl.load(delta + token * width + column, mask=inside, other=0).to(tl.float32)
        tl.store(streams + at, x, mask=inside)
    if NORM:
        scales = tl.load(weight + stream * width + column, mask=inside)
        tl.store(y + at, x * inverse_rms(x, width, eps) * scales, mask=inside)


@triton.jit
def mix_streams(
    y: tl.tensor, streams: tl.tensor, logits: tl.tensor, width: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, column blocks."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = column < width, tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(COUNT):
        at = (token * COUNT + stream) * width + column
        share = tl.sigmoid(tl.load(logits + at, mask=inside, other=0).to(tl.float32))
        total += share * tl.load(streams + at, mask=inside, other=0).to(tl.float32)
    tl.store(y + token * width + column, total, mask=inside)
