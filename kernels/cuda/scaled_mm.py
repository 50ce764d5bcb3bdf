"""Products of FP8 weights with inputs that are rounded to FP8 too, through cuBLAS."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from warmstate.kernels.cuda.common import Launch, fp8_bits
from warmstate.kernels.cuda.weights import StoredRun
from warmstate.kernels.formats import FP8_BLOCK
from warmstate.kernels.interface import FP8


def multiply(launch: Launch, x: Tensor, run: StoredRun) -> Tensor:
    """`x` gets a scale wherever the weight has one."""
    (rows, inputs), (values, scales, *_) = x.shape, run.stored
    assert scales is not None
    span, spans = (triton.next_power_of_2(inputs), 1) if run.has_row_scales else (FP8_BLOCK, 16)
    height = rows + -rows % 16  # for cuBLAS, each block's scales must be aligned
    bits = x.new_empty(height, inputs, dtype=torch.uint8)
    x_scales = x.new_empty(triton.cdiv(inputs, span), height, dtype=torch.float32)
    launch(
        round_inputs,
        (height, triton.cdiv(inputs, span * spans)),
        *(bits, x_scales, x, x.stride(0), rows),
        INPUTS=inputs,
        SPAN=span,
        SPANS=spans,
        num_warps=16 if run.has_row_scales else 4,
    )
    if run.has_row_scales:
        recipe, x_scales, scales = F.ScalingType.RowWise, x_scales.view(height, 1), scales.T[:1]
    else:
        recipe, x_scales = F.ScalingType.BlockWise1x128, x_scales.T
    return F.scaled_mm(bits.view(FP8), values.T, x_scales, recipe, scales, recipe, output_dtype=x.dtype)[:rows]


@triton.jit(do_not_specialize=["rows"])
def round_inputs(
    y: tl.tensor, scales: tl.tensor, x: tl.tensor, stride: tl.tensor, rows: tl.tensor, INPUTS: tl.constexpr,
    SPAN: tl.constexpr, SPANS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows of `y`, groups of spans. Writes the bits of FP8, and `scales` [spans, rows of y]. Spare rows are 0."""
    row, span = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPANS + tl.arange(0, SPANS)
    column = span[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    values = tl.load(x + row * stride + column, mask=column < tl.where(row < rows, INPUTS, 0), other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / 448
    tl.store(scales + span * tl.num_programs(0) + row, scale, mask=span * SPAN < INPUTS)
    tl.store(y + row * INPUTS + column, fp8_bits(values * (1 / scale)[:, None]), mask=column < INPUTS)
