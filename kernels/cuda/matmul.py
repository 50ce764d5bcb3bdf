"""What cuBLAS does not do: activations, quantised weights, and matmuls grouped by expert.

`stored` and the constants of its format are those of a `weights.StoredRun`.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.kernels.cuda import tiles
from warmstate.kernels.cuda.common import Launch, widen
from warmstate.kernels.cuda.tiles import MatmulTile
from warmstate.kernels.cuda.weights import StoredRun, StoredWeight
from warmstate.kernels.params import Activation, Weight


def multiply(
    launch: Launch, x: Tensor, weight: Weight, rows: int, tile: MatmulTile, groups: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Applies the activation inside the product, unless the weight has several formats."""
    runs = weight.runs if isinstance(weight, StoredWeight) else [StoredRun.dense(weight.data)]
    if len(runs) == 1:
        y = x.new_empty(rows, weight.outputs)
        _multiply_run(launch, y, x, runs[0], weight.activation, tile, groups, limit=weight.limit)
        return y
    widths = [run.rows for run in runs]
    y = x.new_empty(rows, sum(widths))
    for run, own in zip(runs, y.split(widths, dim=1), strict=True):
        _multiply_run(launch, own, x, run, Activation.NONE, tile, groups)
    return apply_activation(launch, y, weight)


def multiply_split(launch: Launch, x: Tensor, weight: StoredWeight, tile: MatmulTile) -> Tensor:
    """Has several programs share each tile's inputs, since a few rows give too few tiles to fill a GPU."""
    splits = tiles.splits(tile, len(x), weight.rows, weight.inputs)
    products = x.new_empty(splits, len(x), weight.rows, dtype=torch.float32)
    for run, own in zip(weight.runs, products[0].split([run.rows for run in weight.runs], dim=1), strict=True):
        _multiply_run(launch, own, x, run, Activation.NONE, tile, None, splits)
    return _sum_and_activate(launch, products, weight, x.dtype)


