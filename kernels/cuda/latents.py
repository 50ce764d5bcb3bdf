"""What latent attention adds to `attention.py`: the way into its pages, and its products by head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.kernels.cuda.common import Launch, fp8_bits
from warmstate.kernels.cuda.matmul import add_slab
from warmstate.kernels.cuda.norms import inverse_rms
from warmstate.kernels.cuda.tiles import MatmulTile
from warmstate.kernels.cuda.weights import StoredRun, StoredWeight
from warmstate.kernels.interface import FP8, Batch
from warmstate.kernels.params import Norm, Rotary, Weight


def store(
    launch: Launch,
    compressed: Tensor,
    q_shared: Tensor,
    norm: Norm,
    rotary: Rotary | None,
    kv: Tensor,
    batch: Batch,
    kv_scale: float,
) -> None:
    rank = len(norm.weight)
    shared = kv.shape[2] - rank
    launch(
        store_latents,
        (len(compressed), 1 + (q_shared.shape[1] // shared if rotary else 0)),
        *(compressed, compressed.stride(0), q_shared, q_shared.stride(0), *norm, *(rotary or (None, None, 1.0))),
        *(kv.view(torch.uint8) if kv.dtype == FP8 else kv, kv.stride(0), batch.rotary_positions, batch.kv_places),
        1 / kv_scale,
        RANK=rank,
        PAIRS=shared // 2,
        PAGE=kv.shape[1],
        BLOCK=triton.next_power_of_2(rank),
        PAIRS_BLOCK=triton.next_power_of_2(shared // 2),
    )


@triton.jit
def _store(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at, fp8_bits(x) if at.dtype.element_ty == tl.uint8 else x, mask=mask)


@triton.jit
def store_latents(
    compressed: tl.tensor, stride: tl.tensor, q: tl.tensor, q_stride: tl.tensor, norm: tl.tensor, eps: tl.tensor,
    frequencies: tl.tensor, axes: tl.tensor, scale: tl.tensor, kv: tl.tensor, page_stride: tl.tensor,
    positions: tl.tensor, places: tl.tensor, factor: tl.tensor, RANK: tl.constexpr, PAIRS: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, PAIRS_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens; then the key, and each head whose query is to be rotated."""
    token, head, pair = tl.program_id(0).to(tl.int64), tl.program_id(1) - 1, tl.arange(0, PAIRS_BLOCK)
    source = compressed + token * stride + RANK if head < 0 else q + token * q_stride + head * (2 * PAIRS)
    is_pair = pair < PAIRS
    a = tl.load(source + pair, mask=is_pair, other=0).to(tl.float32)
    b = tl.load(source + PAIRS + pair, mask=is_pair, other=0).to(tl.float32)
    if frequencies is not None:
        position = tl.load(positions + 3 * token + tl.load(axes + pair, mask=is_pair, other=0))
        angle = position.to(tl.float32) * tl.load(frequencies + pair, mask=is_pair, other=0)
        cos, sin = tl.cos(angle) * scale, tl.sin(angle) * scale
        a, b = a * cos - b * sin, b * cos + a * sin
    if head < 0:
        column, place = tl.arange(0, BLOCK), tl.load(places + token).to(tl.int64)
        x = tl.load(compressed + token * stride + column, mask=column < RANK, other=0).to(tl.float32)
        x *= inverse_rms(x, RANK, eps) * tl.load(norm + column, mask=column < RANK, other=0)
        entry = kv + place // PAGE * page_stride + place % PAGE * (RANK + 2 * PAIRS)
        _store(entry + column, x * factor, column < RANK)
        _store(entry + RANK + pair, a * factor, is_pair)
        _store(entry + RANK + PAIRS + pair, b * factor, is_pair)
    else:
        tl.debug_barrier()  # several threads may have read each pair
        tl.store(source + pair, a, mask=is_pair)
        tl.store(source + PAIRS + pair, b, mask=is_pair)


def multiply(launch: Launch, x: Tensor, weight: Weight, tile: MatmulTile) -> Tensor:
    [run] = weight.runs if isinstance(weight, StoredWeight) else [StoredRun.dense(weight.data)]
    heads = len(weight.data)
    y = x.new_empty(len(x), heads * weight.outputs)
    launch(
        matmul_by_head,
        (triton.cdiv(len(x), tile.rows), triton.cdiv(weight.outputs, tile.columns), heads),
        *(y, x, x.stride(0), len(x), *run.arguments),
        OUTPUTS=weight.outputs,
        INPUTS=weight.inputs,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        **run.constants,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return y


@triton.jit(do_not_specialize=["rows", "scale_stride"])
def matmul_by_head(
    y: tl.tensor, x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, stored: tl.tuple, levels: tl.tensor,
    scale_stride: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, CODE_BITS: tl.constexpr, ZERO: tl.constexpr,
    SCALE_SPAN: tl.constexpr, FACTOR_SPAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tiles of rows, blocks of outputs, heads."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column, head = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2)
    output, is_output = (head * OUTPUTS + column).to(tl.int64), column < OUTPUTS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for base in range(0, INPUTS, DEPTH):
        depth = base + tl.arange(0, DEPTH)[None, :]
        part = tl.load(x + row * x_stride + head * INPUTS + depth, mask=(row < rows) & (depth < INPUTS), other=0)
        total = add_slab(
            total, part, stored, levels, scale_stride, output, is_output, base,
            INPUTS, CODE_BITS, ZERO, SCALE_SPAN, FACTOR_SPAN, DEPTH,
        )  # fmt: skip
    tl.store(y + row * (tl.num_programs(2) * OUTPUTS) + output[None, :], total, mask=(row < rows) & is_output[None, :])