def widen_weight(
    launch: Launch, weight: StoredWeight, dtype: torch.dtype, picked: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """Gives the picked rows of a weight, or all of them."""
    rows = sum(run.rows for run in weight.runs) if picked is None else len(picked)
    y, first = weight.data.new_empty(rows, weight.inputs, dtype=dtype), 0
    for run in weight.runs:
        grid, tensors = (rows, triton.cdiv(weight.inputs, 1024)), (*run.arguments, run.columns)
        sizes = {"INPUTS": weight.inputs, "DEPTH": 1024} | run.constants
        launch(widen_rows, grid, y, picked, float(scale), *tensors, first, run.rows, **sizes)
        first += run.rows
    return y


def apply_activation(launch: Launch, y: Tensor, weight: Weight) -> Tensor:
    return y if weight.activation is Activation.NONE else _sum_and_activate(launch, y[None], weight, y.dtype)


def _sum_and_activate(launch: Launch, products: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    splits, rows, _ = products.shape
    y, grid = products.new_empty(rows, weight.outputs, dtype=dtype), (rows, triton.cdiv(weight.outputs, 1024))
    inputs = products, weight.outputs, splits, weight.limit
    launch(activate, grid, y, *inputs, **_flags(weight.activation), BLOCK=1024)
    return y


def _multiply_run(
    launch: Launch,
    y: Tensor,
    x: Tensor,
    run: StoredRun,
    activation: Activation,
    tile: MatmulTile,
    groups: tuple[Tensor, Tensor] | None,
    splits: int = 1,
    limit: float = math.inf,
) -> None:
    rows, outputs = y.shape
    expert_columns = run.columns
    if run.columns is not None and run.columns.dim() == 1:
        x, expert_columns = x.index_select(1, run.columns), None
    launch(
        tiled_matmul,
        (len(groups[0]) if groups else triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.columns), splits),
        *(y, y.stride(0), x, x.stride(0), rows, rows // len(x), outputs),
        *(*run.arguments, expert_columns, *(groups or (None, None)), limit),
        INPUTS=x.shape[1],
        **_flags(activation),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        **run.constants,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _flags(activation: Activation) -> dict[str, int]:
    return {"GATED": int(activation is Activation.SWIGLU), "RELU2": activation is Activation.RELU2}


@triton.jit(do_not_specialize=["splits"])
def activate(
    y: tl.tensor, x: tl.tensor, width: tl.tensor, splits: tl.tensor, limit: tl.tensor, GATED: tl.constexpr,
    RELU2: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, column blocks. Adds up the products in `x` [splits, tokens, rows], and applies any activation."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, up = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        at = x + (token + split * tl.num_programs(0)) * (width * (1 + GATED)) + column
        total += tl.load(at, mask=column < width, other=0).to(tl.float32)
        if GATED:
            up += tl.load(at + width, mask=column < width, other=0).to(tl.float32)
    tl.store(y + token * width + column, _activated(total, up, limit, GATED, RELU2), mask=column < width)


@triton.jit
def _activated(
    total: tl.tensor, up: tl.tensor, limit: tl.tensor, GATED: tl.constexpr, RELU2: tl.constexpr
) -> tl.tensor:
    if GATED:
        total *= tl.sigmoid(total)
        total = tl.where(total > limit, limit, total) * tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if RELU2:
        total = tl.where(total < 0, 0, total * total)
    return total


@triton.jit
def _decode(
    stored: tl.tuple, levels: tl.tensor, output: tl.tensor, is_output: tl.tensor, base: tl.tensor,
    INPUTS: tl.constexpr, CODE_BITS: tl.constexpr, ZERO: tl.constexpr, SCALE_SPAN: tl.constexpr,
    FACTOR_SPAN: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives float32 [outputs, DEPTH] from codes. Scales are read once for each FACTOR_SPAN inputs."""
    values, scales, zeros, factors, mins, min_factors = stored
    row, is_row = output[:, None], is_output[:, None]
    PER_BYTE: tl.constexpr = 8 // CODE_BITS
    byte = base // PER_BYTE + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    codes = tl.load(values + row * (INPUTS // PER_BYTE) + byte, mask=is_row & (byte < INPUTS // PER_BYTE), other=0)
    if CODE_BITS == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    w = codes.to(tl.float32) - ZERO if levels is None else tl.load(levels + codes)
    w = tl.reshape(w, (output.shape[0], DEPTH // FACTOR_SPAN, FACTOR_SPAN))

    start = base + FACTOR_SPAN * tl.arange(0, DEPTH // FACTOR_SPAN)[None, :]
    inside = is_row & (start < INPUTS)
    scale_at = row * (INPUTS // SCALE_SPAN) + start // SCALE_SPAN
    factor_at = row * (INPUTS // FACTOR_SPAN) + start // FACTOR_SPAN
    scale = tl.load(scales + scale_at, mask=inside, other=0).to(tl.float32)
    if factors is not None:
        scale *= widen(tl.load(factors + factor_at, mask=inside, other=0), tl.float32)
    if zeros is not None:
        w -= tl.load(zeros + scale_at, mask=inside, other=0).to(tl.float32)[:, :, None]
    w *= scale[:, :, None]
    if mins is not None:
        minimum = tl.load(mins + scale_at, mask=inside, other=0).to(tl.float32)
        w -= (minimum * tl.load(min_factors + factor_at, mask=inside, other=0).to(tl.float32))[:, :, None]
    return tl.reshape(w, (output.shape[0], DEPTH))


@triton.jit
def add_slab(
    total: tl.tensor, x: tl.tensor, stored: tl.tuple, levels: tl.tensor, scale_stride: tl.tensor, output: tl.tensor,
    is_output: tl.tensor, base: tl.tensor, INPUTS: tl.constexpr, CODE_BITS: tl.constexpr, ZERO: tl.constexpr,
    SCALE_SPAN: tl.constexpr, FACTOR_SPAN: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds x times one slab of the weights."""
    if CODE_BITS:
        w = _decode(stored, levels, output, is_output, base, INPUTS, CODE_BITS, ZERO, SCALE_SPAN, FACTOR_SPAN, DEPTH)
        total = tl.dot(x, tl.trans(w.to(x.dtype)), total, input_precision="ieee")
    else:
        depth = base + tl.arange(0, DEPTH)[:, None]
        w = tl.load(stored[0] + output[None, :] * INPUTS + depth, mask=is_output[None, :] & (depth < INPUTS), other=0.0)
        if stored[1] is not None:
            scale = tl.load(stored[1] + base // SCALE_SPAN * scale_stride + output, mask=is_output, other=0)
            w = (widen(w, tl.float32) * scale[None, :]).to(x.dtype)
        total = tl.dot(x, w, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows", "rows_per_input", "scale_stride"])
def tiled_matmul(
    y: tl.tensor, y_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, rows_per_input: tl.tensor,
    outputs: tl.tensor, stored: tl.tuple, levels: tl.tensor, scale_stride: tl.tensor, expert_columns: tl.tensor,
    tile_experts: tl.tensor, tile_rows: tl.tensor, limit: tl.tensor, INPUTS: tl.constexpr, GATED: tl.constexpr,
    RELU2: tl.constexpr, CODE_BITS: tl.constexpr, ZERO: tl.constexpr, SCALE_SPAN: tl.constexpr,
    FACTOR_SPAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: tiles of rows, blocks of outputs, splits of the inputs. A grouped tile names its expert and its rows.

    Each split writes its own rows of `y`.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output = column.to(tl.int64)
    if tile_rows is not None:
        if tl.load(tile_rows + tl.program_id(0) * ROWS) >= rows:
            return
        row = tl.load(tile_rows + row)
        expert = tl.load(tile_experts + tl.program_id(0)).to(tl.int64)
        output += expert * (outputs * (1 + GATED))
    is_row, is_output = (row < rows)[:, None], column < outputs
    inputs = x + (row // rows_per_input).to(tl.int64)[:, None] * x_stride
    total, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    slabs = tl.cdiv((INPUTS + DEPTH - 1) // DEPTH, tl.num_programs(2))
    first = tl.program_id(2) * slabs * DEPTH
    for base in range(first, tl.minimum(first + slabs * DEPTH, INPUTS), DEPTH):
        depth = base + tl.arange(0, DEPTH)[None, :]
        inside = depth < INPUTS
        if expert_columns is not None:
            depth = tl.load(expert_columns + expert * INPUTS + depth, mask=inside, other=0)
        part = tl.load(inputs + depth, mask=is_row & inside, other=0)
        total = add_slab(
            total, part, stored, levels, scale_stride, output, is_output, base,
            INPUTS, CODE_BITS, ZERO, SCALE_SPAN, FACTOR_SPAN, DEPTH,
        )  # fmt: skip
        if GATED:
            up = add_slab(
                up, part, stored, levels, scale_stride, output + outputs, is_output, base,
                INPUTS, CODE_BITS, ZERO, SCALE_SPAN, FACTOR_SPAN, DEPTH,
            )  # fmt: skip
    at = y + (tl.program_id(2) * rows + row).to(tl.int64)[:, None] * y_stride + column[None, :]
    tl.store(at, _activated(total, up, limit, GATED, RELU2), mask=is_row & is_output[None, :])


@triton.jit(do_not_specialize=["scale_stride", "first", "outputs"])
def widen_rows(
    y: tl.tensor, picked: tl.tensor, scale: tl.tensor, stored: tl.tuple, levels: tl.tensor, scale_stride: tl.tensor,
    columns: tl.tensor, first: tl.tensor, outputs: tl.tensor, INPUTS: tl.constexpr, CODE_BITS: tl.constexpr,
    ZERO: tl.constexpr, SCALE_SPAN: tl.constexpr, FACTOR_SPAN: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: rows of `y`, blocks of inputs. Writes the `picked` rows of the matrix, or all of them.

    It leaves out those that are not in this run, which starts at `first`.
    """
    place, base = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1) * DEPTH
    output = (place if picked is None else tl.load(picked + place).to(tl.int64)) - first
    is_output = (output >= 0) & (output < outputs)
    depth = base + tl.arange(0, DEPTH)[None, :]
    inside = is_output[:, None] & (depth < INPUTS)
    if CODE_BITS:
        w = _decode(stored, levels, output, is_output, base, INPUTS, CODE_BITS, ZERO, SCALE_SPAN, FACTOR_SPAN, DEPTH)
    else:
        w = widen(tl.load(stored[0] + output[:, None] * INPUTS + depth, mask=inside, other=0.0), tl.float32)
        if stored[1] is not None:
            w *= tl.load(stored[1] + depth // SCALE_SPAN * scale_stride + output[:, None], mask=inside, other=0)
    if columns is not None:
        depth = tl.load(columns + depth, mask=inside, other=0)
    tl.store(y + place[:, None] * INPUTS + depth, w * scale, mask=inside)
